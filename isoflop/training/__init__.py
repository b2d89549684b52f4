"""The one training step and loop, with optimisers, checkpoints and the FLOP count."""
