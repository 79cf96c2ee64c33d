"""Engel's letter, and experiments that go past the thesis."""
