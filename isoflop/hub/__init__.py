"""Weights in and out of Hugging Face."""
