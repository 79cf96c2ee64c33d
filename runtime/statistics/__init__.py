"""Cumulants, and weighted groups of them."""
