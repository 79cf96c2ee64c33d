"""Polynomial networks against a finite distribution pushed through them."""

import copy
import ctypes
import math
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from finite_oracle import assert_close, cumulants_of, probe, random_distribution
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

import cumulantnet as cn

BACKENDS = ["torch", "numba"]
QUADRATIC, CUBIC = cn.Quadratic(0.5), cn.Polynomial([0.2, 1, 0.5, 0.1])
pytestmark = pytest.mark.filterwarnings("ignore::cumulantnet.CumulantNetWarning")


def network(widths, activation=QUADRATIC, seed=1):
    return cn.mlp(widths, activation, seed, dtype=torch.float64)


def gaussian(width, batch=(), seed=0):
    return cn.Cumulants(*cumulants_of(*random_distribution(seed, width, batch, count=2 * width + 2), 2))


def check_against_oracle(model, width, input_order, truncation, order, backend, batch=(2,), seed=0):
    points, probabilities = random_distribution(seed, width, batch)
    variables = [points.requires_grad_(), *model.parameters()]
    x = cn.Cumulants(*cumulants_of(points, probabilities, input_order))
    found = list(cn.propagate(model, x, truncation, backend))
    expected = cumulants_of(model(points.reshape(-1, width)).reshape(*batch, 5, -1), probabilities, order)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(probe(found), variables), torch.autograd.grad(probe(expected), variables))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_one_quadratic_layer_is_exact(order, backend):
    check_against_oracle(network([2, 4, 3]), 2, 2 * order, order, order, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_cubic_layer_is_exact(backend):
    check_against_oracle(network([2, 3, 2], CUBIC), 2, 6, 2, 2, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_exact_at_depth_two(backend):
    check_against_oracle(network([2, 3, 4, 2]), 2, 8, "exact", 2, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    widths=st.tuples(st.integers(1, 4), st.integers(1, 37), st.integers(1, 5)),
    batch=st.lists(st.integers(1, 3), max_size=2).map(tuple),
    alpha=st.floats(-1, 1),
    order=st.sampled_from([2, 3]),
    seed=st.integers(0, 1000),
)
def test_any_widths_and_batch_axes(backend, widths, batch, alpha, order, seed):
    model = network(widths, cn.Quadratic(alpha), seed)
    check_against_oracle(model, widths[0], 2 * order, order, order, backend, batch, seed)


@pytest.mark.parametrize("coefficients", [[0.3], [0, 2], [1, 0, -1], [0, 0, 0, 1]])
def test_polynomials_with_missing_powers(coefficients):
    model, (points, probabilities) = network([2, 3, 2], cn.Polynomial(coefficients)), random_distribution(0, 2)
    found = cn.propagate(model, cn.Cumulants(*cumulants_of(points, probabilities, 6)), backend="torch")
    assert_close(found, cumulants_of(model(points), probabilities, 2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_linear_maps_alone_and_activations_at_either_end(backend):
    check_against_oracle(nn.Sequential(nn.Linear(3, 2).double()), 3, 4, 4, 4, backend)
    check_against_oracle(nn.Sequential(QUADRATIC, nn.Linear(2, 3, bias=False).double()), 2, 4, 2, 2, backend)
    check_against_oracle(nn.Sequential(nn.Linear(2, 3).double(), QUADRATIC), 2, 4, 2, 2, backend)


def test_a_residual_polynomial_is_exact():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = network([2, 3, 2])

        def forward(self, x):
            return x + self.branch(x)

    check_against_oracle(Residual(), 2, 6, 3, 3, "torch")
    check_against_oracle(Residual(), 2, 4, 2, 2, "numba")


def test_units_that_pass_a_polynomial_take_no_constant_from_it():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = network([2, 3, 2], cn.Polynomial([0.7, 0, 0.4]))

        def forward(self, x):
            return x + self.branch(x)

    check_against_oracle(Residual(), 2, 4, 2, 2, "torch")


def test_a_shift_before_an_activation_moves_the_mean():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.activation = nn.Parameter(torch.tensor([0.5, -1.0], dtype=torch.float64)), QUADRATIC

        def forward(self, x):
            return self.activation(x + self.shift) + 2

    check_against_oracle(Shifted(), 2, 4, 2, 2, "torch")


def test_a_polynomial_of_high_degree():
    """Its weights pass 2^64, and its identical cumulant vertices have 2^24 orderings."""
    model = network([1, 3, 2], cn.Polynomial([(-1) ** k / math.factorial(k) for k in range(25)]))
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(30))
    expected = cumulants_of(model(nodes[:, None]), weights / weights.sum(), 2)
    assert_close(cn.propagate(model, cn.Cumulants([0.0], [[1.0]]), backend="torch"), expected)


def test_orders_that_are_not_held_are_zero_and_take_no_room():
    model, x = network([784, 5, 2]), cn.Cumulants(torch.zeros(784), torch.eye(784))
    assert not cn.propagate_layers(model, x, 4, "torch")[0].before[4].any()
    model, mean = network([10**6, 2, 1], nn.ReLU()), torch.zeros(10**6, dtype=torch.float64)
    assert_close([cn.propagate(model, cn.Cumulants(mean), backend="torch").mean], [model(mean)])
    means = cn.estimate(*cn.tasks.xor().sample(50, 0), rank=1).truncated(1).cumulants
    assert not cn.propagate(network([2, 3]), means).cov.any()


def test_eq_97_as_published():
    alpha, model = 0.3, nn.Sequential(cn.Quadratic(0.3))
    mu, s, g = cumulants_of(*random_distribution(0, 3), 3)
    gain, rss = 1 + 2 * alpha * mu, torch.einsum("rss->rs", g)
    paths = sum(torch.einsum(f"{a},{b}->rst", s, s) for a, b in (("rs", "st"), ("rs", "rt"), ("rt", "st")))
    expected = [
        mu + alpha * mu**2 + alpha * s.diagonal(),
        gain[:, None] * s * gain + 2 * alpha**2 * s**2 + alpha * (rss + rss.T),
        g + 2 * alpha * paths + 2 * alpha * g * (mu[:, None, None] + mu[:, None] + mu),
    ]
    for backend in BACKENDS:
        assert_close(cn.propagate(model, cn.Cumulants(mu, s, g), cn.Truncation(3, alpha_order=1), backend), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("depth", "input_order", "truncation"), [(0, 2, 2), (1, 4, 2), (2, 8, "exact")])
def test_loss_is_the_expected_squared_error(backend, depth, input_order, truncation):
    model, (points, probabilities) = network([2, *[3] * depth, 2]), random_distribution(0, 2, (3,))
    weights = torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64)
    targets = torch.arange(6.0, dtype=torch.float64).reshape(3, 2)
    stats = cn.Statistics(cn.Cumulants(*cumulants_of(points, probabilities, input_order)), weights, targets)
    for _ in range(2):  # the second call uses what the first has prepared
        found = cn.loss(model, stats, truncation, backend)
        expected = weights @ (probabilities * (model(points) - targets[:, None]).square().sum(-1)).sum(-1)
        parameters = list(model.parameters())
        assert_close(
            [found, *torch.autograd.grad(found, parameters)], [expected, *torch.autograd.grad(expected, parameters)]
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_full_rank_subspace_loses_nothing(backend):
    samples, labels = (
        torch.randn(60, 4, generator=torch.Generator().manual_seed(0)).double().exp(),
        torch.arange(60) % 3,
    )
    model = network([4, 5, 3])
    expected = (model(samples) - torch.eye(3)[labels]).square().sum(1).mean()
    assert_close([cn.loss(model, cn.estimate(samples, labels, order=4, rank=4), backend=backend)], [expected])
    reduced = cn.estimate(samples, labels, order=4, rank=2).cumulants
    for order in (1, 2):  # the mean alone reads only the residual's diagonal
        dense = cn.propagate(model, cn.Cumulants(*reduced), order, "torch")
        assert_close(cn.propagate(model, reduced, order, backend), dense)


def test_inputs_that_are_constant_in_a_group_are_skipped_without_a_trace():
    points, probabilities = random_distribution(0, 300, (3,))
    points[0, :, 100:], points[1, :, :200], points[2] = 0, 0, 0
    stats = cn.Statistics(cn.Cumulants(*cumulants_of(points, probabilities, 2)), [1, 2, 3], torch.eye(3))
    model, results = network([300, 7, 3]), []
    for backend in BACKENDS:
        value = cn.loss(model, stats, backend=backend)
        gradient = torch.autograd.grad(value, list(model.parameters()), retain_graph=True)
        (slope,) = torch.autograd.grad(value, model[0].weight, create_graph=True)
        results.append([value, *gradient, *torch.autograd.grad(slope.square().sum(), model[0].weight)])
    assert_close(*results)


def test_a_change_in_place_reaches_the_next_loss():
    mean, cov = gaussian(2, (2,))
    model, stats = network([2, 3, 1]), cn.Statistics(cn.Cumulants(mean.float(), cov), [1, 1], [0, 1])
    before = cn.loss(model, stats)
    cov *= 2
    fresh = cn.loss(model, cn.Statistics(cn.Cumulants(mean.float(), cov), [1, 1], [0, 1]))
    assert cn.loss(model, stats) == fresh != before


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_second_derivatives(backend):
    model, x = network([2, 3, 3, 1]), gaussian(2, (2,))

    def third(weight):
        changed = copy.deepcopy(model)
        del changed[0].weight
        changed[0].weight = weight
        return cn.propagate(changed, x, 3, backend)[3]

    assert torch.autograd.gradgradcheck(third, model[0].weight.detach().requires_grad_())


def test_torch_func_differentiates_the_loss():
    class Objective(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network([2, 3, 1])

        def forward(self):
            return cn.loss(self.model, cn.tasks.xor().components)

    objective = Objective()
    parameters = dict(objective.named_parameters())
    found = torch.func.grad(lambda values: torch.func.functional_call(objective, values, ()))(parameters)
    assert_close(found.values(), torch.autograd.grad(objective(), list(parameters.values())))


@pytest.mark.parametrize("activation", [QUADRATIC, nn.ReLU()])
def test_vectorised_jacobians(activation):
    model, (mean, cov) = network([2, 3, 2], activation), gaussian(2)

    def moved(mean):
        return tuple(cn.propagate(model, cn.Cumulants(mean, cov), backend="numba"))

    assert_close(*(torch.autograd.functional.jacobian(moved, mean, vectorize=flag) for flag in (True, False)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_right_or_refused():
    model, mean = network([2, 3, 2]).requires_grad_(False), gaussian(2).mean
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(mean, torch.ones_like(mean))
        found = cn.propagate(model, cn.Cumulants(dual)).mean
        assert_close(forward_ad.unpack_dual(found), forward_ad.unpack_dual(model(dual)))
        with pytest.raises(cn.CumulantNetError, match="forward mode"):
            cn.propagate(network([2, 3, 2], nn.ReLU()), cn.Cumulants(dual))


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_and_inference_mode_change_nothing(backend):
    def statistics():
        return cn.estimate(*cn.tasks.xor().sample(50, 0), rank=1)

    model = network([2, 3, 1]).float()
    with torch.autocast("cpu"):
        found = cn.loss(model, statistics(), backend=backend)
    assert found == cn.loss(model, statistics(), backend=backend)
    with torch.inference_mode():
        inferred = statistics()
    model.double()
    values = [cn.loss(model, stats, backend=backend) for stats in (inferred, statistics())]
    assert_close(*(torch.autograd.grad(value, list(model.parameters())) for value in values))


def test_a_kept_loss_keeps_no_arrays_after_its_backward():
    value = cn.loss(network([2, 700, 1]), cn.tasks.xor().components, backend="numba")  # too large to capture
    executors = [weakref.ref(stage.executor) for stage, _ in value.grad_fn.next_functions]
    value.backward(retain_graph=True)
    assert all(executor() for executor in executors)
    value.backward()
    assert not any(executor() for executor in executors)


@pytest.mark.parametrize("backend", BACKENDS)
def test_results_have_the_models_dtype(backend):
    model, x = network([3, 20, 20, 2]), gaussian(3, (2,))
    expected, found = (
        list(cn.propagate(model.to(dtype), x, 3, backend, allow_invalid=True))
        for dtype in (torch.float64, torch.float32)
    )
    assert {tensor.dtype for tensor in found} == {torch.float32}
    assert_close([tensor.double() for tensor in found], expected, 1e-4)


@pytest.mark.parametrize("forked", [False, True])
@pytest.mark.parametrize("activation", [QUADRATIC, nn.ReLU()])
def test_threads_do_not_change_the_result(activation, forked, monkeypatch):
    from cumulantnet._support import numba_executor
    from cumulantnet.runtime.backends import torch_threads
    from cumulantnet.runtime.backends.executor import TorchExecutor

    if forked:
        monkeypatch.setattr(torch_threads, "_IMPORTING_PROCESS", -1)
        monkeypatch.delattr(torch_threads, "share")
    model, results = network([5, 70, 9, 2], activation), []
    monkeypatch.setattr(numba_executor, "thread_limit", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for batch in ((), (4,)):
        for least_work in (10**18, 1):
            monkeypatch.setattr(TorchExecutor, "least_shared_work", least_work)
            out = list(cn.propagate(model, gaussian(5, batch), 3, "numba"))
            results.append([*out, *torch.autograd.grad(probe(out), list(model.parameters()))])
        assert_close(*results[-2:])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may be built without OpenMP")
def test_each_of_torchs_threads_takes_one_share():
    from cumulantnet.runtime.backends import torch_threads

    calls = []
    loop = ctypes.CFUNCTYPE(None, *[ctypes.c_ssize_t] * 5)(lambda *words: calls.append((words, threading.get_ident())))
    torch_threads.share(loop, 3, (10, 20, 30))
    assert sorted(words for words, _ in calls) == [(first, 3, 10, 20, 30) for first in range(3)]
    assert len({thread for _, thread in calls}) == 3


def test_masked_diagrams_add_up():
    model, x = nn.Sequential(QUADRATIC), gaussian(3)
    whole = cn.propagate(model, x)
    assert_close([whole.mean - cn.propagate(model, x, mask=["rr"], allow_invalid=True).mean], [0.5 * x.cov.diagonal()])
    parts = [
        whole.cov - cn.propagate(model, x, mask={0: [d.id]}, allow_invalid=True).cov
        for d in cn.derive(2, input_order=2).diagrams
    ]
    assert_close([sum(parts)], [whole.cov])


def test_every_layers_cumulants():
    model, (points, probabilities) = network([2, 3, 2]), random_distribution(0, 2)
    hidden, output = cn.propagate_layers(model, cn.Cumulants(*cumulants_of(points, probabilities, 6)), 3)
    for found, part in ((hidden.before, model[:1]), (hidden.after, model[:2]), (output.after, model)):
        assert_close(found, cumulants_of(part(points), probabilities, 3))


def test_required_orders():
    assert cn.required_orders(network([2, 3, 3, 3, 1])) == (8, 16)
    assert cn.required_orders(network([2, 3, 3, 1], CUBIC)) == (9, 18)
    with pytest.raises(cn.CumulantNetError, match="every order"):
        cn.required_orders(network([2, 3, 1], nn.ReLU()))


def skewed():
    """A third cumulant with no fourth, too large for any distribution."""
    return cn.Cumulants([[0.0]], [[[1.0]]], [[[[-4.0]]]])


def test_an_indefinite_result_is_refused_and_can_be_projected():
    model = nn.Sequential(QUADRATIC)
    with pytest.raises(cn.ValidityError, match=r"negative.*project=True"):
        cn.propagate(model, skewed(), 2)
    assert cn.propagate(model, skewed(), 2, allow_invalid=True).cov.item() == pytest.approx(-2.5)
    assert cn.propagate(model, skewed(), 2, project=True).cov.item() == 0


def test_half_precision_is_checked_and_projected_too():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), QUADRATIC)
    nn.init.ones_(model[0].weight)
    assert cn.propagate(model.bfloat16(), skewed(), 2, project=True).cov.item() == 0


def test_every_call_refuses_a_negative_variance():
    model, stats = nn.Sequential(QUADRATIC), cn.Statistics(skewed(), [1], [9])
    for call, x in ((cn.propagate_layers, skewed()), (cn.loss, stats)):
        with pytest.raises(cn.ValidityError, match="allow_invalid=True"):
            call(model, x, 2)
    assert cn.propagate_layers(model, skewed(), 2, allow_invalid=True)[-1].after.cov < 0
    assert cn.loss(model, stats, 2, allow_invalid=True) > 0


@pytest.mark.parametrize("truncation", [None, 2, 3])
def test_an_overflow_is_refused(truncation):
    model, x = cn.mlp([2, 3, 1], seed=0), cn.noisy(torch.zeros(1, 2), 1e15)
    with pytest.raises(cn.ValidityError, match="overflow"):
        cn.propagate(model, x, truncation, "torch")
    with pytest.raises(cn.ValidityError, match="overflow"):
        cn.loss(model, cn.Statistics(x, [1], [0]), truncation, "torch")


@pytest.mark.parametrize("seed", range(5))
def test_rounding_leaves_no_variance_below_zero(seed):
    direction = torch.randn(8, generator=torch.Generator().manual_seed(seed))
    model = nn.Linear(8, 7)
    model.weight.data = torch.linalg.svd(direction[None]).Vh[1:]
    out = cn.propagate(model, cn.Cumulants(torch.zeros(8), torch.outer(direction, direction)), 2, "torch")
    assert out.cov.diagonal().min() >= 0 and out.cov.abs().max() < 1e-5


def test_the_projection_has_the_right_gradient():
    from cumulantnet.runtime.propagation.validity import nearest_valid

    matrix = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert torch.linalg.eigvalsh(nearest_valid(matrix + matrix.mT)).min() > -1e-12
    assert torch.autograd.gradcheck(lambda m: nearest_valid(m + m.mT), matrix.requires_grad_())


def test_a_negative_loss_is_refused_unless_allowed():
    model, stats = nn.Sequential(QUADRATIC), cn.Statistics(skewed(), [1], [0.5])
    with pytest.raises(cn.ValidityError, match=r"layer 0.*Safe alternatives"):
        cn.loss(model, stats, 2)
    assert cn.loss(model, stats, 2, allow_invalid=True).item() == pytest.approx(-2.5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, x: cn.propagate(m, gaussian(3)), "3"),
        (lambda m, x: cn.propagate(m, x, 0), "order"),
        (lambda m, x: cn.propagate(m, x, 2.5), "order"),
        (lambda m, x: cn.propagate(m, x, "full"), "exact"),
        (lambda m, x: cn.propagate(m, x, 40), "orders 1 to"),
        (lambda m, x: cn.propagate(m, x, backend="jax"), "backend"),
        (lambda m, x: cn.propagate(m, x.mean), "expected Cumulants"),
        (lambda m, x: cn.propagate(m, x, mask=["rrr"]), "rrr"),
        (lambda m, x: cn.propagate(m, x, mask="rr"), "collection"),
        (lambda m, x: cn.propagate(m, x, mask={5: ["rr"]}), "activation 5"),
        (lambda m, x: cn.propagate(m.half(), x, backend="numba"), "float32 or float64"),
        (lambda m, x: cn.propagate(nn.Sequential(m[0], m[1], m[2].float()), x), "float32"),
        (lambda m, x: cn.propagate(network([2, 3, 3, 3, 1]), x, "exact"), "order 8"),
        (lambda m, x: cn.propagate(network([2, 3, 1], nn.ReLU()), x, "exact"), "polynomial"),
        (lambda m, x: cn.propagate(network([2, 3000, 1]), x, 4), "needs .* [TP]B"),
        (lambda m, x: cn.propagate(network([2, 3, 1], cn.Elementwise(torch.abs)), x, backend="numba"), "torch"),
        (lambda m, x: cn.loss(m, cn.Statistics(x, [1, 1], torch.eye(2))), "1 outputs.*2"),
        (lambda m, x: (m[0].bias.data.fill_(torch.nan), cn.propagate(m, x)), "0.bias holds NaN"),
        (lambda m, x: (m[2].bias.data.fill_(torch.nan), cn.propagate(m, x)), "2.bias holds NaN"),
        (lambda m, x: cn.propagate(nn.Linear(2, 2, dtype=torch.cfloat), x), "real"),
        (lambda m, x: cn.propagate(QUADRATIC, cn.Cumulants(torch.zeros(10**6)), 2), "1000000 units needs"),
        (lambda m, x: torch.func.grad(lambda mu: cn.propagate(m, x, 2, "numba").mean.sum())(x.mean), "torch.func"),
        (lambda m, x: cn.Truncation(3, alpha_order=1, wide=True), "one of them"),
    ],
)
def test_refusals_name_the_cause(call, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        call(network([2, 3, 1]), gaussian(2, (2,)))


def test_an_activation_on_the_input_forms_no_identity_matrix():
    assert cn.propagate(QUADRATIC, cn.Cumulants(torch.full((10**6,), 2.0)), 1, "torch").mean.unique().tolist() == [4]
