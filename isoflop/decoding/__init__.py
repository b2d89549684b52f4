"""Writes text with a decoder or an encoder-decoder. `generation.generate` is the way in."""
