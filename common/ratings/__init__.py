"""Ratings and interactions: reading and splitting them, applying an autoencoder to them, scores and output files."""
