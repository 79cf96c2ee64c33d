"""Mixtures between layers, against quadrature of the real network."""

import math
import pickle

import pytest
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.propagation.components import FIRST, Mixture, merge, split

F64 = torch.float64
PLANE = cn.Cumulants(torch.zeros(2, dtype=F64), torch.eye(2, dtype=F64))


def network(activation=None, widths=(2, 10, 10, 10, 3), seed=5):
    return cn.mlp(widths, activation or nn.ReLU(), seed, weight_std=1.5, bias_std=0.4, dtype=F64)


def on_a_grid(function):
    """The values on a fine grid over a standard Gaussian plane, and the weight of each."""
    line = torch.linspace(-6, 6, 241, dtype=F64)
    points = torch.cartesian_prod(line, line)
    with torch.no_grad():
        return function(points), (-points.square().sum(1) / 2).softmax(0)


def errors(found, function):
    values, weights = on_a_grid(function)
    cov = values.T.cov(correction=0, aweights=weights)
    return (found.mean - weights @ values).norm() / cov.trace().sqrt(), (found.cov - cov).norm() / cov.norm()


def mixed(model, x, components, order=2, **options):
    truncation = cn.Truncation(order, components=components, **options)
    return cn.propagate(model, x, truncation, "torch", allow_invalid=order > 2)


def random_mixture(count, width=4):
    generator = torch.Generator().manual_seed(0)
    shares, mean, factor = (torch.randn(2, count, *[width] * n, generator=generator, dtype=F64) for n in range(3))
    return Mixture(shares.softmax(1), mean, factor @ factor.mT)


def moments_along(mixture, direction):
    mean, variance = mixture.mean @ direction, mixture.cov @ direction @ direction
    moments = [torch.ones_like(mean), mean]
    for n in range(1, 5):
        moments.append(mean * moments[n] + n * variance * moments[n - 1])
    return (torch.stack(moments) * mixture.shares).sum(-1)


def test_a_split_keeps_five_moments_and_a_merge_two():
    mixture, direction = random_mixture(7), torch.tensor([1.0, -2.0, 0.5, 1.0], dtype=F64)
    finer, coarser = split(mixture, 31, lambda mean, variance: variance, 9, FIRST), merge(mixture, 3)
    assert (finer.shares.shape, coarser.shares.shape) == ((2, 31), (2, 3))
    torch.testing.assert_close(moments_along(finer, direction), moments_along(mixture, direction))
    torch.testing.assert_close(moments_along(coarser, direction)[:3], moments_along(mixture, direction)[:3])
    assert torch.linalg.eigvalsh(finer.cov).min() > 0


def test_only_what_bends_is_split_and_only_what_is_alike_is_merged():
    means = torch.tensor([[[-50.0], [0.0], [50.0], [50.1]]], dtype=F64)
    mixture = Mixture(torch.full((1, 4), 0.25, dtype=F64), means, torch.ones(1, 4, 1, 1, dtype=F64))
    finer = split(mixture, 6, lambda mean, variance: (mean.abs() < 1) * variance, 9, FIRST)
    assert finer.mean[finer.variance < 1].abs().max() < 2
    assert merge(mixture, 3).mean.flatten().tolist() == pytest.approx([-50, 0, 50.05])


def test_the_error_falls_with_the_components():
    # On average: in one network the errors of several layers may cancel at some count.
    models = [network(activation, seed=seed) for activation in (nn.ReLU(), nn.Tanh()) for seed in (5, 6)]
    with torch.no_grad():
        found = [[errors(mixed(model, PLANE, count), model) for model in models] for count in (1, 9, 81)]
    one, few, many = torch.tensor(found).log().mean(1).exp()
    assert (many < few).all() and (few < one).all() and (many < one / 5).all()


def test_one_hidden_layer_stays_exact():
    model = network(widths=(2, 10, 3))
    assert torch.equal(mixed(model, PLANE, 27).cov, mixed(model, PLANE, 1).cov)


def test_order_three_gains_too_and_is_the_same_dense_and_wide():
    model = network(widths=(2, 8, 8, 2))
    dense, wide = (mixed(model, PLANE, 27, 3, wide=wide) for wide in (False, True))
    for order in (1, 2, 3):
        torch.testing.assert_close(wide[order], dense[order])
    assert errors(wide, model)[1] < errors(mixed(model, PLANE, 1, 3, wide=True), model)[1] / 3
    values, weights = on_a_grid(model)
    centred = values - weights @ values
    third = torch.einsum("n,nr,ns,nt->rst", weights, centred, centred, centred)
    assert (wide[3] - third).norm() < 0.05 * third.norm()


def test_parts_inherit_the_higher_cumulants_of_the_input():
    samples = torch.empty(2000, 2, dtype=F64).exponential_(generator=torch.Generator().manual_seed(0))
    model = cn.mlp([2, 4, 2], cn.Quadratic(0.3), 0, dtype=F64)
    x = cn.estimate(samples, order=3).cumulants
    whole, parts = mixed(model, x, 1, 3), mixed(model, x, 9, 3)
    torch.testing.assert_close(parts.mean, whole.mean)
    torch.testing.assert_close(parts.cov, whole.cov)  # it reads moments up to order 4, which a split keeps
    assert (parts[3] - whole[3]).norm() < 0.01 * whole[3].norm()


def test_groups_do_not_meet_and_backends_agree():
    model, points = network(), torch.tensor([[0.1, 0.2], [-1.0, 0.5], [2.0, 0.0]], dtype=F64)
    spreads = torch.tensor([[0.5], [1.0], [0.0]])
    together = cn.propagate(model, cn.noisy(points, spreads), cn.Truncation(2, components=15), "numba")
    for group in range(3):
        alone = mixed(model, cn.noisy(points[group, None], spreads[group]), 15)
        torch.testing.assert_close(together.mean[group], alone.mean[0], atol=1e-4, rtol=0)
        torch.testing.assert_close(together.cov[group], alone.cov[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(together.mean[2], model(points[2]))


def test_the_gradient_is_that_of_the_value():
    model = network(cn.Quadratic(0.2), (2, 4, 4, 4, 2))

    def outputs(points, std):
        return tuple(mixed(model, cn.noisy(points, std), 9))

    inputs = torch.tensor([[0.3, -0.2]], dtype=F64), torch.tensor([0.4, 0.7], dtype=F64)
    assert torch.autograd.gradcheck(outputs, [part.requires_grad_() for part in inputs])


def test_dead_units_and_points_have_finite_gradients():
    model = network().float()
    model[0].bias.data[:5] = -100
    out = mixed(model, cn.noisy(torch.zeros(2, 2), torch.tensor([[0.0], [1.0]])), 9)
    (out.mean.sum() + out.cov.sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_layers_are_pooled():
    model = network()
    layers = cn.propagate_layers(model, PLANE, cn.Truncation(2, components=81), "torch")
    for depth, layer in enumerate(layers[:-1]):
        assert max(errors(layer.before, model[: 2 * depth + 1])) < 0.06
        assert max(errors(layer.after, model[: 2 * depth + 2])) < 0.06


def test_convolutions_and_skip_branches():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.spread, self.conv, self.head = nn.Linear(2, 16), nn.Conv2d(1, 1, 3, padding=1), nn.Linear(4, 2)

        def forward(self, x):
            x = 3 * self.spread(x).view(-1, 1, 4, 4)
            x = nn.functional.max_pool2d(x + self.conv(x.relu()), 2)
            return self.head(x.tanh().flatten(1))

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Residual().double()
    one, many = (errors(mixed(model, PLANE, count), model) for count in (1, 45))
    assert many[0] < one[0] / 3 and many[1] < one[1] / 3


def test_loss_fit_and_plan():
    model, rule = network(widths=(2, 6, 6, 2)), cn.Truncation(2, components=9)
    stats = cn.Statistics(cn.Cumulants([[1.0, 0], [-1, 0]], 0.3 * torch.eye(2).repeat(2, 1, 1)), [1, 3], torch.eye(2))
    out = cn.propagate(model, stats.cumulants, rule, "torch")
    each = (out.mean - stats.targets).square().sum(1) + out.cov.diagonal(dim1=1, dim2=2).sum(1)
    torch.testing.assert_close(cn.loss(model, stats, rule, "torch"), stats.weights.double() @ each)
    plan = cn.plan(model, stats, rule)
    assert any("split" in step.name for step in plan.steps)
    assert plan.operations > 5 * cn.plan(model, stats).operations
    history = cn.fit(model, stats, 30, truncation=rule, lr=0.03, backend="torch")
    assert math.isfinite(history.loss[-1]) and history.loss[-1] < history.loss[0] / 2


def test_the_count_is_checked_and_old_pickles_have_one():
    for bad in (0, 2.5, True, 10**9):
        with pytest.raises(cn.CumulantNetError, match="components"):
            cn.Truncation(2, components=bad)
    old = cn.Truncation(3)
    del vars(old)["components"]
    assert pickle.loads(pickle.dumps(old)) == cn.Truncation(3, components=1)


@pytest.mark.parametrize("kind", ["product", "softmax", "dropout"])
def test_vertices_of_several_units(kind):
    class Joint(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = network(widths=(2, 8)), network(nn.Tanh(), (4, 6, 2))

        def forward(self, x):
            a, b = self.first(x).chunk(2, 1)
            if kind == "dropout":
                return self.rest(nn.functional.dropout((a + b).relu(), 1e-6))
            return self.rest(a * b if kind == "product" else 3 * (a + b).softmax(1))

    one, many = (errors(mixed(Joint(), PLANE, count), Joint()) for count in (1, 60))
    assert many[0] < one[0] / 2 and many[1] < one[1] / 2
