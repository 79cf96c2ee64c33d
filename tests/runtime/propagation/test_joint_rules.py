"""Products, gates, noise and closures as functions of cumulants, against finite distributions and quadrature."""

import itertools

import numpy as np
import pytest
import torch
from finite_oracle import assert_close, cumulants_of, probe, random_distribution

from cumulantnet.runtime.frontend.vertices import AddedNoise, Gate, Noise, Power, Product, Rows, Sizes
from cumulantnet.runtime.networks.activations import named_function
from cumulantnet.runtime.propagation.rules.gate import gate_cumulants
from cumulantnet.runtime.propagation.rules.noise import added_noise_cumulants
from cumulantnet.runtime.propagation.rules.power import power_cumulants
from cumulantnet.runtime.propagation.rules.product import product_cumulants
from cumulantnet.runtime.propagation.rules.rows import rows_cumulants
from cumulantnet.runtime.statistics.packing import pack


def packed(cumulants):
    return [x if n < 3 else pack(x, n) for n, x in enumerate(cumulants, 1)]


def gaussian(seed, width, std=1.0, rank=None):
    generator = torch.Generator().manual_seed(seed)
    root = std * torch.randn(1, width, rank or width, generator=generator, dtype=torch.float64) / (rank or width) ** 0.5
    return torch.randn(1, width, generator=generator, dtype=torch.float64), root


def grid(dimensions, nodes):
    x, w = map(torch.tensor, np.polynomial.hermite_e.hermegauss(nodes))
    weights = torch.cartesian_prod(*[w / w.sum()] * dimensions).prod(1)
    return torch.cartesian_prod(*[x] * dimensions), weights


def by_quadrature(vertex, mean, root, nodes):
    points, weights = grid(root.shape[2], nodes)
    return cumulants_of(vertex(mean + points @ root[0].T)[None], weights[None], 2)


@pytest.mark.parametrize(
    ("sizes", "bypass", "order"),
    [(Sizes(3), 2, 2), (Sizes(2, 2, 3, 2), 1, 2), (Sizes(2, 3), 0, 2), (Sizes(1, 2, 2, 1), 1, 3), (Sizes(2), 1, 3)],
)
def test_a_product_is_exact_for_a_finite_distribution(sizes, bypass, order):
    vertex = Product(sizes, bypass=bypass)
    points, chances = random_distribution(0, vertex.inputs + bypass, (2,))
    points.requires_grad_()
    found = product_cumulants(vertex, packed(cumulants_of(points, chances, 2 * order)), order)
    expected = packed(cumulants_of(torch.stack([vertex(group) for group in points]), chances, order))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(probe(side), points) for side in (found, expected)))


@pytest.mark.parametrize("order", [4, 5])
def test_higher_orders_of_a_gaussian_product(order):
    vertex = Product(Sizes(1, 2, 2, 1), bypass=1)
    mean, root = gaussian(1, 7, rank=3)
    points, weights = grid(3, order + 1)
    expected = cumulants_of(vertex(mean + points @ root[0].T)[None], weights[None], order)
    assert_close(product_cumulants(vertex, [mean, root @ root.mT], order), packed(expected), 1e-9)


def with_masks(points, chances, noise):
    """Every point with every value of the noise."""
    masks = torch.tensor([*itertools.product([0.0, 1.0], repeat=noise.scale.numel())]).double()
    masks = masks.view(-1, *noise.scale.shape)
    odds = (masks * noise.chance + (1 - masks) * (1 - noise.chance)).flatten(1).prod(1)
    return points[:, None], noise.offset + noise.scale * masks, torch.outer(chances, odds).flatten()


def coins(*shape):
    offset, scale, chance = torch.rand(3, *shape, generator=torch.Generator().manual_seed(3), dtype=torch.float64)
    return Noise("bernoulli", offset, 1 + scale, chance)


@pytest.mark.parametrize("sizes", [Sizes(3), Sizes(2, 2), Sizes(1, 2, 2, 2)])
def test_a_product_with_noise_is_exact_at_order_4(sizes):
    vertex = Product(sizes, noise=coins(*sizes.b), bypass=1)
    points, chances = random_distribution(2, vertex.inputs + 1)
    z, b, joint = with_masks(points, chances, vertex.noise)
    y = (z[..., :-1].unflatten(2, sizes.a) @ b).flatten(2)
    y = torch.cat([y, z[..., -1:].expand(-1, len(b), -1)], 2).flatten(0, 1)
    given = packed(cumulants_of(points[None], chances[None], 4))
    assert_close(product_cumulants(vertex, given, 4), packed(cumulants_of(y[None], joint[None], 4)))


def test_added_noise_is_exact_at_order_4():
    vertex = AddedNoise(coins(3), bypass=1)
    points, chances = random_distribution(2, vertex.inputs + 1)
    z, b, joint = with_masks(points, chances, vertex.noise)
    y = (z + torch.nn.functional.pad(b, (0, 1))).flatten(0, 1)
    given = packed(cumulants_of(points[None], chances[None], 4))
    assert_close(added_noise_cumulants(vertex, given, 4), packed(cumulants_of(y[None], joint[None], 4)))


def test_the_cumulants_of_uniform_noise():
    noise = Noise("uniform", torch.tensor([-1.0]).double(), torch.tensor([2.0]).double())
    assert torch.cat(noise.cumulants(4)).tolist() == pytest.approx([0, 1 / 3, 0, -2 / 15])


@pytest.mark.parametrize(
    ("name", "nodes", "tolerance"), [("sigmoid", 30, 1e-5), ("silu", 30, 1e-5), ("gelu", 40, 1e-5), ("relu", 60, 3e-3)]
)
def test_a_gate_is_exact_for_gaussians(name, nodes, tolerance):
    vertex = Gate(named_function(name), 3, bypass=2)
    mean, root = (x.requires_grad_() for x in gaussian(4, 8, rank=3))
    found, expected = gate_cumulants(vertex, mean, root @ root.mT), by_quadrature(vertex, mean, root, nodes)
    assert_close(found, expected, tolerance)
    assert_close(*(torch.autograd.grad(probe(side), [mean, root]) for side in (found, expected)), 30 * tolerance)


def test_a_gate_keeps_small_variances_in_float32():
    vertex = Gate(named_function("sigmoid"), 3)
    mean, root = gaussian(5, 6, std=1e-4, rank=3)
    _, found = gate_cumulants(vertex, mean.float(), (root @ root.mT).float())
    assert_close([1e8 * found.double()], [1e8 * by_quadrature(vertex, mean, root, 4)[1]], 1e-4)


KINDS = ["softmax", "log_softmax", "layer_norm", "rms_norm"]


@pytest.mark.parametrize("kind", KINDS)
def test_one_row_against_quadrature(kind):
    vertex = Rows(kind, 1, 6, eps=1e-5, bypass=2)
    mean, root = gaussian(6, 8, rank=3)
    sides = rows_cumulants(vertex, mean, root @ root.mT), by_quadrature(vertex, mean, root, 30)
    for found, expected in zip(*sides, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("std", [0.0, 1e-3])
def test_rows_with_little_noise_are_linear(kind, std):
    vertex = Rows(kind, 2, 4, eps=1e-5, bypass=1)
    mean, root = gaussian(7, 9, std)
    jacobian = torch.autograd.functional.jacobian(lambda z: vertex(z[None])[0], mean[0]) @ root[0]
    found = rows_cumulants(vertex, mean, root @ root.mT)
    torch.testing.assert_close(found[0], vertex(mean), rtol=0, atol=1e-5)
    torch.testing.assert_close(found[1][0], jacobian @ jacobian.T, rtol=0, atol=1e-10)


def test_equal_rows_of_a_softmax_share_their_remainder():
    mean, root = gaussian(11, 4, std=2.0)
    root = root.repeat(1, 2, 1)
    _, (cov,) = rows_cumulants(Rows("softmax", 2, 4), mean.repeat(1, 2), root @ root.mT)
    assert_close([cov[:4, 4:]], [cov[:4, :4]], 1e-8)


def test_a_saturated_softmax_stays_a_distribution():
    vertex = Rows("softmax", 3, 4, bypass=1)
    mean, root = gaussian(8, 13, std=3000.0)
    mean, cov = rows_cumulants(vertex, mean, root @ root.mT)
    p, variances = mean[0, :12], cov[0].diagonal()[:12]
    assert_close([p.view(3, 4).sum(1)], [torch.ones(3).double()])
    assert (variances <= p * (1 - p) + 1e-12).all()
    assert torch.linalg.eigvalsh(cov).min() > -1e-8


@pytest.mark.parametrize("rank", [2, 7])
def test_rows_have_two_derivatives_even_where_the_covariance_is_singular(rank):
    vertex = Rows("softmax", 2, 3, bypass=1)
    inputs = [x.requires_grad_() for x in gaussian(9, 7, rank=rank)]

    def function(mean, root):
        return probe(rows_cumulants(vertex, mean, root @ root.mT))

    assert torch.autograd.gradcheck(function, inputs, eps=1e-4, atol=1e-4, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, eps=1e-4, atol=1e-3, fast_mode=True)


@pytest.mark.parametrize("exponent", [-0.5, 0.5, -1.0])
def test_a_power_is_exact_for_log_normal_units(exponent):
    vertex = Power(exponent, 1, bypass=2)
    points, weights = grid(2, 16)
    s = (0.7 + 0.3 * points[:, 0]).exp()
    z = torch.stack([s, 2 * s, points[:, 1] - s], 1)
    found = power_cumulants(vertex, *cumulants_of(z[None], weights[None], 2))
    assert_close(found, cumulants_of(vertex(z)[None], weights[None], 2), 1e-8)
