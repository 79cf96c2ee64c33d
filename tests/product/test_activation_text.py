from fractions import Fraction

import pytest
import sympy

from cumulantnet import CumulantNetError
from cumulantnet._base.activation_text import parse_activation, relu_series
from cumulantnet._base.family import CUBIC, GENERAL, QUADRATIC


@pytest.mark.parametrize(
    ("text", "family", "name", "parameters"),
    [
        ("quadratic", QUADRATIC, "quadratic", ()),
        (" quadratic( -1/4 ) ", QUADRATIC, "quadratic", (-0.25,)),
        ("cubic(0.5, 1e-1)", CUBIC, "cubic", (0.5, 0.1)),
        ("ReLU", GENERAL, "relu", ()),
        ("LeakyReLU(0.1)", GENERAL, "leaky_relu", (0.1,)),
        ("softplus(2)", GENERAL, "softplus", (2.0,)),
        ("general", GENERAL, "general", ()),
    ],
)
def test_names(text, family, name, parameters):
    parsed = parse_activation(text)
    assert (parsed.family, parsed.name, parsed.parameters) == (family, name, parameters)


@pytest.mark.parametrize(
    ("text", "coefficients"),
    [
        ("z + 0.5z^2", (0, 1, 0.5)),
        ("-z**2/4 + 3", (3, 0, -0.25)),
        ("(1 + z)(1 - z) - -z", (1, 1, -1)),
        ("z(z + 2)^2 - z^3", (0, 4, 4)),
        ("cubic(2, 3)", (0, 1, 2, 3)),
        ("relu_polynomial(2, 4)", (0, 1 / 2, 2 / 4, 0, -8 / 48)),
    ],
)
def test_numeric_polynomials(text, coefficients):
    assert parse_activation(text).numeric_coefficients() == coefficients


def test_couplings_rise_with_the_power_and_decimals_stay_exact():
    parsed = parse_activation("a z^3 + 0.1*lambda*z + (c + b)*z^2")
    assert parsed.family.couplings == ("lambda", "c", "b", "a")
    assert parsed.family.coefficients[1] == ((Fraction(1, 10), ("lambda",)),)
    with pytest.raises(CumulantNetError, match="number in place of lambda"):
        parsed.numeric_coefficients()


def test_relu_series_is_the_taylor_series():
    z = sympy.Symbol("z")
    series = sympy.series(z / (1 + sympy.exp(-3 * z)), z, n=9).removeO()
    assert relu_series(Fraction(3), 8) == [series.coeff(z, k) for k in range(9)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "unexpected end"),
        ("rleu", "does not depend on z"),
        ("cos(z)", "no polynomial"),
        ("z + az^2", "cannot name"),
        ("z.real", "unexpected '.'"),
        ("__import__('os')", "unexpected '_'"),
        ("z + é", "unexpected 'é'"),
        ("1/z", "divisor"),
        ("z/0", "zero"),
        ("z^-1", "exponent"),
        ("z^0.5", "exponent"),
        ("z^9*z^9", "degree"),
        ("1e999999999*z", "out of range"),
        ("((9^16)^16)^16*z", "too large"),
        ("(a+b+c+d+z)^9", "more than 200"),
        ("(" * 99 + "z" + ")" * 99, "nested"),
        ("z+" * 999, "characters"),
        ("relu(1)", "takes 0"),
        ("elu(a)", "must be a number"),
        ("relu_polynomial(1, 2.5)", "integer"),
        (None, "must be text"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(CumulantNetError, match=cause):
        parse_activation(text)
