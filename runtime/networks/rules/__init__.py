"""What each ATen operation does to values of the graph. Importing a module enters its rules in the table."""

from cumulantnet.runtime.networks.rules import elementwise, linear, maxima, moves
from cumulantnet.runtime.networks.rules.table import DECOMPOSITIONS, RULES, Call

__all__ = ["DECOMPOSITIONS", "RULES", "Call", "elementwise", "linear", "maxima", "moves"]
