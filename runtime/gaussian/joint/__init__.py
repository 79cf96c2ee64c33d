"""Cumulants through the vertices that join several units: whole cumulants in, whole cumulants out."""
