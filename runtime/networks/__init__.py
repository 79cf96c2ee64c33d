"""Activations, and reading a torch model."""
