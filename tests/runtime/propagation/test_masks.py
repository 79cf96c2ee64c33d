"""Masks of general activations, dense and in factors."""

import pytest
import torch
from finite_oracle import assert_close, cumulants_of, random_distribution
from torch import nn

import cumulantnet as cn

pytestmark = pytest.mark.filterwarnings("ignore::cumulantnet.CumulantNetWarning")
WIDE = cn.Truncation(3, wide=True)


def skewed():
    return cn.Cumulants(*cumulants_of(*random_distribution(0, 3, count=30), 3))


@pytest.mark.parametrize("truncation", [3, WIDE], ids=["dense", "wide"])
def test_the_two_stars_make_the_third_cumulant_of_distinct_units(truncation):
    masks = (None, ["g:rst"], ["g:rs.rt"])
    whole, *parts = (cn.propagate(nn.Tanh(), skewed(), truncation, "torch", mask=mask)[3] for mask in masks)
    assert_close([sum(part[0, 1, 2] for part in parts)], [whole[0, 1, 2]])
    for part in parts:
        assert part[0, 1, 2].abs() > 1e-4
        assert_close([part.diagonal()], [whole.diagonal()])


def test_without_the_summed_edge_even_close_relus_are_uncorrelated():
    x = cn.Cumulants(torch.zeros(2).double(), torch.tensor([[1, 0.9999], [0.9999, 1]]).double())
    whole, masked = (cn.propagate(nn.ReLU(), x, 2, "torch", mask=mask).cov for mask in (None, ["g:rs"]))
    assert_close([masked], [whole.diagonal().diag()])


def test_masking_the_diagrams_of_the_trace_sets_order_four_to_zero():
    model = cn.mlp([3, 3, 3], nn.Tanh(), 0, dtype=torch.float64)
    x = cn.Cumulants(*list(skewed())[:2])
    mask = {0: ["g:rs@rrss", "g:rest@rrss", "g:1@rrrr", "g:rest@rrrr"]}
    found = cn.propagate(nn.Sequential(nn.Tanh(), *model), x, 3, "torch", mask=mask)
    hidden = cn.Cumulants(*cn.propagate(nn.Tanh(), x, 3, "torch"), torch.zeros((3,) * 4).double())
    assert_close(found, cn.propagate(model, hidden, 3, "torch"), 1e-4)
