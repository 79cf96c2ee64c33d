"""Branches side by side meet no closure, whatever their activations. The oracle is a grid over two inputs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cumulantnet as cn

MEAN, COV = torch.tensor([0.3, -0.2]).double(), torch.tensor([[1.0, 0.4], [0.4, 0.7]]).double()


class Branches(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.maps, self.combine = (
            nn.ModuleList(cn.mlp([2, 3], seed=seed, dtype=torch.float64) for seed in range(3)),
            combine,
        )

    def forward(self, x):
        return self.combine(*(linear(x) for linear in self.maps))


def on_a_grid(model):
    line = torch.linspace(-7, 7, 601).double()
    points = torch.cartesian_prod(line, line)
    weights = (-points.square().sum(1) / 2).softmax(0)
    outputs = model(MEAN + points @ torch.linalg.cholesky(COV).T)
    return weights @ outputs, outputs.T.cov(correction=0, aweights=weights)


COMBINATIONS = {
    "ensemble": lambda a, b, c: a.relu() + b.relu() - c.relu(),
    "unlike activations": lambda a, b, c: a.relu() + b.tanh() - F.gelu(c),
    "two functions of one unit": lambda a, b, c: a.abs() - F.softplus(a) + c,
    "heads": lambda a, b, c: torch.cat([a.relu(), b.sin(), a.sigmoid() + c], 1),
    "square and activation": lambda a, b, c: a.square() + F.silu(b),
    "product and activation": lambda a, b, c: a * b + c.relu(),
    "unlike gates": lambda a, b, c: a * b.sigmoid() + b * c.tanh() + F.elu(a),
}


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("name", COMBINATIONS)
def test_one_layer_of_branches_is_exact_with_its_gradient(name, backend):
    model = Branches(COMBINATIONS[name])
    out, (mean, cov) = cn.propagate(model, cn.Cumulants(MEAN, COV), backend=backend), on_a_grid(model)
    assert out.error == 0
    torch.testing.assert_close((out.mean, out.cov), (mean, cov), rtol=0, atol=2e-4 * cov.norm().item())
    found, expected = (torch.autograd.grad(each.sum(), model.maps[0][0].weight)[0] for each in (out.cov, cov))
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()], ids=str)
def test_a_deep_network_less_its_copy_has_no_variance(activation):
    class Difference(nn.ModuleList):
        def forward(self, x):
            return self[0](x) - self[1](x)

    network = cn.mlp([2, 8, 8, 2], activation, seed=0, dtype=torch.float64)
    given = cn.Cumulants(MEAN, COV)
    out = cn.propagate(Difference([network, copy.deepcopy(network)]), given, 2)
    assert out.cov.abs().max() < 1e-5 * cn.propagate(network, given, 2).cov.abs().max()
