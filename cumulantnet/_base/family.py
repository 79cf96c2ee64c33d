"""What the compiler knows of an activation. The runtime names kernels with it and loads no compiler."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

# A rational number times a product of named couplings; a coefficient is a sum of these.
Monomial = tuple[Fraction, tuple[str, ...]]
Coefficient = tuple[Monomial, ...]


@dataclass(frozen=True)
class Family:
    """The polynomial sum_k coefficients[k] z^k, or any activation where there are no coefficients."""

    name: str
    coefficients: tuple[Coefficient, ...] = ()
    couplings: tuple[str, ...] = ()

    @property
    def is_polynomial(self) -> bool:
        return bool(self.coefficients)

    @property
    def powers(self) -> tuple[int, ...]:
        """The powers of z that occur, which are the numbers of legs that a bare vertex can have."""
        return tuple(power for power, coefficient in enumerate(self.coefficients) if coefficient)

    @property
    def degree(self) -> int:
        return max(self.powers, default=0)


def _named(*couplings: str) -> Coefficient:
    return ((Fraction(1), couplings),)


def polynomial_family(powers: Iterable[int]) -> Family:
    """All polynomials with these powers of z: the coefficient of z^k is the coupling `ck`."""
    present = sorted(set(powers))
    coefficients = tuple(_named(f"c{k}") if k in present else () for k in range(present[-1] + 1))
    return Family("polynomial", coefficients, tuple(f"c{k}" for k in present))


QUADRATIC = Family("quadratic", ((), _named(), _named("alpha")), ("alpha",))
CUBIC = Family("cubic", ((), _named(), _named("alpha"), _named("beta")), ("alpha", "beta"))
GENERAL = Family("general")
