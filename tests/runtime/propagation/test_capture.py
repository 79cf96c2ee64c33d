"""A replayed Program gives what its calls give one by one."""

import copy
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cumulantnet as cn
from cumulantnet.runtime.backends import capture
from cumulantnet.runtime.backends.capture import Capturer, replay
from cumulantnet.runtime.propagation import lowering
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.training import compiled_trainer

WIDE = cn.Truncation(3, wide=True)
NAMED = [nn.LeakyReLU(0.2), nn.Sigmoid(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Softplus(2, 5), nn.ELU(0.7)]


class Runs:
    """Notes for each run whether its launches were replayed to their end."""

    def __init__(self, monkeypatch):
        self.replayed, self.is_on = [], True
        run, forward, replay = Evaluation.run, capture._Workspace.forward, lowering.Lowered.captured

        def noted_forward(*arguments):
            self.replayed[-1] = has_run = forward(*arguments)
            return has_run

        monkeypatch.setattr(Evaluation, "run", lambda each: self.replayed.append(False) or run(each))
        monkeypatch.setattr(capture._Workspace, "forward", noted_forward)
        monkeypatch.setattr(lowering.Lowered, "captured", property(lambda each: self.is_on and replay.__get__(each)))

    def compare(self, function, tolerance=1e-10):
        """Both ways give the same tensors and warnings. Returns whether the second replayed, and the warnings."""
        outcomes = []
        for self.is_on in (False, True):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                outcomes.append((function(), [str(warning.message) for warning in caught]))
        (expected, warned), (found, warned_too) = outcomes
        assert warned == warned_too
        for left, right in zip(found, expected, strict=True):
            scale = 0 if right is None else float(right.detach().nan_to_num().abs().max())
            torch.testing.assert_close(left, right, rtol=0, atol=tolerance * scale, equal_nan=True)
        return self.replayed[-1], warned


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setattr(lowering, "_remembered", {})
    return Runs(monkeypatch)


def network(activation, widths=(2, 6, 5, 3), seed=0, dtype=torch.float64):
    return cn.mlp(widths, activation, seed, weight_std=1.2, dtype=dtype)


def gaussians(std, seed=0, width=2):
    generator = torch.Generator().manual_seed(seed)
    mean, root = (torch.randn(3, width, *more, generator=generator, dtype=torch.float64) for more in ((), (width,)))
    return cn.Cumulants(mean, std**2 * root @ root.mT / width)


def with_gradients(model, x, truncation=2):
    parts = list(cn.propagate(model, x, truncation, "numba", allow_invalid=truncation != 2))
    total = sum((part * torch.arange(part.numel()).cos().view_as(part)).sum() for part in parts)
    return [*parts, *torch.autograd.grad(total, list(model.parameters()))]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), *NAMED], ids=str)
def test_one_recording_serves_every_rule_and_length_of_series(runs, activation):
    model = network(activation)
    for std in (1.0, 0.0, 1e-3, 0.2, 0.5, 4.0):
        is_replayed, _ = runs.compare(lambda std=std: with_gradients(model, gaussians(std)))
        assert is_replayed or std >= 1  # wide units may be near-collinear
    assert sum(runs.replayed) > 3


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), cn.Polynomial([0.1, 1, 0.1, -0.02])], ids=str)
def test_factors_and_traces_are_replayed_with_their_gradients(runs, activation):
    for seed in range(3):
        model = network(activation, (2, 5, 4, 4, 2), seed)
        assert runs.compare(lambda model=model: with_gradients(model, gaussians(0.7), WIDE), 1e-8)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_products_at_the_edges_of_their_tiles(dtype):
    random, run, cases = np.random.default_rng(0), Capturer(np.dtype(dtype)), []

    def stack(count, rows, columns):
        if random.random() < 0.5:
            return random.standard_normal((count, columns, rows)).astype(dtype).mT
        return random.standard_normal((count, rows, columns)).astype(dtype)

    for _ in range(200):
        (rows, depth, columns), (outs, lefts, rights) = random.choice([1, 3, 4, 9, 16, 19], 3), random.choice([1, 3], 3)
        a, b, adding = stack(lefts, rows, depth), stack(rights, depth, columns), random.random() < 0.5
        product = a @ b if outs > 1 else (a @ b).sum(0, keepdims=True)
        padded = np.ones((len(product) + 2, rows, columns), dtype)
        assert run.borrow_product(padded[1:-1], a, b, adding, False)
        cases.append((padded, np.pad(product + adding, [(1, 1), (0, 0), (0, 0)], constant_values=1)))
    replay(run.take(), run.unusual)
    for found, expected in cases:
        np.testing.assert_allclose(found, expected, atol=1e3 * np.finfo(dtype).eps)


def test_single_precision(runs):
    model = network(nn.ReLU(), dtype=torch.float32)
    assert runs.compare(lambda: with_gradients(model, gaussians(0.5)), 1e-5)[0]


def test_kept_units_pass_unchanged(runs):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = Residual(*network(nn.Tanh(), (2, 4, 3, 2)))
    assert runs.compare(lambda: with_gradients(model, gaussians(0.5)))[0]


def test_a_loss_with_pooled_groups(runs):
    model, stats = network(nn.ReLU(), (2, 5, 1)), cn.tasks.xor().components

    def gradients():
        return torch.autograd.grad(cn.loss(model, stats, 2, "numba"), list(model.parameters()))

    assert runs.compare(gradients)[0]


def test_refusals_and_unusual_units_stay(runs):
    def propagated(model, x, truncation=2):
        return runs.compare(lambda: list(cn.propagate(model.requires_grad_(False), x, truncation, "numba")), 1e-7)

    refusals = set()
    for seed, runs.is_on in itertools.product(range(8), (False, True)):
        try:
            cn.propagate(network(nn.ReLU(), (2, 5, 4, 4, 2), seed), gaussians(3.0), WIDE, "numba")
        except cn.ValidityError as error:
            refusals.add((runs.replayed[-1], seed, str(error)))
    by_ops, replayed = ({each[1:] for each in refusals if each[0] == way} for way in (False, True))
    assert replayed <= by_ops and any("negative" in message for _, message in replayed)

    model = network(nn.ReLU(), dtype=torch.float32)
    assert propagated(model, gaussians(1e-8)) == (True, [])
    model[0].bias.zero_()
    narrow, wide = (cn.Cumulants(torch.zeros(3, 2), gaussians(std).cov) for std in (1e-8, 1))
    assert propagated(model, narrow) == (False, [])
    at_kink, scaled = (cn.propagate(model[:2], x, 2, "numba").cov for x in (narrow, wide))
    torch.testing.assert_close(1e16 * at_kink, scaled, rtol=0, atol=1e-4)
    assert propagated(network(nn.Tanh(), (2, 40, 1)), gaussians(3e3)) == (False, [])

    model[2].weight[0, 0] = torch.nan
    with pytest.raises(cn.CumulantNetError, match="NaN"):
        cn.propagate(model, gaussians(1.0), 2, "numba")


def test_calls_without_launches_run_one_by_one(runs):
    model = network(nn.ReLU())
    assert not runs.compare(lambda: list(cn.propagate(model, gaussians(1.0), 2, "numba", project=True)))[0]


def test_results_and_their_graphs_outlive_later_replays(runs):
    model = network(nn.ReLU())

    def interleaved():
        first, second = (cn.propagate(model, gaussians(1.0, seed), 2, "numba") for seed in range(2))
        totals = second.cov.sum(), second.mean.sum(), first.cov.sum(), first.cov.sum()
        options = {"retain_graph": True, "allow_unused": True}
        gradients = [torch.autograd.grad(total, list(model.parameters()), **options) for total in totals]
        return [*first, *second, *(part for gradient in gradients for part in gradient)]

    assert runs.compare(interleaved)[0]


def test_second_derivatives_and_those_by_the_input(runs):
    model, x = network(nn.Tanh()), gaussians(0.5)
    mean = x.mean.clone().requires_grad_()

    def derivatives():
        total = cn.propagate(model, cn.Cumulants(mean, x.cov), 2, "numba").cov.sum()
        plain = torch.autograd.grad(total, mean, retain_graph=True)
        (slope,) = torch.autograd.grad(total, mean, create_graph=True)
        return [*plain, *torch.autograd.grad(slope.square().sum(), [mean, model[0].weight])]

    assert runs.compare(derivatives)[0]


def test_a_checkpoint_runs_the_same_way_twice(runs):
    model = network(nn.ReLU())

    def gradient():
        cov = checkpoint(lambda: cn.propagate(model, gaussians(1.0), 2, "numba").cov, use_reentrant=False)
        return torch.autograd.grad(cov.sum(), model[0].weight)

    assert runs.compare(gradient)[0]


def test_threads_get_the_same_bits_and_never_wait(runs):
    models, x = [network(nn.Tanh(), seed=seed) for seed in range(4)], gaussians(0.5)
    expected = [with_gradients(model, x) for model in models]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda model: with_gradients(model, x), models * 10))
    torch.testing.assert_close(found, expected * 10, rtol=0, atol=0)
    (lowered,) = lowering._remembered.values()
    lowered.captured._capture._idle.clear()  # as in a child that was forked during a replay
    torch.testing.assert_close(with_gradients(models[0], x), expected[0], rtol=0, atol=0)
    assert runs.replayed[-1]


def test_captures_stay_within_their_memory(runs, monkeypatch):
    monkeypatch.setattr("cumulantnet.runtime.propagation.capture._MOST_BYTES", 400_000)
    monkeypatch.setattr(lowering, "_MOST_CAPTURED_BYTES", 200_000)
    for width in (5, 6, 7, 8, 30):
        cn.propagate(network(nn.ReLU(), (2, width, 1)), gaussians(1.0), 2, "numba")
        assert sum(each.captured.nbytes for each in lowering._remembered.values() if each.captured) <= 600_000
    assert runs.replayed == [True] * 4 + [False]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), cn.Quadratic(0.2)], ids=str)
def test_the_first_call_gives_the_bits_of_any_later_one(runs, activation):
    model, x = network(activation), gaussians(0.5)
    first = with_gradients(model, x)
    for std in np.geomspace(1e-3, 3, 12):
        with_gradients(model, gaussians(std, seed=1))
        torch.testing.assert_close(with_gradients(model, x), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("activation", "truncation", "has_twins"),
    [(nn.ReLU(), 2, False), (nn.Tanh(), 2, False), (nn.ELU(3.0), 2, True), (nn.Tanh(), WIDE, False)],
    ids=str,
)
def test_the_compiled_loop_trains_as_torch_does(monkeypatch, activation, truncation, has_twins):
    stats, model = cn.tasks.xor().components, cn.mlp([2, 8, 6, 1], activation, 0, dtype=torch.float64)
    twin, trainer = copy.deepcopy(model), compiled_trainer.CompiledTrainer
    for name in ("advance", "_evaluate_call_by_call"):
        monkeypatch.setattr(
            trainer, name, mock.create_autospec(getattr(trainer, name), side_effect=getattr(trainer, name))
        )
    found, expected = (
        cn.fit(each, stats, 16, 0.03, truncation, backend) for each, backend in ((model, "numba"), (twin, "torch"))
    )
    np.testing.assert_allclose(found.loss, expected.loss, rtol=1e-7)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))
    assert trainer.advance.called and (0 < trainer._evaluate_call_by_call.call_count < 16) == has_twins
