import copy
import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cumulantnet as cn
from tests.support.places import FIXTURES

SIZES = [(2, 1), (5, 1), (3, 2), (2, 3)]
LIKELIHOOD = {"objective": "likelihood"}
TIGHT = {"atol": 1e-9, "rtol": 0}


def flow(width, depth=1, seed=0, bend=1):
    made = cn.flow(width, depth, seed, torch.float64)
    made[1].chi.data *= bend
    return made


def divergence(teacher, student):
    rows = teacher.sample(50_000, seed=9)
    return float((teacher.log_prob(rows) - student.log_prob(rows)).mean().detach())


@pytest.mark.parametrize(("width", "depth"), SIZES)
def test_the_density_is_the_change_of_variables_and_the_couplings_sum_to_it(width, depth):
    model = flow(width, depth)
    model[0].frame *= 1.7
    model[0].centre += 0.3
    rows, degree = model.sample(3), 2 ** (depth + 1)
    assert_close(model.inverse(model(rows)), rows, **TIGHT)
    couplings = model.couplings(degree + 1)
    assert couplings[degree].any() and not couplings[-1].any()
    assert_close(couplings[4], couplings[4].permute(2, 0, 3, 1))
    assert_close(model.couplings(2), couplings[:3])
    assert_close(model.couplings(0), couplings[:1])
    for x in rows:
        jacobian = torch.autograd.functional.jacobian(model, x)
        expected = -model(x).square().sum() / 2 - width * math.log(2 * math.pi) / 2 + jacobian.det().abs().log()
        assert_close(model.log_prob(x), expected, **TIGHT)
        total = 0
        for term in couplings:
            while term.ndim:
                term = term @ x
            total += term
        assert_close(total, expected, **TIGHT)


@pytest.mark.parametrize(("width", "depth", "order"), [(2, 1, 4), (3, 1, 4), (3, 2, 3), (2, 3, 1)])
def test_cumulants_equal_quadrature(width, depth, order):
    model, (nodes, weights) = flow(width, depth), np.polynomial.hermite_e.hermegauss(8)
    x = model.inverse(list(itertools.product(nodes, repeat=width)))
    weights = torch.tensor([math.prod(each) for each in itertools.product(weights / weights.sum(), repeat=width)])
    mean = weights @ x
    u = x - mean
    cov = torch.einsum("n,ni,nj->ij", weights, u, u)
    pairs = sum(torch.einsum(f"{each}->ijkl", cov, cov) for each in ("ij,kl", "ik,jl", "il,jk"))
    third = torch.einsum("n,ni,nj,nk->ijk", weights, u, u, u)
    fourth = torch.einsum("n,ni,nj,nk,nl->ijkl", weights, u, u, u, u) - pairs
    assert_close(list(model.cumulants(order)), [mean, cov, third, fourth][:order], **TIGHT)


@pytest.mark.parametrize("labels", [None, [0, 1, 1] * 100])
def test_order_4_gives_the_loss_and_gradient_of_the_rows(labels):
    model, rows = flow(5), torch.from_numpy(np.random.default_rng(0).gamma(2, size=(300, 5)))
    stats, expected = cn.estimate(rows, labels, order=4), -model.log_prob(rows).mean()
    gradient = torch.autograd.grad(expected, model.parameters())
    for found in (cn.loss(model, stats, **LIKELIHOOD), cn.compile(model, stats, backend="torch", **LIKELIHOOD)(stats)):
        assert_close([found, *torch.autograd.grad(found, model.parameters())], [expected, *gradient], **TIGHT)


def test_a_deep_likelihood_is_checked_or_refused():
    model, gaussian = flow(3, 2), cn.Cumulants(torch.zeros(3), torch.eye(3))
    rows = torch.randn(200_000, 3, generator=torch.Generator().manual_seed(0))
    assert_close(cn.loss(model, gaussian, **LIKELIHOOD), -model.log_prob(rows).mean(), atol=0.1, rtol=0)
    for call in (cn.loss, cn.fit):
        with pytest.raises(cn.AccuracyError, match="only at depth 1"):
            call(model, cn.estimate(rows[:500], order=4), **LIKELIHOOD)


@pytest.mark.parametrize(("width", "seed", "bend"), [(4, 0, 1), (4, 1, 3), (4, 2, 5), (2, 3, 2), (5, 4, 2), (8, 5, 3)])
def test_a_student_finds_its_teacher(width, seed, bend):
    teacher, student = flow(width, 1, seed, bend).requires_grad_(False), flow(width, seed=100)
    before = cn.loss(student, teacher.cumulants(4), **LIKELIHOOD).item()
    history = cn.fit(student, teacher.cumulants(4), steps=20, lr=1e-5, **LIKELIHOOD)
    assert history.method == "diagrams" and history.loss[0] == pytest.approx(before)
    assert divergence(teacher, student) < 1e-4
    assert_close(student.couplings(4), teacher.couplings(4), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("source", ["rows", "order 4", "components"])
def test_training_takes_data_in_any_units(source):
    teacher = flow(2, bend=2)
    teacher[0].frame /= torch.tensor([1e3, 1e-2])
    teacher[0].centre += torch.tensor([5e3, 1.0])
    rows, student = teacher.sample(5000), cn.flow(2, 1 if source == "order 4" else 2, seed=1)
    if source == "rows":
        cn.fit_samples(student, rows, steps=100, batch_size=200, **LIKELIHOOD)
    else:
        stats = cn.estimate(rows, order=4) if source == "order 4" else cn.estimate(rows, components=12)
        cn.fit(student, stats, steps=50, check=(rows, None), **LIKELIHOOD)
    assert divergence(teacher, student) < 0.03


def test_closely_correlated_columns_keep_their_digits_or_are_refused():
    model = cn.flow(2)
    rows = flow(2, bend=2).sample(2000) @ torch.tensor([[1.0, 1.0], [0.0, 0.01]], dtype=torch.float64)
    cn.fit(model, stats := cn.estimate(rows, order=4), steps=20, **LIKELIHOOD)
    assert_close(cn.loss(model, stats, **LIKELIHOOD), -model.log_prob(rows).mean(), atol=1e-4, rtol=0)
    with pytest.raises(cn.AccuracyError, match="rounding"):
        cn.fit(cn.flow(2), stats.cumulants.to(torch.float32), **LIKELIHOOD)


def test_a_trained_flow_goes_on_from_where_it_is_and_keeps_its_columns():
    rows, model = pd.DataFrame(flow(3).sample(500).numpy(), columns=list("abc")), flow(3, seed=1)
    cn.fit_samples(model, rows, steps=5, **LIKELIHOOD)
    before = copy.deepcopy(model)
    cn.fit_samples(model, rows[["c", "a", "b"]] + 5, steps=1, lr=1e-9, **LIKELIHOOD)
    assert_close(model.state_dict(), before.state_dict())
    assert_close(model.log_prob(rows[["c", "a", "b"]]), model.log_prob(rows.to_numpy()))
    with pytest.raises(cn.AccuracyError, match="a Gaussian has"):
        cn.fit_samples(model, rows + 50, steps=20, **LIKELIHOOD)


def test_no_weights_make_it_singular():
    model = flow(3)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    assert_close(model(model.inverse(torch.eye(3))), torch.eye(3).double())


def test_it_is_saved_and_loaded(tmp_path):
    model = flow(3, 2)
    assert_close(pickle.loads(pickle.dumps(model)).sample(2), model.sample(2))
    cn.save_model(model, tmp_path / "flow.safetensors", objective="likelihood")
    for loaded in map(cn.load_model, (tmp_path / "flow.safetensors", FIXTURES / "flow-v3.safetensors")):
        assert_close(loaded.couplings(3), model.couplings(3))
        assert_close(loaded.sample(2), model.sample(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cn.flow(1), "width of 2 or more"),
        (lambda: cn.flow(100_000), "a flow of width"),
        (lambda: cn.flow(30).couplings(12), "couplings of order 12"),
        (lambda: cn.flow(2, 2).cumulants(4), "would carry order 8"),
        (lambda: cn.flow(2).log_prob([[1.0, 2, 3]]), "rows of 2 numbers"),
        (lambda: cn.fit_samples(cn.flow(2), torch.eye(2)), "takes no targets"),
        (lambda: cn.fit_samples(cn.flow(2), torch.eye(3), **LIKELIHOOD), "width 2, but the data has 3"),
        (lambda: cn.fit_samples(cn.mlp([2, 2]), torch.eye(2), **LIKELIHOOD), "that of a flow"),
        (lambda: cn.fit_samples(cn.flow(2), torch.arange(40.0).view(20, 2), **LIKELIHOOD), "no density"),
        (lambda: cn.fit(cn.flow(2), cn.Cumulants([0.0, 1.0]), **LIKELIHOOD), "no density"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        call()
