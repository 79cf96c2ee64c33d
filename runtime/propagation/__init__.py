"""Lowers a network to a Program, then runs it or counts its cost."""
