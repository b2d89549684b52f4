"""Compare ways of pre-training language models at equal compute."""
