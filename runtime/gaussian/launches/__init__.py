"""Vertices as launches that can be replayed. The modules one level up give the method; importing these loads numba."""
