"""Averages over random weights."""
