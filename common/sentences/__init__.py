"""Labelled texts: reading, tokenising and splitting them, batches of token ids, scores and prediction files."""
