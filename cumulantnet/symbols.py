"""The sympy symbols in which `derive` writes: `from cumulantnet.symbols import Sigma, alpha, r, s`.

Cumulants are mu, Sigma, G3, G4, ..., and vertices v[legs, unit]. Outputs have the indices r, s, t, u; those of any
order are an expansion's `indices`. k counts the lines of a summed edge. A network has the weights W1, W2, ..., the
biases b1, b2, ..., and the widths n0, n1, ...
"""

import re

import sympy

from cumulantnet.diagrams.symbols import Expr, index, layer_width, symbol

__all__ = ["G3", "G4", "Sigma", "alpha", "beta", "k", "mu", "r", "s", "t", "u", "v"]

mu, Sigma, G3, G4, v = map(symbol, ("mu", "Sigma", "G3", "G4", "v"))
r, s, t, u, k = map(index, "rstuk")
alpha, beta = sympy.symbols("alpha beta")


def __getattr__(name: str) -> Expr:
    if re.fullmatch(r"[Wb][1-9]|G([3-9]|[1-9]\d+)", name):
        return symbol(name)
    if re.fullmatch(r"n\d", name):
        return layer_width(int(name[1]))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
