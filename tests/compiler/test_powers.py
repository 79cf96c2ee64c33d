"""Cumulants with repeated indices from cumulants of powers, and the pairings of a Gaussian."""

import math

import pytest
import torch
from finite_oracle import cumulants_of, random_distribution

import cumulantnet as cn
from cumulantnet.diagrams.powers import from_powers, pairings


@pytest.mark.parametrize("repeats", [(2,), (3,), (4,), (2, 1), (2, 2), (1, 3), (1, 2, 1)], ids=str)
def test_cumulants_of_powers_give_those_with_repeated_indices(repeats):
    points, probabilities = random_distribution(0, len(repeats))

    def of_powers(powers):
        raised = torch.stack([points[:, unit] ** power for unit, power in enumerate(powers) if power], 1)
        return cumulants_of(raised, probabilities, raised.shape[1])[-1][tuple(range(raised.shape[1]))]

    found = sum(weight * math.prod(map(of_powers, parts)) for weight, parts in from_powers(repeats))
    units = tuple(unit for unit, count in enumerate(repeats) for _ in range(count))
    torch.testing.assert_close(found, cumulants_of(points, probabilities, len(units))[-1][units])


def test_pairings():
    assert pairings("rrss") == {("rr", "ss"): 1, ("rs", "rs"): 2}
    assert pairings("rrrrrs") == {("rr", "rr", "rs"): 15}


def test_any_input_reaches_the_even_cumulants_two_orders_above_the_budget():
    assert [diagram.id for diagram in cn.derive(1, "general", budget=2).diagrams] == ["g:1", "g:rrr", "g:rrrr"]
    assert "g:rrss" in [diagram.id for diagram in cn.derive(2, "general", budget=2).diagrams]
