"""Downstream tasks: definitions, readers, scores and fine-tuning."""
