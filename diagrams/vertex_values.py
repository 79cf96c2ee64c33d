"""The vertices v_k = E[phi^(k)(z)] of the named activations under a Gaussian, as formulas and as numbers.

By parts, v_k = std^-k E[phi(mean + std u) He_k(u)] for a standard normal u. That needs no derivative of phi.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from cumulantnet._base.activation_text import ParsedActivation
from cumulantnet._base.named_activations import NAMED_ACTIVATIONS, activation_source, evaluated, parameters_of
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet.diagrams.diagram_sum import Note
from cumulantnet.diagrams.symbols import Expr, index, symbol

Array = NDArray[np.float64]
_Z, _U = sympy.symbols("z u", real=True)
_STEP, _BELL, _HERMITE = sympy.symbols("Phi N He")  # of mean / std, in the closed forms
_IN_SYMPY: dict[str, Any] = {
    "maximum": sympy.Max,
    "minimum": sympy.Min,
    "erfc": lambda x: 1 - sympy.erf(x),
    "expm1": lambda x: sympy.exp(x) - 1,
    "log1p": lambda x: sympy.log(1 + x),
    "where": lambda test, then, otherwise: (
        otherwise if test.has(sympy.oo) else sympy.Piecewise((then, test), (otherwise, True))
    ),
}


def exact(value: float) -> Fraction:
    """The simple fraction or the decimal that was typed."""
    simple = Fraction(value).limit_denominator()
    return simple if float(simple) == value else Fraction(repr(value))


def activation_formula(activation: ParsedActivation, z: Expr = _Z) -> Expr:
    if activation.name == "general":
        return sympy.Function("phi")(z)
    meanings = _IN_SYMPY | _parameters(activation) | {"z": z}
    return evaluated(
        NAMED_ACTIVATIONS[activation.name].formula, lambda name: meanings.get(name, getattr(sympy, name, None))
    )


def vertex_formula(activation: ParsedActivation, legs: Expr, unit: Expr) -> Expr:
    """In the unit's mu and Sigma. `legs` may be a symbol, which then stands for 1 or more."""
    mean, std = symbol("mu")[unit], sympy.sqrt(symbol("Sigma")[unit, unit])
    if not _has_closed_form(activation):
        integrand = activation_formula(activation, mean + std * _U) * sympy.hermite_prob(legs, _U) * _density(_U)
        return sympy.Integral(integrand, (_U, -sympy.oo, sympy.oo)) / std**legs
    ratio = mean / std
    meanings = {_STEP: (1 + sympy.erf(ratio / sympy.sqrt(2))) / 2, _BELL: _density(ratio)}
    meanings[_HERMITE] = sympy.hermite_prob(legs - 2, ratio) if legs not in (0, 1) else 0
    first, own = (_relu_vertex(activation, each, ratio, std).xreplace(meanings) for each in (1, legs))
    return own if legs.is_Integer else sympy.Piecewise((first, sympy.Eq(legs, 1)), (own, True))


def vertex_notes(activation: ParsedActivation) -> Iterator[Note]:
    yield Note(
        "v[k,r] = E[phi^(k)(z)] for z ~ N(mu[r], Sigma[r,r])",
        r"$v_k(r) = \langle \phi^{(k)}(z) \rangle$ for $z \sim \mathcal{N}(\mu_r, \Sigma_{rr})$",
        is_drawn=False,
    )
    if activation.name == "general":
        return
    phi = activation_formula(activation)
    latex = sympy.latex(phi) if not phi.is_Piecewise else sympy.latex(phi.args[1].expr)
    beyond = f", but $z$ for ${sympy.latex(phi.args[0].cond)}$" if phi.is_Piecewise else ""
    yield Note(f"y = phi(z) = {phi}", rf"$\phi(z) = {latex}${beyond}", is_drawn=False)
    if not _has_closed_form(activation):
        integral = "Integral(phi(mu[r] + sqrt(Sigma[r,r])*u)*hermite_prob(k, u)*exp(-u**2/2), (u, -oo, oo))"
        yield Note(f"v[k,r] = {integral}/(sqrt(2*pi)*Sigma[r,r]**(k/2))", "")
        return
    ratio, std = sympy.symbols("x sigma")
    names = {_STEP: r"\Phi(x)", _BELL: r"\Phi'(x)", _HERMITE: r"\mathrm{He}_{k-2}(x)"}
    for legs in (0, 1, index("k")):
        value, is_higher = _relu_vertex(activation, legs, ratio, std), legs == index("k")
        latex = rf"$v_{legs}(r) =$ ${sympy.latex(value, symbol_names=names)}$" + r", $k \geq 2$" * is_higher
        yield Note(f"v[{legs},r] = {value}" + " for k >= 2" * is_higher, latex, is_drawn=False)
    yield Note(
        "sigma = sqrt(Sigma[r,r]); x = mu[r]/sigma; Phi and N are the standard normal distribution function and "
        "density at x; He = hermite_prob(k - 2, x)",
        r"with $\sigma^2 = \Sigma_{rr}$, $x = \mu_r / \sigma$ and the normal distribution function $\Phi$",
        is_drawn=False,
    )


def activation_function(activation: ParsedActivation) -> Integrand:
    source = activation_source(activation.name, activation.parameters, "numpy")
    function: Integrand = eval(source, {"Integrand": Integrand, "np": np, "math": math})  # the table's text
    return function


def _parameters(activation: ParsedActivation) -> dict[str, Expr]:
    """A threshold only guards against overflow, so it is shown only if it is given."""
    values = parameters_of(activation.name, activation.parameters)
    hidden = {"threshold"} - set(list(values)[: len(activation.parameters)])
    return {name: sympy.oo if name in hidden else sympy.Rational(exact(value)) for name, value in values.items()}


def _slope(activation: ParsedActivation) -> Expr | None:
    """Below zero, where the vertices have a closed form."""
    row = NAMED_ACTIVATIONS.get(activation.name)
    return evaluated(row.slope, _parameters(activation).get) if row else None


def _has_closed_form(activation: ParsedActivation) -> bool:
    return _slope(activation) is not None


def _density(u: Expr) -> Expr:
    return sympy.exp(-(u**2) / 2) / sympy.sqrt(2 * sympy.pi)


def _relu_vertex(activation: ParsedActivation, legs: Expr, ratio: Expr, std: Expr) -> Expr:
    """The first derivative is a step, and the higher ones are a delta function and its derivatives."""
    slope = sympy.Rational(_slope(activation))
    step = slope + (1 - slope) * _STEP
    if legs == 0:
        return std * (ratio * step + (1 - slope) * _BELL)
    return step if legs == 1 else (1 - slope) * (-1) ** legs * _HERMITE * _BELL / std ** (legs - 1)
