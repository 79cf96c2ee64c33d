"""The values of dressed vertices."""
