"""What each ATen operation does to values of the graph. Importing a module enters its rules in the table."""

from cumulantnet.runtime.frontend.rules import draws, elementwise, linear, maxima, moves, products, rows
from cumulantnet.runtime.frontend.rules.table import DECOMPOSITIONS, RULES, AtenCall

__all__ = [
    "DECOMPOSITIONS",
    "RULES",
    "AtenCall",
    "draws",
    "elementwise",
    "linear",
    "maxima",
    "moves",
    "products",
    "rows",
]
