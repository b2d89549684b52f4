"""Shipped studies, one file each. `isoflop run NAME` runs one."""
