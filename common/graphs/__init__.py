"""Molecules and other graphs: reading and splitting them, padded batches, their operators, scores and output files."""
