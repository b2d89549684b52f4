"""Flax modules. They know nothing of losses, devices or Hugging Face."""
