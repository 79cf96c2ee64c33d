"""The sympy symbols of formulas. A cumulant is symmetric in its indices, and a vertex is v[legs, unit].

The two classes equal, hash and sort as sympy's own, whose names they bear for that reason. So a plain
`IndexedBase("Sigma")[r, s]` still finds its entry.
"""

import re
from functools import cache
from typing import Any

import sympy

Expr = Any  # sympy has no type annotations

_SYMMETRIC = re.compile(r"Sigma|G\d+")


class IndexedBase(sympy.IndexedBase):  # type: ignore[misc]
    def __getitem__(self, indices: Any) -> Expr:
        return Indexed(self, *super().__getitem__(indices).indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, sympy.IndexedBase) and self._hashable_content() == other._hashable_content()

    __hash__ = sympy.IndexedBase.__hash__


class Indexed(sympy.Indexed):  # type: ignore[misc]
    def __new__(cls, base: Expr, *indices: Any) -> Expr:
        if not isinstance(base, sympy.IndexedBase):  # an array was put in its place
            return sympy.Indexed(base, *indices)
        if _SYMMETRIC.fullmatch(base.name):
            indices = tuple(sorted(map(sympy.sympify, indices), key=sympy.default_sort_key))
        return super().__new__(cls, base, *indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, sympy.Indexed) and self._hashable_content() == other._hashable_content()

    __hash__ = sympy.Indexed.__hash__

    def _eval_subs(self, old: Expr, new: Expr) -> Expr:
        """An entry is found with its indices in any order, and a named activation's vertex by the general one."""
        if isinstance(old, sympy.Indexed) and isinstance(old.base, sympy.IndexedBase):
            general = Indexed(symbol("v"), *self.indices) if self.base.name == "v" else self
            if Indexed(old.base, *old.indices) in (self, general):
                return new
        return None


@cache
def symbol(name: str) -> Expr:
    """The base of a cumulant, a vertex, a weight or a bias."""
    return IndexedBase(name)


def vertex_of(activation: str) -> Expr:
    """It prints as v, but differs from the v of any other activation."""
    return IndexedBase(sympy.Symbol("v", **{f"of {activation}": True}))


def index(name: str) -> Expr:
    return sympy.Symbol(name, integer=True)  # so it differs from a coupling of the same name


def layer_width(layer: int | str) -> Expr:
    """n0 counts the inputs."""
    return sympy.Symbol(f"n{layer}", integer=True, positive=True)
