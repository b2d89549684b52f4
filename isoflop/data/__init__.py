"""Documents, tokenizers, the token store and batches. Nothing here imports JAX."""
