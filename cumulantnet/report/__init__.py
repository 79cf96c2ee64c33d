"""Explanations: which statistics of the data a network uses, and through which diagrams."""
