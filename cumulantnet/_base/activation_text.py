"""Read the text of `--activation`. It is parsed by the grammar below and never evaluated.

sum     = product (("+" | "-") product)*
product = signed (("*" | "/") signed | power)*
signed  = ("+" | "-")* power
power   = (number | name | "(" sum ")") (("^" | "**") integer)?
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import CUBIC, GENERAL, QUADRATIC, Family
from cumulantnet._base.named_activations import NAMED_ACTIVATIONS

MAX_DEGREE = 16
_MAX_LENGTH = 1000
_MAX_MONOMIALS = 200
_MAX_NESTING = 30
_MAX_BITS = 1000  # of a numerator or denominator, so that every coefficient is also a finite float

# Each name with the numbers of parameters that it may take.
_PARAMETER_COUNTS = {
    "quadratic": (0, 1),
    "cubic": (0, 2),
    **{name: tuple(range(len(row.defaults) + 1)) for name, row in NAMED_ACTIVATIONS.items()},
    "general": (0,),
    "relu_polynomial": (2,),
}
_SPELLINGS = {name.replace("_", ""): name for name in _PARAMETER_COUNTS}
_CHOICES = f"use one of {', '.join(_PARAMETER_COUNTS)}, or a polynomial in z such as 'z + 0.5*z^2 + b*z^3'"
_CALL = re.compile(r"\s*([A-Za-z][\w-]*)\s*(?:\((.*)\))?\s*", re.ASCII | re.DOTALL)
_TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|[A-Za-z]\w*|\*\*|\S", re.ASCII)

# (power of z, sorted couplings) -> rational factor
_Polynomial = dict[tuple[int, tuple[str, ...]], Fraction]
_CONSTANT = (0, ())


@dataclass(frozen=True)
class ParsedActivation:
    """`name` is one of the known names or "polynomial"; `parameters` are the numbers in its parentheses."""

    family: Family
    name: str
    parameters: tuple[float, ...] = ()

    def numeric_coefficients(self) -> tuple[float, ...]:
        """c_0, c_1, ... of a polynomial whose couplings, if it has any, were given values."""
        values = dict(zip(self.family.couplings, self.parameters, strict=False))
        if missing := [name for name in self.family.couplings if name not in values]:
            raise CumulantNetError(f"the activation needs a number in place of {', '.join(missing)}")
        return tuple(
            math.fsum(float(factor) * math.prod(values[name] for name in names) for factor, names in monomials)
            for monomials in self.family.coefficients
        )


def parse_activation(text: str) -> ParsedActivation:
    if not isinstance(text, str):
        raise CumulantNetError(f"the activation must be text, not {type(text).__name__}: {_CHOICES}")
    if len(text) > _MAX_LENGTH:
        raise CumulantNetError(f"the activation has {len(text)} characters; the limit is {_MAX_LENGTH}")
    call = _CALL.fullmatch(text)
    try:
        if call and (name := _SPELLINGS.get(re.sub("[-_]", "", call[1].lower()))):
            return _named(name, call[2] or "")
        return ParsedActivation(_family(_Parser(text).read()), "polynomial")
    except CumulantNetError as error:
        raise CumulantNetError(f"cannot read the activation {text!r}: {error}") from None


def relu_series(gamma: Fraction, degree: int) -> list[Fraction]:
    """c_0 .. c_degree of z sigmoid(gamma z), the thesis's approximation of ReLU (Eq. 129, corrected)."""
    sigmoid = [Fraction(1, 2)]
    for k in range(degree - 1):  # from sigmoid' = sigmoid - sigmoid^2
        sigmoid.append((sigmoid[k] - sum(sigmoid[j] * sigmoid[k - j] for j in range(k + 1))) / (k + 1))
    return [Fraction(0), *(coefficient * gamma**k for k, coefficient in enumerate(sigmoid))]


def _named(name: str, arguments: str) -> ParsedActivation:
    texts = arguments.split(",") if arguments.strip() else []
    values = [_number(_Parser(text).read(), f"a parameter of {name}") for text in texts]
    if len(values) not in _PARAMETER_COUNTS[name]:
        counts = " or ".join(map(str, _PARAMETER_COUNTS[name]))
        raise CumulantNetError(f"{name} takes {counts} parameters, not {len(values)}")
    family = {"quadratic": QUADRATIC, "cubic": CUBIC}.get(name, GENERAL)
    if name == "softplus" and values and values[0] <= 0:
        raise CumulantNetError("the beta of softplus must be positive")
    if name == "relu_polynomial":
        gamma, degree = values
        if gamma <= 0 or degree.denominator != 1 or not 1 <= degree <= MAX_DEGREE:
            raise CumulantNetError(f"gamma must be positive, and the degree an integer from 1 to {MAX_DEGREE}")
        family = _family(_checked({(k, ()): c for k, c in enumerate(relu_series(gamma, int(degree)))}))
    return ParsedActivation(family, name, tuple(map(float, values)))


def _family(polynomial: _Polynomial) -> Family:
    degree = max((power for power, _ in polynomial), default=0)
    if degree == 0:
        raise CumulantNetError(f"it does not depend on z; {_CHOICES}")
    coefficients = tuple(
        tuple((factor, names) for (power, names), factor in polynomial.items() if power == k) for k in range(degree + 1)
    )
    couplings = dict.fromkeys(name for monomials in coefficients for _, names in monomials for name in names)
    return Family("polynomial", coefficients, tuple(couplings))


def _number(polynomial: _Polynomial, what: str) -> Fraction:
    if polynomial.keys() - {_CONSTANT}:
        raise CumulantNetError(f"{what} must be a number")
    return polynomial.get(_CONSTANT, Fraction(0))


def _checked(polynomial: _Polynomial) -> _Polynomial:
    kept = {key: factor for key, factor in polynomial.items() if factor}
    if len(kept) > _MAX_MONOMIALS:
        raise CumulantNetError(f"it expands to more than {_MAX_MONOMIALS} terms")
    for (power, names), factor in kept.items():
        if max(power, len(names)) > MAX_DEGREE:
            raise CumulantNetError(f"its degree is above the limit of {MAX_DEGREE}")
        if max(factor.numerator.bit_length(), factor.denominator.bit_length()) > _MAX_BITS:
            raise CumulantNetError("a number is too large, too small or too long")
    return kept


def _add(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    return _checked({key: left.get(key, Fraction(0)) + right.get(key, 0) for key in left | right})


def _multiply(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    product: _Polynomial = defaultdict(Fraction)
    for (power, names), factor in left.items():
        for (other_power, other_names), other_factor in right.items():
            product[power + other_power, tuple(sorted(names + other_names))] += factor * other_factor
    return _checked(product)


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]  # a stack; "" is the end

    def read(self) -> _Polynomial:
        polynomial = self._sum(0)
        self._expect("")
        return polynomial

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in wanted else None

    def _expect(self, token: str) -> None:
        if self._take(token) is None:
            raise self._unexpected()

    def _unexpected(self) -> CumulantNetError:
        token = self._tokens[-1]
        return CumulantNetError(f"unexpected {repr(token) if token else 'end'}; {_CHOICES}")

    def _sum(self, depth: int) -> _Polynomial:
        if depth > _MAX_NESTING:
            raise CumulantNetError(f"parentheses are nested more than {_MAX_NESTING} deep")
        total = self._product(depth)
        while self._tokens[-1] in ("+", "-"):
            total = _add(total, self._product(depth))
        return total

    def _product(self, depth: int) -> _Polynomial:
        product = self._signed(depth)
        while True:
            if self._take("/"):
                if not (divisor := _number(self._signed(depth), "a divisor")):
                    raise CumulantNetError("it divides by zero")
                product = _multiply(product, {_CONSTANT: 1 / divisor})
            elif self._take("*") or re.match(r"[A-Za-z(]", self._tokens[-1]):
                product = _multiply(product, self._signed(depth))
            else:
                return product

    def _signed(self, depth: int) -> _Polynomial:
        sign = Fraction(1)
        while token := self._take("+", "-"):
            sign = -sign if token == "-" else sign
        return _multiply({_CONSTANT: sign}, self._power(depth))

    def _power(self, depth: int) -> _Polynomial:
        base = self._atom(depth)
        if not self._take("^", "**"):
            return base
        exponent = _number(self._atom(depth), "an exponent") if self._tokens[-1] != "-" else Fraction(-1)
        if exponent.denominator != 1 or not 0 <= exponent <= MAX_DEGREE:
            raise CumulantNetError(f"an exponent must be an integer from 0 to {MAX_DEGREE}")
        power: _Polynomial = {_CONSTANT: Fraction(1)}
        for _ in range(int(exponent)):
            power = _multiply(power, base)
        return power

    def _atom(self, depth: int) -> _Polynomial:
        if self._take("("):
            inner = self._sum(depth + 1)
            self._expect(")")
            return inner
        if self._take("z"):
            return {(1, ()): Fraction(1)}
        if re.match(r"\.?[0-9]", self._tokens[-1]):
            number = self._tokens.pop()
            if abs(int(number.lower().partition("e")[2] or 0)) > _MAX_BITS:
                raise CumulantNetError(f"the number {number} is out of range")
            return _checked({_CONSTANT: Fraction(number)})
        if re.match(r"[A-Za-z]", self._tokens[-1]):
            return {(0, (self._coupling(),)): Fraction(1)}
        raise self._unexpected()

    def _coupling(self) -> str:
        """Refuses the names that would silently mean something other than what was written."""
        name = self._tokens.pop()
        if self._tokens[-1] == "(":
            raise CumulantNetError(f"{name}(...) is no polynomial (write a product as {name}*(...)); {_CHOICES}")
        if re.search(r"z\d*$", name) or name.lower() in ("inf", "nan"):
            raise CumulantNetError(f"{name} cannot name a coefficient; write products and powers as a*z^2")
        return name
