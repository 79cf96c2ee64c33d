"""The letter's identities, for `selfcheck`. Each compares two routes that share no formula."""

import math
from collections.abc import Iterator
from fractions import Fraction

from cumulantnet.machines._decoders import MACHINES
from cumulantnet.machines._gamma import gamma_form, large_k_limit
from cumulantnet.machines._theory import correlations, distribution_by_count

_COMMITTEES = (1, 3, 5, 13, 25)


def identities() -> Iterator[tuple[str, bool]]:
    for machine in MACHINES:
        agree = all(_moments_agree(machine, units) for units in range(1, 14, 2 if machine == "committee" else 1))
        yield f"Engel: {machine.replace('and', 'AND')}: c_n by enumeration, K <= 13", agree
    yield "Engel: Eq. 8 equals the sum of Eq. 5", _gamma_agrees(8, first=1)
    yield "Engel: Eq. 11, times 2/K, equals the sum of Eq. 9", _gamma_agrees(11, first=1)
    yield "Engel: Eq. 13 gives c_n for even n", _gamma_agrees(13, first=2)
    yield "Engel: Eq. 14 gives c_n for odd n", _gamma_agrees(14, first=1)
    yield "Engel: c_(K-n+1) = (-1)^((K+1)/2) c_n for even n", all(map(_is_mirrored, _COMMITTEES))
    yield "Engel: the large-K limits hold, with |c_K| -> 1/2", _limits_hold(1_000_001)


def _signed_count(units: int, n: int, negative: int) -> int:
    """The sum of tau_1 .. tau_n over the states with this many negative units."""
    return sum((-1) ** i * math.comb(n, i) * math.comb(units - n, negative - i) for i in range(negative + 1))


def _moments_agree(machine: str, units: int) -> bool:
    probabilities = distribution_by_count(machine, units)
    moments = [sum(p * _signed_count(units, n, m) for m, p in enumerate(probabilities)) for n in range(units + 1)]
    return moments == [1, *correlations(machine, units)]


def _exact_value(equation: int, units: int, n: int) -> Fraction:
    minority = units // 2
    if equation == 8:
        return Fraction(sum(_signed_count(units, n, m) for m in range(minority + 1)), 2**units)
    if equation == 11:
        return Fraction(_signed_count(units, n, minority), 2 * math.comb(units, minority))
    return Fraction(correlations("committee", units)[n - 1])


def _gamma_agrees(equation: int, first: int) -> bool:
    return all(
        math.isclose(gamma_form(n, units, equation=equation), _exact_value(equation, units, n), rel_tol=1e-11)
        for units in _COMMITTEES
        for n in range(first, units + 1, 2)
    )


def _is_mirrored(units: int) -> bool:
    even = correlations("committee", units)[1::2]
    return even[::-1] == [(-1) ** ((units + 1) // 2) * value for value in even]


def _limits_hold(units: int) -> bool:
    """The next term is smaller by about n / sqrt(K)."""
    return all(
        math.isclose(large_k_limit("committee", n, units), gamma_form(n, units, equation=13 + n % 2), rel_tol=0.01)
        for n in [*range(1, 6), *range(units - 4, units + 1)]
    )
