"""Units that are off leave the products, within the stated bound."""

import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cumulantnet as cn
from cumulantnet._support.gaussian_series import SERIES_TOLERANCE
from cumulantnet.runtime.propagation import lowering
from cumulantnet.runtime.propagation.storage import live, skipping
from cumulantnet.runtime.propagation.storage.held import held_units

WIDE = cn.Truncation(3, wide=True)


def network(width=24, activation=nn.ReLU, weight_std=1.4):
    widths = [30, width, width, width, 3]
    model = cn.mlp(widths, activation(), 0, weight_std=weight_std, bias_std=0.1, dtype=torch.float64)
    return model.requires_grad_(False)


def images(count=3, std=0.03):
    return cn.noisy(torch.randn(3, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0))[:count], std)


def gap(a, b):
    return float(((a - b).norm() / b.norm()).detach())


@pytest.fixture
def kept_and_dropped(monkeypatch):
    """A call's result and its operations: with every unit, and where every layer counts as large."""

    def both(call):
        for least in (math.inf, 0):
            monkeypatch.setattr(skipping, "_LEAST_OPERATIONS", least)
            monkeypatch.setattr(skipping, "_LEAST_ON_AN_ENTRY", least)
            monkeypatch.setattr(lowering, "_remembered", {})
            with FlopCounterMode(display=False) as counter:
                result = call()
            yield result, counter.get_total_flops()

    return both


@pytest.mark.parametrize(
    ("truncation", "backend"),
    [(2, "numba"), (WIDE, "numba"), *((each, "torch") for each in (2, 3, 4, WIDE, cn.Truncation(2, components=3)))],
)
def test_every_order_loses_next_to_nothing(truncation, backend, kept_and_dropped):
    model, x = network(), images()
    (kept, more), (dropped, less) = kept_and_dropped(
        lambda: cn.propagate(model, x, truncation, backend, allow_invalid=True)
    )
    assert 0 < gap(dropped.cov, kept.cov) < SERIES_TOLERANCE
    std = float(kept.cov.diagonal(dim1=1, dim2=2).mean().sqrt())
    for order, (found, expected) in enumerate(zip(dropped, kept, strict=True), 1):
        assert (found - expected).abs().max() < 1e-3 * std**order
    assert backend == "numba" or less < 0.9 * more


def test_saturated_units_are_off_too(kept_and_dropped):
    model, x = network(64, nn.Tanh, 12), images(std=1e-3)
    (kept, more), (dropped, less) = kept_and_dropped(lambda: cn.propagate(model, x, 2, "torch"))
    assert gap(dropped.cov, kept.cov) < 2 * SERIES_TOLERANCE  # two layers drop units
    assert less < 0.9 * more


@pytest.mark.parametrize("seed", range(4))
def test_the_bound_holds_and_is_nearly_reached(seed):
    generator = torch.Generator().manual_seed(seed)
    root, weight = torch.randn(2, 200, 200, dtype=torch.float64, generator=generator)
    root *= torch.logspace(-12, 0, 200, dtype=torch.float64)[:, None]
    cov = root @ root.T
    is_live = live.live_units(1e-4, weight, cov[None])[0]
    scale = (weight**2 / (weight**2 * cov.diag()).sum(1, keepdim=True)).sum(0).sqrt()
    scaled = cov * scale * scale[:, None]
    assert 0.5e-4 < (scaled * is_live * is_live[:, None] - scaled).norm() / scaled.diag().norm() < 1e-4


def test_rounding_at_a_unit_without_variance_drops_no_others():
    cov, weight = torch.eye(8, dtype=torch.float64), torch.block_diag(*torch.ones(2, 4, 4, dtype=torch.float64))
    cov[4:, 4:], cov[0, 7], cov[7, 0] = 0, 1e-20, 1e-20
    assert live.live_units(1e-4, weight, cov[None])[0, :4].all()


def test_a_unit_that_is_seldom_on_drops_no_other_factors():
    variance, third = torch.tensor([[1.0] * 7 + [1e-14], [0.1] * 7 + [1e-14]], dtype=torch.float64)
    cov, weight = variance.diag()[None], torch.eye(8, dtype=torch.float64)
    assert live.counting_factors(1e-4, weight, cov, 0 * cov, third.diag()[None], 0 * third[None]).all()


def test_an_output_that_reads_only_faint_units_keeps_them():
    variance = torch.tensor([1.0] * 10 + [1e-14] * 30, dtype=torch.float64)
    weight = torch.ones(20, 40, dtype=torch.float64)
    weight[0] = 1e-3 * (torch.arange(40) >= 35)
    assert live.live_units(1e-4, weight, variance.diag()[None])[0].tolist() == [True] * 10 + [False] * 25 + [True] * 5


@pytest.mark.parametrize("truncation", [2, WIDE])
def test_a_group_does_not_depend_on_the_others(truncation, kept_and_dropped):
    model, mean, std = network(), images().mean, torch.tensor([[0.03], [3], [0.1]], dtype=torch.float64)

    def covariances():
        inputs = [cn.noisy(mean[rows], std[rows]) for rows in (slice(None), [0], [1], [2])]
        return [cn.propagate(model, x, truncation, "torch", allow_invalid=True).cov for x in inputs]

    _, ((together, *alone), _) = kept_and_dropped(covariances)
    assert max(map(gap, together, torch.cat(alone))) < 1e-12


@pytest.mark.parametrize("seed", range(3))
def test_the_factors_that_are_left_out_keep_their_bound(seed):
    generator = torch.Generator().manual_seed(seed)
    weight, cp_factor, repeated = torch.randn(3, 40, 40, dtype=torch.float64, generator=generator)
    cp_weight, repeated = torch.logspace(-12, 0, 40).double(), repeated * torch.logspace(-12, 1, 40)[:, None]
    variance = torch.rand(40, dtype=torch.float64, generator=generator)
    counts = live.counting_factors(1e-4, weight, *(x[None] for x in (variance.diag(), cp_factor, repeated, cp_weight)))
    scale = (weight**2 / (weight**2 * variance).sum(1, keepdim=True)).sum(0).sqrt().diag()

    def terms(kept):
        stars = torch.einsum("k,rk,sk,tk->rst", cp_weight * kept, *[scale @ cp_factor] * 2, scale)
        return torch.stack([stars, torch.einsum("k,rk,sk,kt->rst", kept, scale, scale, repeated @ scale)])

    assert 0 < gap(terms(counts[0].double()), terms(torch.ones(40).double())) < 1e-4


def test_linear_units_add_no_factors(kept_and_dropped):
    model = network(32)[:5]
    model[0].bias[:24] = 20  # none is off
    (kept, more), (dropped, less) = kept_and_dropped(lambda: cn.propagate(model, images(1, 1), WIDE, "torch", order=2))
    assert gap(dropped.cov, kept.cov) < 1e-12 and less < 0.7 * more


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1))

    def forward(self, x):
        return x + self.inner(x)


def convolutional(bias=True):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4, affine=False)
    norm.running_var.copy_(torch.tensor([1e-4, 1, 1, 100]))
    first = [layer for n in (2, 4, 4) for layer in (nn.Conv2d(n, 4, 3, padding=1, bias=bias), nn.ReLU())]
    later = [norm, nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.ReLU(), Residual(), nn.ReLU(), nn.Conv2d(4, 6, 3, 2)]
    return nn.Sequential(*first, *later, nn.ReLU(), nn.Flatten()).double().eval().requires_grad_(False)


def pictures():
    return cn.noisy(torch.randn(2, 2, 9, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), 0.03)


def test_convolutions_skip_the_rows_of_units_that_are_off(kept_and_dropped):
    model = convolutional()
    (kept, more), (dropped, less) = kept_and_dropped(lambda: cn.propagate(model, pictures(), 2, "torch").cov)
    assert 0 < gap(dropped, kept) < 2 * SERIES_TOLERANCE and gap(dropped, dropped.mT) < 1e-12
    assert less < 0.95 * more


def test_filters_of_zero_keep_their_gradient_without_a_bias(kept_and_dropped):
    model = convolutional(bias=False)
    model[2].weight[:, :2] = 0
    weight = model[2].weight.requires_grad_()
    x = cn.Cumulants(pictures().mean, pictures().cov)
    (kept, _), (dropped, _) = kept_and_dropped(
        lambda: torch.autograd.grad(cn.propagate(model, x, 2, "torch", input_shape=(2, 9, 9)).cov.sum(), weight)[0]
    )
    assert dropped.equal(kept) and kept[:, :2].any()


def test_weights_of_zero_keep_their_gradient(kept_and_dropped):
    model = network()
    model[2].weight[:, :16] = 0
    weight = model[2].weight.requires_grad_()
    (kept, _), (dropped, _) = kept_and_dropped(
        lambda: torch.autograd.grad(cn.propagate(model, images(), 2, "torch").cov.sum(), weight)[0]
    )
    assert dropped.equal(kept) and kept[:, :16].any()


def test_an_exact_result_drops_nothing(kept_and_dropped):
    x = cn.Cumulants(torch.zeros(30), torch.logspace(-20, 0, 30).diag() + 1e-22)
    (kept, _), (dropped, _) = kept_and_dropped(lambda: cn.propagate(network()[:3], x, 2, "torch").cov)
    assert dropped.equal(kept)


def test_held_units_leave_out_less_than_their_share():
    t = torch.linspace(-6, 6, 401, dtype=torch.float64)
    std, density = torch.logspace(-3, 3, 401, dtype=torch.float64), (-t * t / 2).exp() / math.sqrt(2 * math.pi)
    vertices = torch.stack([0 * t, torch.special.ndtr(t), density / std, -t * density / std**2])
    units, bent = held_units(1e-3, vertices, std**2)
    bends = density**2 * (1 / 2 + t**2 / 6)
    assert 0.8e-3 < 1 - bends[units[:bent]].sum() / bends.sum() < 1e-3
    assert t[units[:bent]].abs().max() < 2.6 and t[units[bent:]].min() > 2 and t[units].max() == 6


def test_a_wide_symmetric_product_takes_less_than_the_whole():
    torch.manual_seed(0)
    root, layer = torch.randn(2, 40, 40, dtype=torch.float64), nn.Linear(40, 530).double()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        found = cn.propagate(layer, cn.Cumulants(root[:, 0], root @ root.mT), 2, "torch").cov
    torch.testing.assert_close(found, layer.weight @ root @ root.mT @ layer.weight.T)
    assert counter.get_total_flops() < 0.75 * 2 * 2 * 40 * 530**2


def test_the_backends_agree_where_torch_passes_linear_units_by():
    model, x = network(256)[:5].requires_grad_(), images(2, 0.05)

    def results(backend):
        cov = cn.propagate(model, x, 2, backend).cov
        return cov, *torch.autograd.grad(cov.square().sum(), [*model.parameters()][:-1])

    assert max(map(gap, results("torch"), results("numba"))) < 1e-10
