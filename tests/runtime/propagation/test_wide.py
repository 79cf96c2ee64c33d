"""The factored third order, and the accuracy of higher orders for general activations."""

import pytest
import torch
from finite_oracle import assert_close, cumulants_of, probe, random_distribution
from torch import nn

import cumulantnet as cn
from cumulantnet.diagrams.selection import kernel_diagrams
from cumulantnet.runtime.propagation.schedule import activation_kernels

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
    errors = [
        (cn.propagate(model, x, rule, "torch", allow_invalid=True).cov - outputs.T.cov()).norm()
        for rule in (2, WIDE, 4)
    ]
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


@pytest.mark.parametrize("input_order", [2, 3])
def test_an_order_that_is_read_later_is_refused_if_it_cannot_fit(input_order, monkeypatch):
    x = cn.Cumulants(*cumulants_of(*random_distribution(0, 2), input_order))
    hidden, _ = cn.propagate_layers(cn.mlp([2, 400, 1], nn.ReLU(), 0), x, WIDE, "torch", allow_invalid=True)
    monkeypatch.setattr("cumulantnet.runtime.base.memory.available_memory", lambda: 10**6)
    with pytest.raises(cn.CumulantNetError, match="order 3 of 400 units needs"):
        hidden.before.packed(3)


def test_a_mask_may_leave_only_the_diagonals_of_the_higher_orders():
    model, stats = cn.mlp([2, 4, 4, 1], nn.Tanh(), 0, dtype=torch.float64), cn.tasks.xor().components
    ids = [part.id for part in kernel_diagrams(activation_kernels(model, stats.cumulants, 3)[1])]
    mask = {1: [name for name in ids if "s" in name.replace("rest", "")]}
    # The mean reads only those diagonals, so this mask leaves it as it is.
    for rule in (3, WIDE):
        masked, whole = (cn.propagate(model, stats.cumulants, rule, "torch", mask=off) for off in (mask, None))
        assert_close([masked.mean], [whole.mean])


def test_small_float32_activations_keep_the_trace():
    model = cn.mlp([6, 12, 12, 2], nn.ReLU(), 0, bias_std=0)
    means = [
        cn.propagate(model, cn.Cumulants(torch.zeros(6), std**2 * torch.eye(6)), WIDE, "torch").mean / std
        for std in (1, 1e-5)
    ]
    assert_close(means[:1], means[1:], 1e-5)
    constant = cn.propagate(model, cn.Cumulants(torch.zeros(6), torch.zeros(6, 6)), WIDE, "torch")
    assert torch.autograd.grad(probe(constant), model[0].weight)[0].isfinite().all()
