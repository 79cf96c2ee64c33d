"""Samples of the real model on Gaussian groups, for `predict` and for the check of an expansion."""
