"""Averages over weights, against exact laws, reference values, and integrals over the real weights."""

import itertools
import math

import numpy as np
import pytest
import torch
from numpy.polynomial import Polynomial, hermite_e
from scipy import integrate
from torch import nn
from torch.testing import assert_close

import cumulantnet as cn

TWO = torch.linalg.cholesky(torch.tensor([[2, 0.8], [0.8, 1.4]], dtype=torch.float64))
ROWS = torch.randn(9, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def dense(widths, *activations):
    layers = [nn.Linear(a, b, device="meta") for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[m for pair in zip(layers, itertools.cycle(activations)) for m in pair][:-1])


def at_angle(angle):
    return 1.3 * torch.tensor([[1, 0], [math.cos(angle), math.sin(angle)]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("activation", "bias", "mean", "variance"),
    [
        ("tanh", 0.1, [0.49940697, 0.03295069, -0.16624586, 0.30687142], 1.1113746),
        ("relu", 0.05, [1.53425648, -0.75603934, 0.16068217, 4.0224672], 40.278059),
        ("gelu", 0.1, [1.09946942, -0.0311243, 2.1460873, -23.109505], 28.284495),
    ],
)
def test_the_coefficients_found_by_quadrature(activation, bias, mean, variance):
    model = cn.mlp([2, 8, 8, 8, 8, 1], activation)
    terms = cn.ensemble(model, TWO, 2**0.5, bias**0.5, order=3).kernel_terms[:, 0, 1]
    assert (terms * 8 ** torch.arange(4)).tolist() == pytest.approx(mean, rel=1e-6)
    found = cn.ensemble(model, TWO, 2**0.5, bias**0.5, order=1).cumulant(2)[0, 1, 0, 1]
    assert 8 * float(found) == pytest.approx(variance, rel=1e-6)


@pytest.mark.parametrize("order", range(5))
@pytest.mark.parametrize(("activation", "gain", "growth"), [(nn.Identity(), 1, 2), (nn.ReLU(), 2, 5)])
def test_the_exact_laws_of_linear_and_relu_networks(activation, gain, growth, order):
    widths = [7, 12, 5, 9, 20]
    e = cn.ensemble(dense([3, *widths, 1], activation), ROWS[:1], gain**0.5, order=order)
    law = math.prod(Polynomial([1, growth / n]) for n in widths).coef[1 : order + 1].sum()
    assert float(e.kernel) == pytest.approx(gain * float(ROWS[0].square().mean()), rel=1e-12)
    assert float(e.cumulant(2) / e.kernel**2) == pytest.approx(law, rel=1e-10)


def over_real_weights(widths, activations, x, weight_std, bias_std, nodes):
    """Each point of a Gauss-Hermite grid as one network: its share, its empirical kernel and its tangent kernel."""
    shapes = [shape for a, b in itertools.pairwise(widths) for shape in ((b, a), (b,))][:-1]
    counts = [n for n, shape in zip(np.repeat(nodes, 2), shapes, strict=False) for _ in range(math.prod(shape))]
    rules = [torch.from_numpy(np.array(hermite_e.hermegauss(n))) for n in counts]
    points, shares = (torch.cartesian_prod(*(rule[i] for rule in rules)) for i in (0, 1))

    def forward(flat):
        parts = [part.view(shape) for part, shape in zip(flat.split(list(map(math.prod, shapes))), shapes, strict=True)]
        y = x
        for i, activation in enumerate(activations):
            y = activation(weight_std[i] * y @ parts[2 * i].T / widths[i] ** 0.5 + bias_std[i] * parts[2 * i + 1])
        y = weight_std[-1] * y / widths[-2] ** 0.5
        return y @ parts[-1][0], y @ y.T + bias_std[-1] ** 2

    slopes, kernels = torch.vmap(torch.func.jacrev(forward, has_aux=True))(points)
    return shares.prod(1) / shares.prod(1).sum(), kernels, slopes @ slopes.mT + bias_std[-1] ** 2


BENT, STRAIGHT = cn.Polynomial([0.2, 1, 0.4]), nn.Identity()
LINE = torch.tensor([[0.9], [-0.4], [1.3]], dtype=torch.float64)


def test_a_quadratic_network_whose_series_ends_at_order_four():
    case = [1, 1, 1, 2, 1], [BENT] * 3, LINE[:2], [0.9, 0.6, 1.1, 0.8], [0.3, 0.0, 0.5, 0.2]
    shares, kernels, tangents = over_real_weights(*case, nodes=[9, 5, 3, 2])
    e = cn.ensemble(dense(case[0], *case[1]), *case[2:], order=4)
    assert_close(e.kernel, torch.tensordot(shares, kernels, 1), rtol=1e-10, atol=0)
    assert_close(e.ntk, torch.tensordot(shares, tangents, 1), rtol=1e-10, atol=0)
    assert e.ntk_terms[4].abs().min() > 1e-3


def test_fluctuations_on_three_inputs_whose_series_end():
    case = [1, 2, 1, 1], [BENT, STRAIGHT], LINE, [0.9, 0.7, 1.1], [0.3, 0.4, 0.2]
    shares, kernels, tangents = over_real_weights(*case, nodes=[7, 4, 3])
    kernels, tangents = (each - torch.tensordot(shares, each, 1) for each in (kernels, tangents))
    model = dense(case[0], *case[1])
    e = cn.ensemble(model, *case[2:], order=2)
    assert_close(e.cumulant(2), torch.einsum("n,nab,ncd->abcd", shares, kernels, kernels), rtol=1e-8, atol=0)
    assert_close(e.ntk_cov, torch.einsum("n,nab,ncd->abcd", shares, tangents, tangents), rtol=1e-8, atol=0)
    third = torch.einsum("n,nab,ncd,nef->abcdef", shares, *[kernels[:, :2, :2]] * 3)
    assert_close(cn.ensemble(model, LINE[:2], *case[3:], order=4).cumulant(3), third, rtol=1e-8, atol=0)


@pytest.mark.parametrize(("count", "tolerance"), [(5, 1e-8), (9, 1e-2)])
def test_a_linear_layer_is_wisharts_on_any_number_of_inputs(count, tolerance):
    x = torch.randn(count, 12, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    kernel = x @ x.T / 12
    pairing = torch.einsum("ac,bd->abcd", kernel, kernel)
    wishart = (pairing + pairing.transpose(2, 3)) / 30
    found = cn.ensemble(dense([12, 30, 1], STRAIGHT), x, order=1).cumulant(2)
    assert (found - wishart).norm() < tolerance * wishart.norm()


def test_the_fourth_cumulant_of_one_layer():
    def moment(power):
        return integrate.quad(lambda u: math.tanh(1.3 * u) ** (2 * power) * math.exp(-u * u / 2), -12, 12)[0]

    m1, m2, m3, m4 = (moment(power) / moment(0) for power in range(1, 5))
    e = cn.ensemble(dense([1, 10, 1], nn.Tanh()), [[1.3]], order=3)
    assert float(e.cumulant(4)) == pytest.approx((m4 - 4 * m3 * m1 - 3 * m2**2 + 12 * m2 * m1**2 - 6 * m1**4) / 1000)
    assert not e.cumulant(5).any()


def test_infinite_width_has_the_closed_forms():
    x = torch.randn(300, 3, generator=torch.Generator().manual_seed(2), dtype=torch.float64)
    for name in ("relu", "erf"):
        kernel = tangent = 1.5**2 * x @ x.T / 3 + 0.04
        for _ in range(3):
            std = (kernel.diag() + 0.5 * (name == "erf")).sqrt()
            rho = (kernel / std / std[:, None]).clamp(max=1)
            if name == "relu":
                rest = math.pi - rho.fill_diagonal_(1).acos()
                mean, slope = std * std[:, None] * (rest.sin() + rest * rho) / (2 * math.pi), rest / (2 * math.pi)
            else:
                mean, slope = 2 / math.pi * rho.asin(), 2 / math.pi / (std * std[:, None] * (1 - rho**2).sqrt())
            kernel = 1.5**2 * mean + 0.04
            tangent = kernel + 1.5**2 * slope * tangent
        e = cn.ensemble(cn.mlp([3, 5, 5, 5, 1], name), x, 1.5, 0.2, order=0)
        assert_close((e.kernel, e.ntk), (kernel, tangent), rtol=0, atol=1e-8)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ELU(), nn.Hardtanh(), nn.Mish()], ids=str)
def test_the_series_against_sampled_networks(activation):
    """Order 0 is off by many standard errors here, and order 2 by none."""
    widths, count, x = [3, 10, 6, 1], 200_000, ROWS[:3]
    generator, y = torch.Generator().manual_seed(0), x.expand(count, -1, -1)
    ys, zs = [], []
    for a, b in itertools.pairwise(widths):
        ys.append(1.4 * y / a**0.5)
        weight, bias = (torch.randn(count, n, b, generator=generator).double() for n in (a, 1))
        zs.append((ys[-1] @ weight + 0.2 * bias).requires_grad_())
        y = activation(zs[-1])
    slopes = torch.autograd.grad(zs[-1].sum(), zs)
    tangents = sum((g @ g.mT) * (y @ y.mT + 0.04) for g, y in zip(slopes, ys, strict=True)).detach()
    kernels = (ys[-1] @ ys[-1].mT + 0.04).detach()

    def off(found, samples):
        return float(((found - samples.mean(0)) / samples.std(0)).abs().max() * count**0.5)

    def products(samples):
        return torch.einsum("nab,ncd->nabcd", *[samples - samples.mean(0)] * 2)

    e, first = (cn.ensemble(dense(widths, activation), x, 1.4, 0.2, order) for order in (2, 1))
    assert max(off(e.kernel, kernels), off(e.ntk, tangents)) < 4.5
    assert max(off(e.kernel_terms[0], kernels), off(e.ntk_terms[0], tangents)) > 4.5
    assert max(off(e.cumulant(2), products(kernels)), off(e.ntk_cov, products(tangents))) < 4.5
    assert off(first.ntk_cov, products(tangents)) > off(e.ntk_cov, products(tangents))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.2), nn.Tanh(), nn.SELU()], ids=str)
def test_equal_nearly_equal_opposite_and_zero_inputs(activation):
    model = dense([2, 9, 14, 1], activation)

    def results(x):
        e = cn.ensemble(model, x, 1.3, order=2)
        return torch.stack([e.kernel, e.ntk, e.cumulant(2)[:, :, 0, 1]])

    equal, opposite = results(at_angle(0)), results(at_angle(math.pi))
    assert_close(equal, equal[:, :1, :1].expand_as(equal), rtol=1e-7, atol=0)
    for angle in (1e-3, 1e-6, 1e-9):
        assert_close(results(at_angle(angle)), equal, rtol=2 * angle + 1e-7, atol=0)
        assert_close(results(at_angle(math.pi - angle)), opposite, rtol=0, atol=4 * angle + 1e-6)
    zero = results(at_angle(1) * torch.tensor([[1], [0]]))
    assert_close(zero[:2, 0, 0], equal[:2, 0, 0])
    assert zero[:, 1].abs().max() < 1e-25


@pytest.mark.parametrize(
    ("activation", "angle"), [("tanh", 1.0), ("relu", 1.0), ("relu", 0.005), ("elu", 0.01), ("quadratic", 0.0)]
)
def test_gradients_by_the_inputs_and_the_scales(activation, angle):
    def results(x, weight_std, bias_std):
        e = cn.ensemble(cn.mlp([2, 6, 9, 1], activation), x, weight_std, bias_std, order=1)
        return torch.cat([each.flatten() for each in (e.kernel, e.ntk, e.cumulant(2), e.ntk_cov)])

    given = at_angle(angle), torch.tensor([1.1, 0.9, 1.2]).double(), torch.tensor(0.3).double()
    assert torch.autograd.gradcheck(results, [each.requires_grad_() for each in given], eps=1e-5, fast_mode=True)


def test_gradients_stay_finite_at_equal_and_zero_inputs_or_are_refused():
    x = torch.cat([at_angle(0), torch.zeros(1, 2), -at_angle(0)[:1]]).requires_grad_()
    for activation in ("relu", "tanh"):
        e = cn.ensemble(cn.mlp([2, 6, 9, 1], activation), x, order=1)
        assert torch.autograd.grad(e.kernel.sum() + e.ntk.sum(), x)[0].isfinite().all()
    with pytest.raises(cn.CumulantNetError, match="slope jumps"):
        cn.ensemble(cn.mlp([3, 6, 1], "relu"), ROWS[:3].clone().requires_grad_(), order=1).ntk_cov.sum().backward()


def test_each_layer_is_the_output_of_a_shorter_network():
    widths = [3, 8, 12, 5, 2]
    e = cn.ensemble(dense(widths, nn.GELU()), ROWS[:2], 1.2, 0.1, order=1)
    assert len(e.layers) == 4 and e.layers[-1] is e
    for depth, layer in enumerate(e.layers):
        short = cn.ensemble(dense(widths[: depth + 2], nn.GELU()), ROWS[:2], 1.2, 0.1, order=1)
        for name in ("kernel_terms", "ntk_terms", "ntk_cov", "error"):
            assert_close(getattr(layer, name), getattr(short, name))
    assert_close(e.layers[0].kernel, 1.44 * ROWS[:2] @ ROWS[:2].T / 3 + 0.01)


def test_many_inputs_give_what_their_pairs_give():
    x, model = torch.randn(1500, 3, generator=torch.Generator().manual_seed(3)).double(), cn.mlp([3, 9, 9, 1], "relu")
    x[1400] = x[7]
    chosen = [7, 300, 1400, 1499]
    many, few = (cn.ensemble(model, rows, 1.4, 0.1, order=0) for rows in (x, x[chosen]))
    assert_close(many.ntk[chosen][:, chosen], few.ntk)
    assert_close(many.layers[1].kernel[chosen][:, chosen], few.layers[1].kernel)
    assert many.kernel.equal(many.kernel.T)


def test_the_default_is_the_lowest_order_within_one_percent():
    def of(width, depth, order=None):
        return cn.ensemble(cn.mlp([2, *[width] * depth, 1], "gelu"), TWO, 2**0.5, 0.1**0.5, order)

    wide, narrow = of(1000, 4), of(32, 4)
    assert (wide.order, narrow.order) == (0, 1) and narrow.error < 0.01 < of(32, 4, 0).error
    assert (narrow.kernel - of(32, 4, 3).kernel).norm() < narrow.error * narrow.kernel.norm()
    assert_close(wide.cumulant(2), of(1000, 4, 1).cumulant(2))  # not the zeros of order 0
    with pytest.raises(cn.AccuracyError, match="depth over width"):
        of(6, 20)


class Written(nn.Module):
    def __init__(self, skips=False):
        super().__init__()
        self.last, self.first, self.skips = nn.Linear(3, 1), nn.Linear(3, 3), skips

    def forward(self, x):
        return self.last(self.first(x).tanh() + (x if self.skips else 0))


def test_models_are_read_as_users_write_them():
    def kernel(model, x=ROWS, **options):
        return cn.ensemble(model, x, order=1, **options).kernel

    plain = kernel(dense([3, 3, 1], nn.Tanh()))
    assert_close(kernel(Written()), plain)
    nested = nn.Sequential(nn.Flatten(), dense([3, 3], None), nn.Tanh(), nn.Dropout(), nn.Linear(3, 1)).eval()
    assert_close(kernel(nested, ROWS[:, None]), plain)
    assert_close(kernel(dense([3, 3, 1], cn.Elementwise(torch.tanh)), ROWS.float()), plain.float())
    assert_close(kernel(dense([3, 3, 1], nn.PReLU())), kernel(dense([3, 3, 1], nn.LeakyReLU(0.25))))
    assert_close(kernel(nn.Linear(3, 1, bias=False), bias_std=1.0), ROWS @ ROWS.T / 3)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (dense([3, 4, 1], nn.LayerNorm(4)), {}, "LayerNorm"),
        (dense([3, 4, 1], nn.Softmax(1)), {}, "Softmax"),
        (dense([3, 4, 1], nn.Dropout()), {}, "Dropout"),
        (dense([3, 4, 1], nn.BatchNorm1d(4).eval()), {}, "BatchNorm1d"),
        (nn.Sequential(nn.Conv1d(1, 1, 1), nn.Linear(3, 1)), {}, "Conv1d"),
        (nn.Sequential(nn.Linear(3, 1), nn.ReLU()), {}, "end with a Linear"),
        (nn.Sequential(*[nn.Linear(3, 3)] * 2), {}, "two places"),
        (Written(skips=True), {}, "only Linear layers"),
        (nn.Linear(4, 1), {}, "takes 4 features"),
        (nn.Linear(3, 1), {"weight_std": [1, 2]}, "each of 1 linear"),
        (nn.Linear(3, 1), {"bias_std": -1}, "negative"),
        (cn.mlp([3, *[4] * 12, 1]), {"weight_std": 9}, "overflows"),
    ],
)
def test_refusals_name_their_cause(model, options, words):
    with pytest.raises(cn.CumulantNetError, match=words):
        cn.ensemble(model, ROWS, **options)


@pytest.mark.parametrize(
    ("activation", "point"),
    [
        ("tanh", (1, 0, 0)),
        (nn.ReLU(), (2, 0, 1)),
        ("leaky_relu(0.5)", (1.6, 0, 1)),
        ("erf", (math.pi / 4, 0, 0)),
        (nn.GELU(), (1.98305826, 0.17292239, 3.56155281)),
        ("silu", (1.98800468, 0.55514317, 14.32017362)),
    ],
)
def test_critical_points(activation, point):
    found = cn.critical(activation)
    assert (found.weight_std**2, found.bias_std**2, found.variance) == pytest.approx(point, rel=1e-7)


@pytest.mark.parametrize(
    ("activation", "words"), [("sigmoid", "origin"), ("quadratic", "repels"), (cn.Elementwise(torch.sign), "jumps")]
)
def test_an_activation_without_a_critical_point_says_why(activation, words):
    with pytest.raises(cn.CumulantNetError, match=words):
        cn.critical(activation)
