"""`compile` reads a model once, and then gives what `propagate` and `loss` give."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cumulantnet as cn

DOUBLE = torch.float64


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.dropout, self.calls = stack(nn.ReLU(), (2, 5, 2)), nn.Dropout(0.3).eval(), []

    def forward(self, x):
        self.calls.append(len(x))
        return x + self.dropout(self.inner(x))


def stack(activation, widths=(2, 6, 5, 3)):
    return cn.mlp(widths, activation, seed=0, dtype=DOUBLE)


def gaussians(seed=0, groups=3, width=2):
    generator = torch.Generator().manual_seed(seed)
    mean, root = (torch.randn(groups, width, *more, generator=generator, dtype=DOUBLE) for more in ((), (width,)))
    return cn.Cumulants(mean, 0.2 * root @ root.mT)


def assert_as_propagate(layer, x):
    assert_close(list(layer(x)), list(cn.propagate(layer.model, x, layer.truncation, "torch")), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("make", [lambda: stack(nn.Tanh()), Residual], ids=["stack", "traced"])
def test_values_and_gradients_follow_the_weights_and_the_input(make, backend):
    model = make()
    layer = cn.compile(model, gaussians(), 2, backend)
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)
    assert isinstance(layer, nn.Module) and list(map(id, layer.parameters())) == list(map(id, model.parameters()))
    for seed in range(3):
        parts = [part.requires_grad_(seed > 0) for part in gaussians(seed)]
        x, variables = cn.Cumulants(*parts), [*model.parameters(), *parts * (seed > 0)]
        found, expected = (
            [*out, *torch.autograd.grad(out.mean.sin().sum() + out.cov.sum(), variables)]
            for out in (layer(x), cn.propagate(model, x, 2, "torch"))
        )
        assert_close(found, expected, rtol=1e-5, atol=1e-7)
        layer(x).mean.sum().backward()
        optimiser.step()
    with torch.no_grad():
        assert_as_propagate(layer, gaussians(7))


def test_a_linear_model_has_the_closed_form():
    model, x = stack(nn.ReLU(), (2, 3)), gaussians()
    layer = cn.compile(model, x)
    weight, bias = model.parameters()
    for _ in range(2):
        assert_close(list(layer(x)), [x.mean @ weight.T + bias, weight @ x.cov @ weight.T])
        weight.data.mul_(3), x.cov.mul_(2)
    assert not layer(x).error.any()


def test_the_model_is_read_once():
    model = Residual()
    layer, before = cn.compile(model, gaussians(), 2), len(model.calls)
    for seed in range(3):
        layer(gaussians(seed)).cov.sum().backward()
        with torch.no_grad():
            layer(gaussians(seed))
    assert len(model.calls) == before


CHANGES = {
    "a new parameter": lambda layer: setattr(layer.model.inner[0], "bias", nn.Parameter(torch.ones(5, dtype=DOUBLE))),
    "a new layer": lambda layer: layer.model.inner.__setitem__(1, nn.Tanh()),
    "a new model": lambda layer: setattr(layer, "model", stack(nn.ReLU())),
    "training mode": lambda layer: layer.train(),
    "float32": lambda layer: layer.float(),
    "frozen": lambda layer: layer.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_read_again(change):
    layer = cn.compile(Residual(), gaussians(), 2, "torch")
    CHANGES[change](layer)
    assert_as_propagate(layer, gaussians())
    assert layer(gaussians()).mean.requires_grad == (change != "frozen")


def test_a_learnt_activation_is_followed():
    model = stack(nn.ReLU(), (2, 4, 3))
    model[1] = nn.PReLU(dtype=DOUBLE).requires_grad_(False)
    layer = cn.compile(model, gaussians(), 2, "torch")
    model[1].weight.mul_(2)
    assert_as_propagate(layer, gaussians())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_has_its_own_weights(clone):
    layer, x = cn.compile(stack(nn.ReLU()), gaussians(), 2), gaussians(1)
    before, other = layer(x).mean, clone(layer)
    other.model[0].weight.data.mul_(2)
    assert_as_propagate(other, x)
    assert torch.equal(layer(x).mean, before) and not torch.equal(other(x).mean, before)


def test_torch_func_reaches_the_weights():
    layer, x = cn.compile(stack(cn.Quadratic(0.2)), gaussians(), 2), gaussians()
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    found = torch.func.grad(lambda weights: torch.func.functional_call(layer, weights, (x,)).cov.sum())(weights)
    expected = torch.autograd.grad(layer(x).cov.sum(), list(layer.parameters()), materialize_grads=True)
    assert_close(list(found.values()), list(expected))


@pytest.mark.parametrize("kind", ["classes", "cross_entropy", "regression"])
def test_statistics_give_the_loss(kind):
    model, objective = stack(nn.ReLU(), (2, 5, 1)), kind if kind == "cross_entropy" else "squared_error"
    samples = (cn.tasks.xor().sample(200, seed) for seed in range(2))
    first, second = (cn.estimate(x, targets=y + 0.5) if kind == "regression" else cn.estimate(x, y) for x, y in samples)
    loss = cn.compile(model, first, 2, objective=objective)
    for stats in (first, second):
        found, expected = (
            [value, *torch.autograd.grad(value, list(model.parameters()))]
            for value in (loss(stats), cn.loss(model, stats, 2, "torch", objective=objective))
        )
        assert_close(found, expected, rtol=1e-5, atol=1e-7)


def test_a_mask_is_kept():
    model, x = stack(cn.Quadratic(0.2), (2, 4, 3)), gaussians()
    assert_close(list(cn.compile(model, x, mask=["rr"])(x)), list(cn.propagate(model, x, mask=["rr"])))


def test_other_shapes_are_refused_with_both():
    x = gaussians()
    layer, stats = cn.compile(stack(nn.ReLU()), x, 2, "torch"), cn.Statistics(x, [1, 1, 1], torch.eye(3))
    others = {r"\(4, 2\)": gaussians(groups=4), r"\(3, 5\)": gaussians(width=5), "order 1": cn.Cumulants(x.mean)}
    for text, other in (others | {"Tensor": x.mean, "Statistics": stats}).items():
        with pytest.raises(cn.CumulantNetError, match=rf"compiled for Cumulants of order 2 .* \(3, 2\), .*{text}"):
            layer(other)
    assert_as_propagate(layer, cn.noisy(x.mean, 0.1))
    for model, given, options in ((None, x, {}), (layer.model, x.mean, {}), (layer.model, stats, {"project": True})):
        with pytest.raises(cn.CumulantNetError):
            cn.compile(model, given, 2, **options)


def test_images_keep_their_axes():
    model, images = nn.Sequential(nn.Conv2d(2, 1, 2), nn.ReLU()).double(), torch.ones(1, 2, 3, 3, dtype=DOUBLE)
    layer = cn.compile(model, cn.noisy(images, 0.1), 2, "torch")
    model[0].weight.data.add_(1)
    assert_as_propagate(layer, cn.noisy(2 * images, 0.2))
    with pytest.raises(cn.CumulantNetError, match=r"\(2, 3, 3\), not \(3, 3, 2\)"):
        layer(cn.noisy(images.movedim(1, 3), 0.1))


def test_the_default_truncation_is_that_of_propagate_and_later_calls_claim_no_check():
    model, x = stack(nn.ReLU()), gaussians()
    layer, expected = cn.compile(model, x, backend="torch"), cn.propagate(model, x)
    assert layer.truncation == expected.truncation and layer(x).error is None
    assert_close(list(layer(x)), list(expected))


def test_impossible_results_raise():
    model, x = stack(nn.ReLU()), gaussians()
    layer = cn.compile(model, x, 2)
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(cn.CumulantNetError, match="NaN"):
        layer(x)


def test_a_detached_input_is_refused_once_it_needs_a_gradient():
    class Detaching(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x.detach())

    x = gaussians()
    layer = cn.compile(Detaching(*stack(nn.ReLU(), (2, 4, 2))), x, 2, "torch")
    with pytest.raises(cn.CumulantNetError, match="detach"):
        layer(cn.Cumulants(x.mean.requires_grad_(), x.cov))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_calls_that_share_their_matrices_each_have_their_own_gradients(backend):
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.rate = cn.mlp([2, 5, 2], "tanh", 0), nn.Parameter(torch.tensor(0.3))

        def forward(self, x):
            return x + self.rate.exp() * self.net(x)

    model, x = Step().double(), cn.Cumulants([0.1, -0.2], [[1.0, 0.2], [0.2, 0.5]])
    compiled, weights = cn.compile(model, x, 2, backend), list(model.parameters())

    def derivatives(call):
        with torch.no_grad():
            plain = call(x).cov
        one, other = call(call(x)).cov.sum(), call(x).mean.sum()
        found = [torch.autograd.grad(each, weights) for each in (one, other, call(x).mean.sum())]
        rows = torch.autograd.grad(call(x).mean, weights, torch.eye(2).double(), is_grads_batched=True)
        for _ in range(2):
            (slope,) = torch.autograd.grad(call(x).mean.sum(), model.rate, create_graph=True)
            found.append(torch.autograd.grad(slope, weights))
        return plain, found, rows

    for _ in range(2):
        assert_close(derivatives(compiled), derivatives(lambda given: cn.propagate(model, given, 2, backend)))
        compiled(x)
        model.rate.data += 0.5
        assert_close(compiled(x).cov, cn.propagate(model, x, 2, backend).cov)
