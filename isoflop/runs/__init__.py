"""What a run leaves on disk: its folder, provenance and metrics log. Nothing here imports JAX."""
