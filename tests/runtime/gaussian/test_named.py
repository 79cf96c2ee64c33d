"""One row of the table gives an activation everywhere."""

import math

import numpy as np
import pytest
import sympy
import torch
from torch import nn
from vertex_routes import compute, tensor

import cumulantnet as cn
from cumulantnet._base.named_activations import NAMED_ACTIVATIONS
from cumulantnet.runtime.networks.activations import NamedActivation, named_function

MEAN, COV = tensor([0.3, -1.1]), tensor([[1.5, -0.7], [-0.7, 0.6]])


@pytest.mark.parametrize("name", NAMED_ACTIVATIONS)
def test_the_formula_is_torchs_function(name):
    function = named_function(name)
    by_formula, by_torch = (compute(function, MEAN[None], COV[None], route=route) for route in ("launches", "arrays"))
    torch.testing.assert_close(tuple(by_formula), tuple(by_torch), atol=1e-9, rtol=1e-9)
    np.testing.assert_allclose(cn.derive(1, name).evaluate([MEAN, COV]), by_torch.shift[0], atol=1e-10)
    z = torch.linspace(-3, 3, 7, dtype=torch.float64)
    assert torch.equal(cn.mlp([1, 1, 1], name)[1](z), function(z))


class Traced(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("size", [1, 30, 200])
@pytest.mark.parametrize("module", [NamedActivation("sin"), Traced(torch.sin)], ids=["named", "traced"])
def test_sin_has_its_closed_form(module, size, backend):
    cov = size**2 * COV
    decay = -(cov.diagonal() + cov.diagonal()[:, None]) / 2
    mean = MEAN.sin() * torch.exp(-cov.diagonal() / 2)
    second = (
        (MEAN - MEAN[:, None]).cos() * (decay + cov).exp() - (MEAN + MEAN[:, None]).cos() * (decay - cov).exp()
    ) / 2
    found = cn.propagate(module, cn.Cumulants(MEAN, cov), 2, backend)
    torch.testing.assert_close(found.mean, mean, atol=1e-9, rtol=0)
    torch.testing.assert_close(found.cov, second - torch.outer(mean, mean), atol=5e-5, rtol=0)


@pytest.mark.parametrize("module", [NamedActivation("erf"), Traced(torch.erf)], ids=["named", "traced"])
def test_erf_has_its_closed_form(module):
    roots = (1 + 2 * COV.diagonal()).sqrt()
    expected = 2 / math.pi * torch.asin(2 * COV / roots / roots[:, None])  # Williams, 1997
    torch.testing.assert_close(cn.propagate(module, cn.Cumulants(0 * MEAN, COV)).cov, expected, atol=5e-5, rtol=0)
    torch.testing.assert_close(cn.propagate(module, cn.Cumulants(MEAN, COV)).mean, torch.erf(MEAN / roots))


@pytest.mark.parametrize("name", ["erf", "sin"])
def test_derive_writes_them_and_models_keep_them(name, tmp_path):
    assert cn.derive(1, name).explicit.has(getattr(sympy, name))
    model, x = cn.mlp([2, 3, 1], name, seed=0), torch.ones(1, 2)
    cn.save_model(model, tmp_path / "model.cnm")
    assert torch.equal(cn.load_model(tmp_path / "model.cnm")(x), model(x))


def test_an_unknown_name_is_refused():
    with pytest.raises(cn.CumulantNetError, match="erf, sin"):
        NamedActivation("cos")
