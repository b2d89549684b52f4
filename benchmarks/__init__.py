"""isoflop beside its peers. Run these from the root of a checkout, with the `peers` extra installed."""
