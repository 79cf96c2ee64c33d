"""The factored third order, and the accuracy of higher orders for general activations."""

import pytest
import torch
from finite_oracle import assert_close, cumulants_of, probe, random_distribution
from torch import nn

import cumulantnet as cn

WIDE = cn.Truncation(3, wide=True)
pytestmark = pytest.mark.filterwarnings("ignore::cumulantnet.CumulantNetWarning")


@pytest.mark.parametrize(
    ("input_order", "backend"), [(2, "torch"), (3, "torch"), (4, "torch"), (2, "numba"), (4, "numba")]
)
def test_factors_give_the_dense_result(input_order, backend):
    model = cn.mlp([4, 7, 5, 6, 3], nn.ReLU(), 0, dtype=torch.float64)
    x = cn.Cumulants(*cumulants_of(*random_distribution(0, 4, (2,), count=200), input_order))
    results = []
    for out in (list(cn.propagate(model, x, 3, "torch")), list(cn.propagate(model, x, WIDE, backend))):
        results.append([*out, *torch.autograd.grad(probe(out), list(model.parameters()))])
    assert_close(*results, 1e-9)


def test_each_order_lowers_the_error():
    model = cn.mlp([24] * 5, nn.ReLU(), 0, weight_std=1.4, bias_std=0.1).requires_grad_(False)
    outputs = model(torch.randn(1_000_000, 24, generator=torch.Generator().manual_seed(0))).double()
    x = cn.Cumulants(torch.zeros(24), torch.eye(24))
    errors = [(cn.propagate(model, x, rule, "torch").cov - outputs.T.cov()).norm() for rule in (2, WIDE, 4)]
    assert errors[0] > 2 * errors[1]
    assert errors[1] > errors[2]


def test_the_trace_respects_the_scale_of_each_unit():
    """Scaling a ReLU unit up and its outgoing weights down changes nothing, so a small unit gets a small share."""
    model, x = cn.mlp([6, 12, 12, 2], nn.ReLU(), 0, dtype=torch.float64), cn.Cumulants(torch.zeros(6), torch.eye(6))
    before = cn.propagate(model, x, WIDE)
    with torch.no_grad():
        model[0].weight[0] *= 1e-3
        model[0].bias[0] *= 1e-3
        model[2].weight[:, 0] *= 1e3
    assert_close([cn.propagate(model, x, WIDE).mean], [before.mean], 1e-2)


def test_the_third_order_is_multiplied_out_only_when_read():
    model = cn.mlp([3, 4, 2], nn.Tanh(), 0, dtype=torch.float64)
    x = cn.Cumulants(torch.zeros(3), torch.eye(3))
    expected, out = cn.propagate(model, x, WIDE, "torch")[3], cn.propagate(model, x, WIDE, "torch")
    with torch.no_grad():
        model[2].weight.zero_()
    assert_close([out[3]], [expected])
    huge = cn.propagate(cn.mlp([3, 4, 3000], nn.Tanh(), 0), x, WIDE, "torch")
    with pytest.raises(cn.CumulantNetError, match="needs"):
        huge[3]
