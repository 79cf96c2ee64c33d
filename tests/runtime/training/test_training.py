import copy
import os
import signal
import threading

import numpy as np
import pytest
import torch
from finite_oracle import assert_close
from torch import nn

import cumulantnet as cn
from benchmarks import baseline

BACKENDS = ["torch", "numba"]


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("widths", [[2, 10, 1], [2, 5, 17, 3, 1]])
def test_fit_follows_torchs_adam_on_the_published_equations(backend, widths):
    stats, model = cn.tasks.xor().components, cn.mlp(widths, seed=0, dtype=torch.float64)
    twin = copy.deepcopy(model)
    expected = baseline.fit(
        [(a.weight, a.bias) for a in twin[::2]], *stats.cumulants, stats.weights, stats.targets, 0.5, 40
    )
    np.testing.assert_allclose(cn.fit(model, stats, 40, method="diagrams", backend=backend).loss, expected, rtol=1e-10)
    assert_close([flat(model)], [flat(twin)])


@pytest.mark.parametrize(("input_order", "truncation"), [(4, 2), (3, 3), (1, 2)])
def test_the_compiled_loop_agrees_with_torch(input_order, truncation):
    stats, results = cn.tasks.hills().classes(input_order), []
    for backend in BACKENDS:
        model = cn.mlp([2, 4, 5, 3, 1], seed=0, dtype=torch.float64)
        model[2].bias = None
        history = cn.fit(model, stats, 10, truncation=truncation, backend=backend, allow_invalid=True, snapshot_every=4)
        results.append([torch.from_numpy(history.loss), torch.from_numpy(history.parameters), flat(model)])
    assert results[0][1].shape == (3, len(results[0][2]))
    assert_close(*results)


def test_frozen_and_tied_parameters():
    stats, results = cn.tasks.xor().components, []
    for backend in BACKENDS:
        tied, frozen = (cn.mlp([2, 2, 2, 1], seed=0, dtype=torch.float64) for _ in range(2))
        tied[2].weight = tied[0].weight
        start = frozen[0].weight.requires_grad_(False).clone()
        for model in (tied, frozen):
            cn.fit(model, stats, 10, method="diagrams", backend=backend)
        assert torch.equal(frozen[0].weight, start)
        results.append([flat(tied), flat(frozen)])
    assert_close(*results)


@pytest.mark.parametrize("backend", BACKENDS)
def test_full_batches_of_samples_follow_torchs_adam(backend):
    samples, labels = map(torch.as_tensor, cn.tasks.xor().sample(30, 0))
    model = cn.mlp([2, 6, 4, 1], seed=0, dtype=torch.float64)
    twin = copy.deepcopy(model)
    optimiser = torch.optim.Adam(twin.parameters(), 0.01)
    for _ in range(20):
        optimiser.zero_grad()
        (twin(samples.double())[:, 0] - labels).square().mean().backward()
        optimiser.step()
    cn.fit_samples(model, samples, labels, 20, 0.01, batch_size=30, backend=backend)
    assert_close([flat(model)], [flat(twin)])


def test_both_loops_draw_the_same_batches():
    samples, labels = cn.tasks.xor().sample(25, 0)
    losses = [cn.fit_samples(cn.mlp([2, 5, 1], seed=0).double(), samples, labels, 30, backend=b).loss for b in BACKENDS]
    np.testing.assert_allclose(*losses, rtol=1e-10)


def test_loss_serves_any_optimiser():
    stats, model = cn.tasks.xor().components, cn.mlp([2, 10, 1], seed=0)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        value = cn.loss(model, stats)
        value.backward()
        return value

    optimiser.step(closure)
    assert cn.tasks.accuracy(model, *cn.tasks.xor().sample(10_000, 1)) > 0.92


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("steps", [1, 50])
def test_a_diverged_run_keeps_its_last_finite_weights(backend, steps):
    stats, model = cn.tasks.xor().components, cn.mlp([2, 10, 10, 10, 1], seed=0)
    with pytest.raises(cn.DivergenceError, match="not finite at step 1"):
        cn.fit(model, stats, steps, lr=1e4, method="diagrams", backend=backend)
    assert cn.loss(model, stats, 2).isfinite()


def test_both_loops_stop_at_the_same_negative_variance():
    stats, messages, weights = cn.tasks.hills().classes(3), [], []
    for backend in BACKENDS:
        model = cn.mlp([2, 10, 10, 1], seed=1, dtype=torch.float64)
        with pytest.raises(cn.ValidityError, match=r"layer \d.*alpha_order.*Safe alternatives.*allow_invalid") as error:
            cn.fit(model, stats, truncation=cn.Truncation(3, alpha_order=1), backend=backend)
        messages.append(str(error.value))
        weights.append([flat(model)])
    assert messages[0] == messages[1]
    assert_close(*weights)
    assert cn.fit(model, stats, truncation=cn.Truncation(3, alpha_order=1), allow_invalid=True).loss[-1] < 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_fit_trains_inside_inference_mode(backend):
    stats, (model, twin) = cn.tasks.xor().components, (cn.mlp([2, 3, 1], seed=0) for _ in range(2))
    with torch.inference_mode():
        found = cn.fit(model, stats, 3, backend=backend).loss
    np.testing.assert_array_equal(found, cn.fit(twin, stats, 3, backend=backend).loss)


@pytest.mark.parametrize("backend", BACKENDS)
def test_parameters_with_gaps_in_memory_train_like_others(backend):
    stats, (model, twin) = cn.tasks.xor().components, (cn.mlp([2, 3, 1], seed=0).double() for _ in range(2))
    model[0].bias = nn.Parameter(twin[0].bias.detach().repeat_interleave(2)[::2])
    for trained in (model, twin):
        cn.fit(trained, stats, 3, backend=backend)
    assert_close([model[0].bias], [twin[0].bias])


def test_models_that_cannot_be_trained_are_refused():
    unused = cn.mlp([2, 3, 1]).requires_grad_(False)
    unused.spare = nn.Parameter(torch.ones(1))
    with torch.inference_mode():
        inferred = cn.mlp([2, 3, 1])
    expanded = cn.mlp([2, 3, 1])
    expanded[0].bias = nn.Parameter(torch.ones(1).expand(3))
    causes = {unused: "depends on no", inferred: "inference mode", nn.LazyLinear(1): "no values", expanded: "expanded"}
    for model, cause in causes.items():
        with pytest.raises(cn.CumulantNetError, match=cause):
            cn.fit(model, cn.tasks.xor().components, 1)


def test_ctrl_c_stops_the_compiled_loop():
    stats, model = cn.tasks.xor().components, cn.mlp([2, 10, 1], seed=0)
    first = cn.fit(model, stats, 1).loss[0]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            cn.fit(model, stats, 10**12)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert cn.loss(model, stats) < first


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": -1}, "steps"),
        ({"lr": float("nan")}, "lr"),
        ({"lr": "big"}, "lr"),
        ({"snapshot_every": 0}, "snapshot"),
        ({"steps": 10**12, "snapshot_every": 1}, "snapshots needs"),
        ({"steps": 10**16}, "steps .* limit"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.fit(cn.mlp([2, 3, 1]), cn.tasks.xor().components, **options)


@pytest.mark.parametrize(
    ("samples", "targets", "cause"), [((9, 3), (9,), "shape"), ((9, 2), (8,), "count"), ((9, 2), (9, 2), "outputs")]
)
def test_samples_of_the_wrong_shape_are_refused(samples, targets, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.fit_samples(cn.mlp([2, 3, 1]), torch.ones(samples), torch.ones(targets))
