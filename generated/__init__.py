"""Kernels for the common truncations. `make kernels` writes them."""
