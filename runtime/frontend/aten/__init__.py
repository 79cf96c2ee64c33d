"""What each ATen operation does to the graph. Importing a module enters its rules in the table."""

from cumulantnet.runtime.frontend.aten import draws, elementwise, linear, maxima, products, rows
from cumulantnet.runtime.frontend.aten.table import DECOMPOSITIONS, RULES, AtenCall

__all__ = ["DECOMPOSITIONS", "RULES", "AtenCall", "draws", "elementwise", "linear", "maxima", "products", "rows"]
