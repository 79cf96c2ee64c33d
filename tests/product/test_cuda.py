"""Each public call on a GPU against the same call on the CPU, in float64."""

import pytest
import torch
from torch import nn

import cumulantnet as cn
from benchmarks.digit_networks import NETWORKS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDE = cn.Truncation(3, wide=True)


def network(device, widths=(4, 16, 16, 3), activation="relu"):
    return cn.mlp(list(widths), activation, seed=0, weight_std=1.3, bias_std=0.1, dtype=torch.float64).to(device)


def noisy(device, *shape):
    return cn.noisy(torch.rand(2, *shape or (4,), dtype=torch.float64).to(device), 0.1)


def with_gradient(model, out):
    return [out.mean, out.cov, *torch.autograd.grad(out.mean.sum() + out.cov.sum(), list(model.parameters()))]


def agree(call, tolerance=1e-6):
    found = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        found.append([torch.as_tensor(part).detach().cpu() for part in call(device)])
    for expected, actual in zip(*found, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-12


@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu", cn.Quadratic(0.2)])
@pytest.mark.parametrize("truncation", [None, 1, 2, 3, 4, WIDE, cn.Truncation(2, components=3)])
def test_truncations(activation, truncation):
    def call(device):
        model = network(device, (4, 8, 8, 3), activation)
        out = cn.propagate(model, noisy(device), truncation, allow_invalid=True)
        assert out.mean.device.type == device
        return [out.mean] if truncation == 1 else with_gradient(model, out)

    agree(call)


def test_compressed_factors():
    def call(device):
        model = network(device, [128] * 27)
        return with_gradient(model, cn.propagate(model, noisy(device, 128), WIDE, allow_invalid=True))

    agree(call, 1e-3)


@pytest.mark.parametrize("name", NETWORKS)
def test_architectures(name):
    def call(device):
        model = NETWORKS[name]().double().to(device)
        return with_gradient(model, cn.propagate(model, noisy(device, 8, 8), 2))

    agree(call)


def test_a_large_image():
    def call(device):
        layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3)
        model = nn.Sequential(*layers).double().to(device)
        return with_gradient(model, cn.propagate(model, noisy(device, 1, 20, 20), 2))

    agree(call)


def test_compile_and_cross():
    def call(device):
        model, x = network(device), noisy(device)
        return [*with_gradient(model, cn.compile(model, x, 2)(x)), cn.propagate(model, x, 2, cross=True).cross]

    agree(call)


@pytest.mark.parametrize("widths", [(4, 16, 3), (4, 16, 16, 3)])
def test_predict(widths):
    def call(device):
        found = cn.predict(network(device, widths), noisy(device), 0.01)
        return [found.mean, found.probabilities, found.quantile([0.1, 0.9])]

    agree(call, 0.05)


@pytest.mark.parametrize("widths", [(4, 16, 1), (4, 16, 16, 1)])
def test_sensitivity(widths):
    x = cn.Cumulants(torch.zeros(4), torch.eye(4))
    agree(lambda device: [cn.sensitivity(network(device, widths), x, tolerance=0.01).total], 0.05)


def test_compare():
    agree(lambda device: [cn.propagate_layers(network(device), noisy(device), 2)[-1].after.cov])
    assert str(cn.compare(network("cuda"), noisy("cuda"), 2))


@pytest.mark.parametrize(("method", "tolerance"), [("diagrams", 1e-6), ("draws", 0.3)])
def test_fit(method, tolerance):
    stats = cn.tasks.xor().components
    agree(lambda device: [cn.fit(network(device, (2, 8, 1)), stats, 10, method=method).loss], tolerance)


def test_fit_samples():
    x, labels = cn.tasks.xor().sample(200, 0)
    agree(lambda device: [cn.fit_samples(network(device, (2, 8, 1)), x, labels, 10).loss], 0.3)


def test_estimate():
    agree(lambda device: cn.estimate(torch.rand(100, 3, dtype=torch.float64).to(device), order=4).cumulants)


def test_decompose():
    x = cn.Cumulants(torch.zeros(4), torch.eye(4))
    agree(lambda device: cn.decompose(network(device, (4, 8, 2)), x, order=2).kernels)


def test_ensemble():
    def call(device):
        found = cn.ensemble(network(device, (4, 64, 64, 1), "tanh"), torch.rand(3, 4).double().to(device), 1.0, 0.1)
        return [found.kernel, found.ntk]

    agree(call)


def test_flow():
    rows = cn.flow(4, seed=0, dtype=torch.float64).sample(1000, seed=0)

    def call(device):
        flow = cn.flow(4, seed=1, dtype=torch.float64).to(device)
        cn.fit(flow, cn.estimate(rows, order=4), steps=3, objective="likelihood")
        return [flow.log_prob(rows.to(device)), flow.couplings(4)[3], flow.cumulants(3)[3]]

    agree(call)
