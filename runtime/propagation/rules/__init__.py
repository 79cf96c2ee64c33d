"""How cumulants pass each kind of vertex."""
