"""Deep chains of wide layers: compressed factors, their closures, and outputs that stop at a lower order."""

import itertools
import math
import pickle
import warnings

import pytest
import torch
from finite_oracle import cumulants_of, random_distribution
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cumulantnet as cn
from cumulantnet.runtime.backends import backends
from cumulantnet.runtime.backends.backends import NUMBA
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.propagation import lowering, schedule
from cumulantnet.runtime.propagation.rules import activation as activation_rule
from cumulantnet.runtime.propagation.storage import compressed
from cumulantnet.runtime.propagation.storage.factored import _implied_fourth, _without_overshoot
from cumulantnet.runtime.propagation.storage.folding import fitted
from cumulantnet.runtime.propagation.storage.held import HeldUnits
from cumulantnet.runtime.propagation.storage.remainder import remainder_for

WIDTH = 128


def wide(compression=None):
    return cn.Truncation(3, wide=True, compression=compression)


def network(widths, activation=nn.ReLU, seed=0, bias_std=0.1, dtype=torch.float64):
    return cn.mlp(widths, activation(), seed, weight_std=2**0.5, bias_std=bias_std, dtype=dtype).requires_grad_(False)


def standard(width, dtype=torch.float64):
    return cn.Cumulants(torch.zeros(width, dtype=dtype), torch.eye(width, dtype=dtype))


def gap(a, b):
    return float((a - b).norm() / b.norm())


def products(*arguments):
    with FlopCounterMode(display=False) as counter:
        out = cn.propagate(*arguments, "torch")
    return out, counter.get_total_flops()


@pytest.mark.usefixtures("every_network_is_deep")
@pytest.mark.parametrize(
    ("widths", "activation", "order", "backend"),
    [([3, *[WIDTH] * 6, 4], nn.ReLU, 2, "numba"), ([3, 20, 140, 30, 190, WIDTH, 4], nn.GELU, 3, "torch")],
)
def test_a_slight_compression_changes_no_order_and_no_gradient(widths, activation, order, backend):
    model = network(widths, activation).requires_grad_()
    groups = [
        cumulants_of(0.5 * points, weights, order)
        for points, weights in (random_distribution(seed, 3, count=30) for seed in (0, 1))
    ]
    x = cn.Cumulants(*map(torch.stack, zip(*groups, strict=True)))

    def results(compression):
        out = cn.propagate(model, x, wide(compression), backend, allow_invalid=True)
        gradient = torch.autograd.grad(out.cov.square().sum() + out[3].square().sum(), list(model.parameters())[:-1])
        return [*(part.detach() for part in out), *gradient]

    assert max(map(gap, results(1e-14), results(0))) < 1e-5


@pytest.fixture(scope="module")
def deep():
    return network([256] * 18, seed=2, bias_std=0.0, dtype=torch.float32)[:-1], standard(256, torch.float32)


@pytest.fixture
def every_network_is_deep(monkeypatch):
    monkeypatch.setattr(schedule, "_UNITS", -math.inf)
    monkeypatch.setattr(lowering, "_remembered", {})


def test_a_shallow_network_keeps_all_unless_it_is_told():
    model, x = network([WIDTH] * 9), standard(WIDTH)
    usual, kept, told = (
        cn.propagate(model, x, wide(compression), "torch", allow_invalid=True).cov for compression in (None, 0, 1)
    )
    assert usual.equal(kept) and not told.equal(kept)


def test_more_compression_costs_less_and_loses_more(deep):
    (kept, all_work), *others = (products(*deep, wide(compression)) for compression in (0, 0.01, 1))
    (close, more), (usual, less) = others
    assert less < 0.6 * all_work and less < more < all_work
    assert 0 < 3 * gap(close.cov, kept.cov) < gap(usual.cov, kept.cov) < 0.03
    assert 0.7 < sum(step.operations for step in cn.plan(*deep, wide(), "torch").steps if step.is_product) / less < 1.4


def test_it_matches_sampling_with_valid_variances(deep):
    model, x = deep
    samples = model(torch.randn(30_000, 256, generator=torch.Generator().manual_seed(0)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = cn.propagate(model, x, wide(), "torch")
    gaussian = cn.propagate(model, x, 2, "torch")
    assert gap(out.mean, samples.mean(0)) < gap(gaussian.mean, samples.mean(0)) / 3
    assert gap(out.cov, samples.T.cov()) < gap(gaussian.cov, samples.T.cov()) / 4


@pytest.mark.usefixtures("every_network_is_deep")
def test_the_gradient_is_that_of_the_compressed_result():
    model, x = network([WIDTH] * 7), standard(WIDTH)
    weight = model[2].weight.requires_grad_()
    step = 1e-7 * torch.randn(WIDTH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def value():
        return cn.propagate(model, x, wide(5), "torch").cov.square().sum()

    (gradient,) = torch.autograd.grad(start := value(), weight)
    with torch.no_grad():
        weight += step
        assert float(value() - start) == pytest.approx(float((gradient * step).sum()), rel=1e-3)


def test_rescaled_units_lose_no_more():
    model, x = network([WIDTH] * 8), standard(WIDTH)

    def loss():
        return gap(
            *(cn.propagate(model, x, wide(compression), "torch", allow_invalid=True).cov for compression in (0.3, 0))
        )

    usual = loss()
    for before, after in itertools.pairwise(model[::2]):
        scales = torch.logspace(-0.7, 0.7, WIDTH, dtype=torch.float64)
        before.weight *= scales[:, None]
        before.bias *= scales
        after.weight /= scales
    assert loss() < 2 * usual


@pytest.mark.usefixtures("every_network_is_deep")
@pytest.mark.parametrize("case", ["constant input", "a layer of zeros", "all units off"])
def test_degenerate_networks_stay_finite(case):
    model = network([WIDTH] * 6 + [2], dtype=torch.float32)
    x = cn.Cumulants(torch.ones(WIDTH), torch.eye(WIDTH) * (case != "constant input"))
    model[4].weight *= case != "a layer of zeros"
    model[4].bias -= 1e3 * (case == "all units off")
    out = cn.propagate(model.requires_grad_(), x, wide(), "torch")
    gradients = torch.autograd.grad(out.mean.sum() + out.cov.sum() + out[3].sum(), list(model.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
    torch.testing.assert_close(out.mean, model(torch.ones(WIDTH)))


@pytest.mark.usefixtures("every_network_is_deep")
def test_shapes_alone_are_enough():
    out = cn.propagate(network([WIDTH] * 6 + [2]).to("meta"), standard(WIDTH), wide())
    assert out.cov.is_meta and out.cov.shape == (2, 2)


@pytest.mark.usefixtures("every_network_is_deep")
def test_a_mask_may_leave_order_three_unread():
    model, x = network([WIDTH] * 4), standard(WIDTH)
    whole = cn.propagate(model, x, wide(), "torch").mean
    assert 0 < gap(cn.propagate(model, x, wide(), "torch", order=1, mask=["g:rrr"]).mean, whole) < 0.02


def test_the_remainder_has_the_missing_trace():
    generator = torch.Generator().manual_seed(0)
    root, missing, metric = (torch.rand(2, rows, 6, dtype=torch.float64, generator=generator) for rows in (3, 1, 1))
    cov, metric = root.mT @ root, metric[:, 0] + 0.1
    once = torch.einsum("grs,gt->grst", cov, remainder_for(missing, cov, metric)[:, 0])
    third = once + once.transpose(1, 3) + once.transpose(2, 3)
    assert gap(torch.einsum("grrs,gr,gs->gs", third, metric**2, metric), missing[:, 0]) < 1e-3


def random_covariance(width, inputs):
    root = torch.randn(width, inputs, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return root @ root.T / inputs


def test_the_fold_is_exact_for_stars_of_its_two_shapes():
    cov = random_covariance(30, 8)
    gain, a, b = torch.randn(3, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    stars = (gain**2 * (a[:, None] * cov.diag() + b[:, None] * cov**2)).fill_diagonal_(99)
    assert gap(fitted(stars[None], cov[None], gain[None])[0], torch.stack([a, b], 1)) < 0.01


def test_the_fold_passes_a_fluctuating_scale_through_a_relu():
    """A scale of small variance v gives any values the third cumulant 2 v mean x cov, and relu(s z) = s relu(z)."""
    v, mean, cov = 0.01, torch.linspace(-2, 2, 200, dtype=torch.float64), random_covariance(200, 2000)
    variance, remainder = cov.diag(), 2 * v * mean
    std, t = variance.sqrt(), mean / variance.sqrt()
    gain, density = torch.special.ndtr(t), (-t * t / 2).exp() / math.sqrt(2 * math.pi)
    vertices = torch.stack([mean * gain + std * density, gain, density / std, -t * density / variance])
    third = variance[:, None] * remainder + 2 * remainder[:, None] * cov
    fourth = 4 * v * (variance[:, None] * variance + 2 * cov**2)
    (stars,) = linear_kernel().heavier_stars.function(cov[None], third[None], fourth[None], vertices[None, :, None])
    added = fitted(stars, cov[None], gain[None])[0, :, 0]
    assert gap(gain * remainder + added, 2 * v * vertices[0]) < 0.02 < 0.2 < gap(gain * remainder, 2 * v * vertices[0])


def test_the_fold_brings_a_deep_network_nearer_to_its_samples(monkeypatch):
    model, x = network([WIDTH] * 27, seed=3, bias_std=0.0, dtype=torch.float32), standard(WIDTH, torch.float32)
    half = torch.randn(20_000, WIDTH, generator=torch.Generator().manual_seed(0))
    truth = model(torch.cat([half, -half])).mean(0)

    def error():
        monkeypatch.setattr(lowering, "_remembered", {})
        return gap(cn.propagate(model, x, wide(), "torch", order=1, allow_invalid=True).mean, truth)

    usual = error()
    monkeypatch.setattr(activation_rule, "folded", lambda *_: None)
    assert usual < 0.8 * error()


def test_units_that_do_not_bend_cost_less_and_change_little(deep, monkeypatch):
    usual, less = products(*deep, wide())
    monkeypatch.setattr(compressed, "held_units", lambda *_: HeldUnits())
    with_all, more = products(*deep, wide())
    gaussian = cn.propagate(*deep, 2, "torch")
    assert less < 0.85 * more
    assert gap(usual.mean, with_all.mean) < gap(gaussian.mean, with_all.mean) / 10
    assert gap(usual.cov, with_all.cov) < gap(gaussian.cov, with_all.cov) / 10


def test_the_implied_fourth_order_is_that_of_a_bent_gaussian():
    nodes = torch.linspace(-9, 9, 91, dtype=torch.float64)[:, None]
    bent = (nodes + 0.01 * nodes**2) * torch.tensor([1.0, -2.0])
    _, cov, third, fourth = cumulants_of(bent, (-(nodes[:, 0] ** 2) / 2).softmax(0), 4)
    rrss, rrrs, level = _implied_fourth(cov[None], torch.einsum("rrs->rs", third)[None], torch.ones(1).double())
    assert gap(rrss[0], torch.einsum("rrss->rs", fourth)) < 0.01 > gap(rrrs[0], torch.einsum("rrrs->rs", fourth))
    pairings = cov.trace() ** 2 + 2 * cov.square().sum()
    assert float((1 - level) * pairings) == pytest.approx(float(rrss.sum()))
    assert not _implied_fourth(cov[None], torch.einsum("rrs->rs", third)[None], 0 * level)[0].any()


def test_only_a_slightly_negative_variance_becomes_zero():
    cov = torch.full((1, 3, 3), 0.1).diagonal_scatter(torch.tensor([[4.0, -0.01, -1.0]]), dim1=1, dim2=2)
    assert _without_overshoot(cov)[0].equal(torch.tensor([[4, 0, 0.1], [0, 0, 0], [0.1, 0, -1]]))


def test_our_own_product_takes_views_and_has_torch_s_gradients(monkeypatch):
    monkeypatch.setattr(backends, "_LEAST_WORK", 1)
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(2, 37, 41, dtype=torch.float64, generator=generator).requires_grad_() for _ in range(3))
    found, expected = (
        (result := multiply(a[:, :30, :9].mT, b[:, :30], c[:, :9]), *torch.autograd.grad(result.sum(), (a, b, c)))
        for multiply in (backends.multiplier(NUMBA), lambda a, b, c: a @ b + c)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("compression", [-1, math.nan, math.inf, True, "1"])
def test_a_compression_that_is_no_amount_is_refused(compression):
    with pytest.raises(cn.CumulantNetError, match="compression must be a finite number"):
        wide(compression)


@pytest.mark.parametrize(
    "options", [{"order": 3}, {"order": 2, "wide": True}, {"order": 3, "wide": True, "components": 3}]
)
def test_compression_needs_factors(options):
    with pytest.raises(cn.CumulantNetError, match="compression is for"):
        cn.Truncation(**options, compression=1)


def test_a_pickle_without_a_compression_gets_the_usual_one():
    old = wide()
    del old.__dict__["compression"]
    assert pickle.loads(pickle.dumps(old)) == wide()


@pytest.mark.usefixtures("every_network_is_deep")
@pytest.mark.parametrize(
    ("widths", "activation", "truncation"),
    [([WIDTH] * 7, nn.ReLU, wide()), ([3, 8, 8, 8, 2], nn.ReLU, wide()), ([3, 5, 5, 2], lambda: cn.Quadratic(0.2), 4)],
)
def test_a_lower_order_gives_the_same_numbers_for_less(widths, activation, truncation):
    arguments = network(widths, activation), standard(widths[0]), truncation, "torch"
    whole, mean_only = cn.propagate(*arguments), cn.propagate(*arguments, order=1)
    assert mean_only.order == 1
    torch.testing.assert_close(mean_only.mean, whole.mean)
    assert cn.plan(*arguments, order=1).operations < cn.plan(*arguments).operations


@pytest.mark.parametrize(("order", "message"), [(3, "carries only order 2"), (0, "at least 1"), (1.5, "whole number")])
def test_an_order_that_cannot_be_given_is_refused(order, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        cn.propagate(network([2, 3, 1]), standard(2), order=order)


def test_factors_that_outgrow_the_plan_and_the_memory_are_refused(monkeypatch):
    width = 384
    shrinking = network([width] * 21, dtype=torch.float32)
    lasting = network([width] * 21, nn.Tanh, dtype=torch.float32)
    for seed, layer in enumerate(lasting[::2]):
        nn.init.orthogonal_(layer.weight, generator=torch.Generator().manual_seed(seed))
    x = cn.Cumulants(torch.zeros(width), 0.1 * torch.eye(width))
    planned = cn.plan(lasting, x, wide(), "torch").peak_bytes
    monkeypatch.setattr("cumulantnet.runtime.base.memory.available_memory", lambda: 1.2 * planned)
    assert cn.propagate(shrinking, x, wide(), "torch", order=2).cov.isfinite().all()
    with pytest.raises(cn.CumulantNetError, match="factors that do not shrink needs"):
        cn.propagate(lasting, x, wide(), "torch", order=2)
