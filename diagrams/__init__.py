"""Feynman diagrams for cumulants: enumeration, selection, formulas and drawings."""
