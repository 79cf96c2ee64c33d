"""Diagonal and local covariances equal the dense ones that they stand for."""

import pickle

import pytest
import torch
from finite_oracle import assert_close, probe
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.frontend.maps import Convolution
from cumulantnet.runtime.propagation.rules import activation
from cumulantnet.runtime.propagation.storage import bands, matrix_free


@pytest.mark.parametrize("seed", range(12))
def test_a_band_through_any_two_convolutions_is_the_dense_covariance(seed):
    generator = torch.Generator().manual_seed(seed)

    def pick(*options):
        return tuple(options[i] for i in torch.randint(len(options), (2,), generator=generator))

    shape = (4, *pick(13, 14, 15))
    variance = torch.rand(2, 4 * shape[1] * shape[2], generator=generator).double()
    band, cov = bands.from_variances(shape, variance), variance.diag_embed()
    for _ in range(2):
        groups = pick(1, 2)[0]
        weight = torch.randn(4, 4 // groups, *pick(1, 2, 3), generator=generator).double()
        step = Convolution(weight, shape, pick(1, 1, 2, 3), pick(0, 1, 2), pick(1, 1, 2), groups)
        scale = torch.randn(step.outputs, generator=generator).double()
        matrix = scale[:, None] * step(torch.eye(cov.shape[1]).double()).T
        band, cov, shape = bands.scaled(bands.convolved(step, band), scale), matrix @ cov @ matrix.T, step.output_shape
        assert_close([bands.dense(band), bands.variances(band)], [cov, cov.diagonal(dim1=1, dim2=2)])
    weight = torch.randn(3, cov.shape[1], generator=generator).double().requires_grad_()
    found = [bands.through_matrix(weight, band), bands.through_rows(lambda rows: rows @ weight.T, 2, band)]
    assert_close(found, [weight @ cov @ weight.T] * 2)
    by_matrix, by_rows = (torch.autograd.grad(probe([result]), weight) for result in found)
    assert_close(by_matrix, by_rows)


def test_noisy_inputs_have_the_cumulants_that_they_describe():
    inputs, std = torch.arange(12.0).reshape(2, 2, 3), torch.tensor([[1.0], [2.0]])
    for x in (cn.noisy(inputs, std), pickle.loads(pickle.dumps(cn.noisy(inputs.numpy(), std.tolist())))):
        assert_close([x.mean, x.cov], [inputs.flatten(1), torch.tensor([1.0, 1, 1, 4, 4, 4]).diag().expand(2, 6, 6)])


@pytest.mark.parametrize(
    ("inputs", "std", "cause"),
    [
        (torch.ones(3), 1, r"inputs\[None\]"),
        (torch.ones(2, 3), -1, "negative"),
        (torch.ones(2, 3), [1, 2], "broadcast"),
        (torch.ones(2, 3), float("nan"), "NaN"),
    ],
)
def test_noisy_names_what_is_wrong(inputs, std, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.noisy(inputs, std)


def test_a_million_noisy_inputs_need_no_dense_covariance():
    x, model = cn.noisy(torch.zeros(1, 10**6), 2.0), nn.Sequential(cn.Quadratic(0.5), nn.Linear(10**6, 1, bias=False))
    nn.init.constant_(model[1].weight, 1e-3)
    out = cn.propagate(model.double(), x, backend="torch")
    assert (out.mean.item(), out.cov.item()) == pytest.approx((2000, 4 + 2 * 0.25 * 16))
    with pytest.raises(cn.CumulantNetError, match="dense covariance of 1000000"):
        _ = x.cov


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Conv2d(outputs, outputs, 1)
        self.branch = nn.Sequential(first, nn.BatchNorm2d(outputs), nn.Tanh(), second, nn.BatchNorm2d(outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.tanh(self.branch(x) + self.shortcut(x))


MODELS = {
    "residual": lambda: [Residual(2, 2, 1), Residual(2, 3, 2), nn.Flatten(), nn.Linear(108, 2)],
    "maximum": lambda: [nn.Conv2d(2, 3, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(108, 2)],
    "dense": lambda: [nn.Flatten(), nn.Linear(288, 5), nn.Tanh(), nn.Linear(5, 2)],
    "activation first": lambda: [nn.ReLU(), nn.Flatten(), nn.Linear(288, 2)],
    "convolutions": lambda: [
        *(nn.Conv2d(2, 3, 2), cn.Quadratic(0.3), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 2, padding=1), nn.Tanh()),
        *(nn.AvgPool2d(3), nn.Flatten(), nn.Linear(32, 2)),
    ],
}


@pytest.mark.parametrize(("name", "backend"), [*((name, "torch") for name in MODELS), ("convolutions", "numba")])
def test_noisy_inputs_give_what_their_dense_covariance_gives(name, backend, monkeypatch):
    monkeypatch.setattr(activation, "_BATCH_UNITS", 5000)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(*MODELS[name]()).double().eval()
        inputs, std = (torch.rand(2, 2, 12, 12).double().requires_grad_() for _ in range(2))
    results = []
    for x in (cn.noisy(inputs, std), cn.Cumulants(inputs.flatten(1), std.flatten(1).square().diag_embed())):
        out = list(cn.propagate(model, x, backend=backend, input_shape=(2, 12, 12)))
        results.append([*out, *torch.autograd.grad(probe(out), [inputs, std, *model.parameters()])])
    assert_close(*results, 1e-4)  # the two choose the length of a summed edge apart


def test_a_residual_network_on_a_large_image_stays_local():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), Residual(4, 4, 1), Residual(4, 8, 2), *head).eval()
    with torch.no_grad():
        plan = cn.plan(model, cn.noisy(torch.zeros(1, 3, 96, 96), 0.1))
    assert plan.peak_bytes < 4 * (4 * 96 * 96) ** 2 / 5  # a fifth of one dense covariance


@pytest.mark.parametrize("rows", [3, 7, 16, 100])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_map_in_blocks_of_rows_and_of_groups(rows, is_tracked, monkeypatch):
    monkeypatch.setattr(matrix_free, "_rows_a_block", lambda _: rows)
    torch.manual_seed(0)
    root, weight = torch.randn(5, 7, 7, dtype=torch.float64), torch.randn(4, 7, dtype=torch.float64)
    cov, live = root @ root.mT, torch.rand(5, 7) < 0.6
    weight.requires_grad_(is_tracked)
    found, expected = matrix_free.mapped_covariance(lambda x: x @ weight.T, cov), weight @ cov @ weight.T
    assert_close(found, expected)
    if is_tracked:
        assert_close(*(torch.autograd.grad(y.sin().sum(), weight) for y in (found, expected)))
    else:
        kept = weight * live[:, None]
        assert_close(matrix_free.from_live_rows(lambda x: x @ weight.T, 4, cov, live), kept @ cov @ kept.mT)
