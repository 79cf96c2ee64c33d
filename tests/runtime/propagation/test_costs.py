"""What a plan promises."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from places import ROOT
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cumulantnet as cn


def statistics(width, order, groups=2, rank=None):
    samples = torch.randn(50 * groups, width, generator=torch.Generator().manual_seed(0))
    return cn.estimate(samples, torch.arange(len(samples)) % groups, order=order, rank=rank)


def test_a_plan_prints_its_steps_and_totals():
    plan = cn.plan(cn.mlp([2, 10, 1]), cn.tasks.xor().components)
    assert "slice_rs: contract z_rs" in str(plan)
    assert f"{sum(step.operations for step in plan.steps):,} operations, peak memory" in str(plan)


def noisy_statistics():
    return cn.Statistics(cn.noisy(torch.ones(3, 12), torch.rand(3, 12)), [1, 1, 1], torch.eye(3))


WIDE = cn.Truncation(3, wide=True)
FORMS = {
    "dense": (cn.Quadratic(0.1), 2, lambda: statistics(12, 2, 3)),
    "slices and pooling": (cn.Quadratic(0.1), 2, lambda: statistics(12, 4, 3)),
    "packed": (cn.Quadratic(0.1), 3, lambda: statistics(12, 3, 3)),
    "packed order 4": (cn.Quadratic(0.1), 4, lambda: statistics(12, 2, 3)),
    "subspace": (cn.Quadratic(0.1), 2, lambda: statistics(12, 4, 3, rank=5)),
    # Wide, since the gradient of a summed edge has a few products with vectors, which a plan counts as elementwise.
    "factored": (nn.ReLU(), WIDE, lambda: statistics(150, 2, 3)),
    "factored from order 3": (nn.ReLU(), WIDE, lambda: statistics(12, 3, 3)),
    "diagonal": (cn.Quadratic(0.1), 2, noisy_statistics),
}


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_the_products_of_a_plan_are_those_that_torch_counts(form, depth, gradient):
    activation, truncation, make = FORMS[form]
    stats = make()
    x = stats.cumulants
    model = cn.mlp([stats.cumulants.width, *[stats.cumulants.width + 2] * depth, 3], activation, 0)
    runs = [
        (stats, lambda: cn.loss(model, stats, truncation, "torch", allow_invalid=True)),
        (x, lambda: sum(map(torch.sum, at_once(cn.propagate(model, x, truncation, "torch", allow_invalid=True))))),
    ]
    for given, run in runs:
        planned, counted = planned_and_counted(model, given, truncation, run, gradient)
        assert planned == pytest.approx(counted, rel=0.1 if gradient else 0.02)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(("side", "channels", "stride"), [(12, 4, 1), (16, 6, 2), (20, 3, 1)])
def test_the_products_of_local_covariances_are_those_that_torch_counts(side, channels, stride, gradient):
    torch.manual_seed(0)
    first, second = nn.Conv2d(2, channels, 3, stride, 1), nn.Conv2d(channels, channels, 3, stride, 1)
    model = nn.Sequential(first, cn.Quadratic(0.1), second, cn.Quadratic(0.1), nn.Flatten(), nn.LazyLinear(3))
    images = torch.rand(2, 2, side, side)
    model(images)
    x = cn.noisy(images, 0.1)
    assert "band" in str(cn.plan(model, x, 2, "torch"))
    planned, counted = planned_and_counted(model, x, 2, lambda: cn.propagate(model, x, 2, "torch").cov.sum(), gradient)
    assert planned == pytest.approx(counted, rel=0.1 if gradient else 0.02)


def planned_and_counted(model, given, truncation, run, gradient):
    # The counter's hooks make every reading of the model run it on a probe, in a plan too.
    with torch.set_grad_enabled(gradient), FlopCounterMode(display=False) as reading:
        steps = cn.plan(model, given, truncation, "torch").steps
    with torch.set_grad_enabled(gradient), FlopCounterMode(display=False) as counter:
        value = run()
        if gradient:
            value.backward()
    planned = sum(step.operations for step in steps if step.is_product)
    return planned, counter.get_total_flops() - reading.get_total_flops()


def at_once(cumulants):
    return [form for form in cumulants.storage.sources if isinstance(form, torch.Tensor)]


def test_a_plan_takes_a_mask():
    model, stats = cn.mlp([2, 10, 1]), cn.tasks.xor().components
    assert cn.plan(model, stats, 2, "torch", mask=["rs.rs"]).operations < cn.plan(model, stats, 2, "torch").operations


def test_reused_memory_never_belongs_to_a_living_result():
    model, x = cn.mlp([3, 300, 300]).requires_grad_(False), statistics(3, 2).cumulants
    row = cn.propagate(model, x, 2, "numba").cov[1, 5]
    before = row.clone()
    model[0].weight *= 2
    assert not torch.equal(cn.propagate(model, x, 2, "numba").cov[1, 5], before)
    assert torch.equal(row, before)


@pytest.mark.parametrize(
    ("activation", "truncation", "power"),
    [(cn.Quadratic(0.5), 2, 2), (nn.ReLU(), cn.Truncation(3, wide=True), 2), (cn.Quadratic(0.5), 3, 3)],
)
def test_memory_grows_with_the_carried_order_alone(activation, truncation, power):
    stats = statistics(5, 4)
    models = (cn.mlp([5, width, width, width, 1], activation) for width in (200, 2000))
    small, large = (cn.plan(model, stats, truncation, "numba").peak_bytes for model in models)
    assert large / small == pytest.approx(10**power, rel=0.25)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads the peak from Linux's /proc")
def test_the_measured_peak_is_near_the_plans():
    """In a process of its own, so that memory freed by other tests is not reused."""
    code = "from benchmarks.scaling import *; print(*(peak_ratio(case) for case in LARGE_PLANS[:2]))"
    ratios = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert len(ratios) == 2
    assert all(1 / 1.5 < float(ratio) < 1.5 for ratio in ratios)


def test_orders_that_the_input_lacks_cost_nothing():
    out = cn.propagate(nn.Linear(784, 2), cn.Cumulants(torch.zeros(784), torch.eye(784)), 4, "torch")
    assert torch.equal(out[4], torch.zeros(2, 2, 2, 2))
