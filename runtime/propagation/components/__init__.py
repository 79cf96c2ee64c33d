"""Mixtures between layers: each group travels as several Gaussians, which split and merge before a vertex."""
