"""Objectives, one file each. `base.py` has the interface."""
