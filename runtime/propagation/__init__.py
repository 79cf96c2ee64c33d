"""Lowers a network to a Program, then runs it or counts its cost."""

from cumulantnet._base.released import former_names

__getattr__ = former_names(__name__)
