"""Gaussian-process regression: kernels, generated data sets, and the tables that a trained network is applied to."""
