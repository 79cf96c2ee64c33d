"""Models with products, rows and noise, read from torch and held against their own forward."""

import numpy as np
import pytest
import torch
from finite_oracle import assert_close, cumulants_of, probe, random_distribution
from torch import nn
from torch.nn import functional

import cumulantnet as cn
from cumulantnet.runtime.frontend.network import read_network
from cumulantnet.runtime.frontend.vertices import Product


class Model(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Bayesian(nn.Module):
    def __init__(self, operation, *shape):
        super().__init__()
        self.operation = operation
        self.means = nn.ParameterList([torch.randn(shape) / 2, torch.randn(shape[0])])
        self.spreads = nn.ParameterList([torch.randn(shape) - 1, torch.randn(shape[0]) - 1])

    def forward(self, x):
        pairs = zip(self.means, self.spreads, strict=True)
        return self.operation(x, *(mean + functional.softplus(rho) * torch.randn_like(rho) for mean, rho in pairs))


def seeded(make):
    torch.manual_seed(0)
    return make().double()


def gated(activation):
    parts = nn.Linear(3, 4), nn.Linear(3, 4), nn.Linear(4, 3)
    return Model(lambda x, gate, up, down: x + down(activation(gate(x)) * up(x)), *parts)


def tokens(x, layer):
    return layer(x).view(-1, 2, 3)


def errors(found, outputs):
    """As cn.compare defines them."""
    mean, cov = outputs.mean(0), outputs.T.cov()
    distances = (found.mean.flatten() - mean).norm(), (found.cov.view_as(cov) - cov).norm()
    return float(distances[0] / cov.trace().sqrt()), float(distances[1] / cov.norm())


QUADRATIC = {
    "elementwise": lambda: gated(nn.Identity()),
    "broadcast": lambda: Model(lambda x, a: tokens(x, a) * x[:, :2, None], nn.Linear(3, 6)),
    "outer": lambda: Model(lambda x, a: a(x)[:, None] * x[:, :, None], nn.Linear(3, 2)),
    "q @ k.T": lambda: Model(lambda x, q, k: tokens(x, q) @ tokens(x, k).mT, nn.Linear(3, 6), nn.Linear(3, 6)),
    "einsum": lambda: Model(lambda x, q: torch.einsum("bij,bj->bi", tokens(x, q), x), nn.Linear(3, 6)),
    "summed outer": lambda: Model(
        lambda x, q, k: (tokens(x, q)[:, :, None] * tokens(x, k)[:, None]).mean(-1), nn.Linear(3, 6), nn.Linear(3, 6)
    ),
    "narrow bilinear": lambda: Model(lambda x, layer: layer(x[:, 1:], x), nn.Bilinear(2, 3, 2)),
    "wide bilinear": lambda: Model(lambda x, layer: layer(x, x[:, 1:]), nn.Bilinear(3, 2, 4)),
    "lerp": lambda: Model(lambda x, a: torch.lerp(x, x.flip(1), a(x)), nn.Linear(3, 3)),
    "addcmul": lambda: Model(lambda x, a: x.addcmul(x, a(x), value=0.3), nn.Linear(3, 3)),
    "convolution": lambda: Model(
        lambda x, a, b: functional.conv1d(a(x).view(1, -1, 5), b(x).view(-1, 1, 2), None, 2, 1, 2, len(x)).view(-1, 6),
        *(nn.Linear(3, 5), nn.Linear(3, 4)),
    ),
    "variance": lambda: Model(lambda x: x.var(1, keepdim=True)),
}


@pytest.mark.parametrize("name", QUADRATIC)
def test_products_and_their_gradients_are_exact_for_a_finite_distribution(name):
    model, (points, chances) = seeded(QUADRATIC[name]), random_distribution(0, 3)
    points.requires_grad_()
    out = cn.propagate(model, cn.Cumulants(*cumulants_of(points, chances, 4)), "exact", "torch")
    found, expected = [out.mean, out.cov], cumulants_of(model(points).flatten(1), chances, 2)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(probe(side), [points, *model.parameters()]) for side in (found, expected)))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_order_4_of_a_product_is_that_of_two_squares(backend):
    """a b = ((a + b)^2 - (a - b)^2) / 4, through the quadratic's kernel."""
    a, b = seeded(lambda: nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)]))

    def by_squares(x, a, b, activation):
        z = torch.cat([a(x) + b(x), a(x) - b(x)], 1)
        first, second = (activation(z - 0.5) + 0.25).chunk(2, 1)
        return (first - second) / 4

    x = cn.Cumulants(*cumulants_of(*random_distribution(1, 3), 4))
    found = cn.propagate(Model(lambda x, a, b: a(x) * b(x), a, b), x, 4, backend, allow_invalid=True)
    expected = cn.propagate(Model(by_squares, a, b, cn.Quadratic(1.0)), x, 4, "torch", allow_invalid=True)
    assert_close(*([side[order] for order in range(1, 5)] for side in (found, expected)))


def test_a_summed_outer_product_has_no_unit_for_each_term():
    (product,) = read_network(seeded(QUADRATIC["summed outer"]), 3)[1::2]
    assert product.sizes == (1, 2, 3, 2)


def gaussian_grid(mean, std, nodes):
    x, w = map(torch.tensor, np.polynomial.hermite_e.hermegauss(nodes))
    return mean + std * torch.cartesian_prod(x, x, x), torch.cartesian_prod(w, w, w).prod(1) / w.sum() ** 3


GATES = {
    "SwiGLU": lambda: gated(nn.SiLU()),
    "GEGLU": lambda: gated(nn.GELU()),
    "quadratic": lambda: gated(cn.Quadratic()),
    "shifted": lambda: gated(lambda z: 1 - 2 * z.tanh()),
    "nn.GLU": lambda: nn.Sequential(nn.Linear(3, 8), nn.GLU(), nn.Linear(4, 2)),
    "one gate for all": lambda: Model(lambda x, a: x * a(x).sigmoid(), nn.Linear(3, 1)),
}


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("name", GATES)
def test_a_gated_block_is_exact(name, backend):
    model, mean = seeded(GATES[name]), torch.tensor([[0.3, -1.0, 0.6]]).double()
    points, weights = gaussian_grid(mean, 1.5, 32)
    out = cn.propagate(model, cn.noisy(mean, 1.5), backend=backend)
    found, expected = [out.mean[0], out.cov[0]], cumulants_of(model(points), weights, 2)
    assert_close(found, expected, 1e-5)
    assert_close(*(torch.autograd.grad(probe(side), [*model.parameters()]) for side in (found, expected)), 1e-4)


@pytest.mark.parametrize("truncation", [3, cn.Truncation(3, wide=True)])
def test_a_gate_gives_higher_orders(truncation):
    model, mean = seeded(GATES["nn.GLU"]), torch.tensor([[0.3, -1.0, 0.6]]).double()
    points, weights = gaussian_grid(mean, 0.3, 12)
    expected = cumulants_of(model(points), weights, 3)[2]
    assert (
        cn.propagate(model, cn.noisy(mean, 0.3), truncation, "torch")[3][0] - expected
    ).norm() < 0.1 * expected.norm()


def between(*layers):
    return nn.Sequential(nn.Linear(3, 6), nn.ReLU(), *layers, nn.Linear(6, 2))


def twice(x, a):
    mask = functional.dropout(torch.ones_like(x), 0.4)
    return x * mask - a(mask)


def on_image(layer):
    return Model(lambda x, a, b: b(a(x).view(-1, 2, 3, 3)).flatten(1), nn.Linear(3, 18), layer)


NOISY = {
    "dropout": lambda: between(nn.Dropout(0.3)),
    "alpha dropout": lambda: between(nn.AlphaDropout(0.2)),
    "channel dropout": lambda: on_image(nn.Dropout2d(0.4)),
    "dropout by hand": lambda: between(Model(lambda x: (torch.rand(x.shape) > 0.3).double() * x)),
    "stochastic depth": lambda: between(Model(lambda x: x.flip(1) + x * x.new_empty(len(x), 1).bernoulli_())),
    "added": lambda: between(Model(lambda x: x + 0.3 * torch.randn_like(x))),
    "uniform": lambda: between(Model(lambda x: x * torch.empty_like(x).uniform_(0.5, 2))),
    "shared": lambda: between(Model(lambda x: x + torch.normal(1.0, 0.5, (len(x), 1)))),
    "reparametrised": lambda: Model(lambda x, a: x + (a(x) / 4).exp() * torch.randn_like(x), nn.Linear(3, 3)),
    "a distribution": lambda: Model(lambda x: torch.distributions.Normal(x, functional.softplus(x)).rsample()),
    "a mask read twice": lambda: Model(twice, nn.Linear(3, 3)),
}


@pytest.mark.parametrize("name", NOISY)
def test_noise_in_the_model_equals_sampling(name):
    model, mean = seeded(NOISY[name]), torch.tensor([[0.3, -1.0, 0.6]]).double()
    state = torch.get_rng_state()
    with torch.no_grad():
        found = cn.propagate(model, cn.noisy(mean, 0.7), backend="torch")
        assert torch.equal(state, torch.get_rng_state())
        assert max(errors(found, model(mean + 0.7 * torch.randn(200_000, 3)))) < 0.012


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bayesian(functional.linear, 2, 3),
        lambda: on_image(Bayesian(lambda x, w, b: functional.conv2d(x, w, b, 2, 1, groups=2), 2, 1, 2, 2)),
    ],
)
def test_gaussian_weights_equal_quadrature_and_are_no_units(make, monkeypatch):
    """The output is linear in the draws, so the points +-e_i integrate it exactly."""
    model, mean = seeded(make), torch.tensor([[0.3, -1.0, 0.6]]).double()
    out = cn.propagate(model, cn.noisy(mean, 0.7), backend="torch")
    (product,) = (vertex for vertex in read_network(model, 3) if isinstance(vertex, Product))
    assert (
        product.noise and product.inputs == np.prod(product.sizes.a) and product.bypass <= 2
    )  # biases that are shared

    (layer,) = (part for part in model.modules() if isinstance(part, Bayesian))
    sizes = [rho.numel() for rho in layer.spreads]
    draws = sum(sizes) ** 0.5 * torch.cat([torch.eye(sum(sizes)), -torch.eye(sum(sizes))]).double()
    parts = (part for draw in draws for part in draw.split(sizes))
    monkeypatch.setattr(torch, "randn_like", lambda like: next(parts).view_as(like))
    points, weights = gaussian_grid(mean, 0.7, 2)
    outputs = torch.cat([model(points) for _ in draws])
    found, expected = [out.mean[0], out.cov[0]], cumulants_of(outputs, weights.repeat(len(draws)) / len(draws), 2)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(probe(side), [*model.parameters()]) for side in (found, expected)))


def test_dropout_adds_no_units_and_gives_every_order():
    model = seeded(lambda: nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.25)))
    (product,) = read_network(model, 3)[1::2]
    assert (product.inputs, product.bypass) == (2, 0)
    points, chances = random_distribution(2, 3)
    masks = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).double() / 0.75
    odds = torch.outer(chances, torch.tensor([1, 3, 3, 9]).double() / 16).flatten()
    out = cn.propagate(model, cn.Cumulants(*cumulants_of(points, chances, 4)), 4, "torch")
    expected = cumulants_of((model[0](points)[:, None] * masks).flatten(0, 1), odds, 4)
    assert_close([out[order] for order in range(1, 5)], expected)


def attending(**options):
    return Model(lambda x, layer: layer(x, x, x, **options)[0], nn.MultiheadAttention(4, 2, batch_first=True))


def encoding(mask=None, padding=None, **options):
    def function(x, layer):
        return layer(x, mask, None if padding is None else padding.expand(len(x), -1))

    return Model(function, nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True, **options))


def recurrent(kind, **options):
    return Model(lambda x, layer: layer(x)[0][:, -2:], kind(4, 3, batch_first=True, **options))


def scaled(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)
SEQUENCES = {
    "softmax": lambda: nn.Softmax(1),
    "log softmax": lambda: nn.LogSoftmax(2),
    "logsumexp": lambda: Model(lambda x: x.logsumexp(1)),
    "masked softmax": lambda: Model(lambda x: ((x @ x.mT).masked_fill(CAUSAL, -torch.inf) / 2).softmax(-1)),
    "large mask": lambda: Model(lambda x: (x[..., :3] - 1e9 * CAUSAL).softmax(-1)),
    "layer norm": lambda: scaled(nn.LayerNorm(4)),
    "group norm": lambda: Model(lambda x, norm: norm(x.mT), scaled(nn.GroupNorm(2, 4))),
    "instance norm": lambda: scaled(nn.InstanceNorm1d(3, affine=True)),
    "rms norm": lambda: scaled(nn.RMSNorm(4)),
    "layer norm by hand": lambda: Model(lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)),
    "rms norm by hand": lambda: Model(lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()),
    "normalize": lambda: Model(lambda x: functional.normalize(x, dim=2)),
    "attention": attending,
    "causal attention": lambda: attending(attn_mask=CAUSAL, need_weights=False, is_causal=True),
    "masked attention": lambda: attending(attn_mask=CAUSAL),
    "encoder": encoding,
    "masked encoder": lambda: encoding(CAUSAL, torch.tensor([False, True, False]), norm_first=True, activation="gelu"),
    "prod": lambda: Model(lambda x: x.cumsum(1).prod(1)),
    "RNN": lambda: recurrent(nn.RNN, num_layers=2),
    "GRU": lambda: recurrent(nn.GRU, bidirectional=True),
    "LSTM": lambda: recurrent(nn.LSTM, proj_size=2),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_models_of_sequences_against_sampling(name):
    model = seeded(SEQUENCES[name]).eval()
    mean, noise = torch.randn(1, 3, 4).double(), 0.08 * torch.randn(10_000, 3, 4).double()
    with torch.no_grad():
        found = cn.propagate(model, cn.noisy(mean, 0.08), backend="torch")
        outputs = model(mean + torch.cat([noise, -noise])).flatten(1)
        mean_error, cov_error = errors(found, outputs)
        at_the_mean = (model(mean).flatten() - outputs.mean(0)).norm() / outputs.var(0).sum().sqrt()
    assert mean_error < at_the_mean / 5
    assert cov_error < 0.06


def test_a_gate_that_is_read_twice_stays_one_vertex():
    model = seeded(lambda: Model(lambda x, a: (t := a(x).sigmoid()) * x + (1 - t) * x, nn.Linear(3, 3)))
    assert [type(vertex).__name__ for vertex in read_network(model, 3)[1::2]] == ["Activation", "Product"]


def test_padding_in_a_stack_of_encoders_hides_its_token():
    stack = seeded(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 1)).eval()
    padded = Model(lambda x, stack: stack(x, src_key_padding_mask=CAUSAL[1].expand(len(x), -1))[:, :2], stack)
    x = torch.randn(1, 3, 4).double()
    found = cn.propagate(padded, cn.noisy(x, 0.05), backend="torch")
    expected = cn.propagate(stack, cn.noisy(x[:, :2], 0.05), backend="torch")
    assert_close([found.mean, found.cov], [expected.mean, expected.cov], 1e-4)


def classifier():
    encoder = nn.TransformerEncoderLayer(4, 2, 6, 0.1, batch_first=True)
    return Model(lambda x, block, head: head(block(x.view(-1, 2, 4)).mean(1)), encoder, nn.Linear(4, 1))


def two_classes():
    labels = torch.arange(200) % 2
    return cn.estimate(0.3 * torch.randn(200, 8).double() + labels[:, None] * torch.linspace(-1, 1, 8), labels)


def test_an_encoder_with_dropout_on_both_backends():
    model, stats = seeded(classifier), two_classes()
    losses = [cn.loss(model, stats, backend=backend) for backend in ("torch", "numba")]
    gradients = [torch.autograd.grad(loss, [*model.parameters()]) for loss in losses]
    assert_close([losses[0], *gradients[0]], [losses[1], *gradients[1]], 1e-6)
    weight, step = model.parts[0].self_attn.in_proj_weight, 1e-4 * torch.randn(12, 4).double()
    with torch.no_grad():
        weight += step
        above = cn.loss(model, stats, backend="torch")
        weight -= 2 * step
        below = cn.loss(model, stats, backend="torch")
    assert float(above - below) / 2 == pytest.approx(float((gradients[0][0] * step).sum()), rel=1e-3)


def test_an_encoder_with_dropout_in_inference_mode():
    model, x = seeded(classifier), cn.noisy(torch.randn(1, 8), 0.1)
    with torch.inference_mode():
        found = cn.propagate(model, x, backend="torch")
    assert_close([found.cov], [cn.propagate(model, x, backend="torch").cov])


def test_an_encoder_with_dropout_is_planned_compared_and_fitted():
    model, stats = seeded(classifier), two_classes()
    names = {step.name.partition(":")[0] for step in cn.plan(model, stats).steps}
    assert {"product", "product with noise", "softmax", "layer norm"} <= names
    state = torch.get_rng_state()
    first, second = (cn.compare(model, stats, backend="torch", count=20_000) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state()) and repr(first) == repr(second)
    attention = first.layers[:5]  # the logits, their softmax, dropout, the weighted values, and dropout
    assert all(layer.cov_error < 2 * layer.cov_standard_error for layer in attention)
    assert first.output.mean_error < 0.1 and first.output.cov_error < 0.25
    before = cn.loss(model, stats, backend="torch").item()
    cn.fit(model, stats, steps=12, lr=0.03, backend="torch")
    assert cn.loss(model, stats, backend="torch") < before / 2


def test_an_explanation_counts_every_vertex_as_a_layer():
    model = seeded(lambda: nn.Sequential(nn.Linear(3, 6), nn.GLU(), cn.Quadratic(), nn.Linear(3, 1)))
    labels = torch.arange(100) % 2
    explanation = cn.explain(model, torch.randn(100, 3) + labels[:, None], labels, order=2)
    assert {part.activation for part in explanation.diagrams} == {1}
    assert sum(part.share for part in explanation.diagrams if part.order == 2) == pytest.approx(1)
    with pytest.raises(cn.CumulantNetError, match="only an activation's diagrams"):
        cn.propagate(model, cn.noisy(torch.ones(1, 3), 1.0), mask={0: ["rr"]})


@pytest.mark.parametrize("truncation", [3, "exact"])
def test_a_closure_says_that_it_has_no_higher_order(truncation):
    with pytest.raises(cn.CumulantNetError, match=r"layer 0 \(LayerNorm\) is (closed at order 2|none)"):
        cn.propagate(nn.Sequential(nn.LayerNorm(3)), cn.noisy(torch.ones(1, 3), 1.0), truncation)


def test_a_closure_reads_no_higher_order():
    cumulants = cumulants_of(*random_distribution(0, 3), 3)
    found, expected = (cn.propagate(nn.Softmax(1), cn.Cumulants(*cumulants[:order]), 2) for order in (3, 2))
    assert_close([found.mean, found.cov], [expected.mean, expected.cov])


def test_a_divisor_near_zero_is_refused():
    with pytest.raises(cn.CumulantNetError, match="away from zero"):
        cn.propagate(Model(lambda x: x[:, :1] / x[:, 1:]), cn.noisy(torch.zeros(1, 2), 0.6))


@pytest.mark.parametrize("layer", [nn.Softmax(1), nn.LogSoftmax(1)])
@pytest.mark.parametrize(
    ("logits", "std"), [([0, -9, -12], 1.5), ([-60, 0, -70], 9.0), ([0, -25, -24], 2.0), ([0, -0.1, -1.2], 0.01)]
)
def test_a_confident_softmax_sees_its_rare_winners(layer, logits, std):
    logits, axis = torch.tensor([logits]).double().requires_grad_(), torch.linspace(-9, 9, 301).double()
    points = torch.cartesian_prod(axis, axis)
    plane = torch.tensor([[1, -1, 0], [1, 1, -2]]).double()  # a softmax sees only differences
    outputs = layer(logits + std * points @ functional.normalize(plane))
    mean, cov = cumulants_of(outputs - outputs[len(points) // 2].detach(), (-points.square().sum(1) / 2).softmax(0), 2)
    out, top = cn.propagate(layer, cn.noisy(logits, std), 2, "torch"), int(logits.argmax())
    torch.testing.assert_close(
        out.cov[0].diagonal(), cov.diagonal(), rtol=0.1, atol=1e-4 * float(cov[top, top].detach())
    )
    assert (out.mean[0] - outputs[len(points) // 2] - mean).norm() < 0.01 * cov.trace().sqrt()
    ours, real = (torch.autograd.grad(side[top, top], logits)[0] for side in (out.cov[0], cov))
    assert (ours - real).norm() < 0.2 * real.norm()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * torch.bernoulli(x.sigmoid()), "chance of its draw depends on the input"),
        (lambda x: x * ((u := torch.rand_like(x)) > 0.5) + u, "also read elsewhere"),
        (lambda x: x.masked_fill(CAUSAL[0], -torch.inf).log_softmax(1), "-inf"),
    ],
)
def test_what_has_no_vertex_is_refused(function, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.propagate(Model(function), cn.noisy(torch.ones(1, 3), 1.0))
