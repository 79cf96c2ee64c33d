"""The torch backend off the CPU. The meta device holds no values, so any copy to the host raises there."""

import copy

import pytest
import torch
from finite_oracle import assert_close
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import cumulantnet as cn
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import SquaredError
from cumulantnet.runtime.propagation.outcomes import loss_of
from cumulantnet.runtime.training.descent import Descent
from cumulantnet.runtime.training.trainers import TorchTrainer

CASES = [(cn.Quadratic(0.1), 2), (cn.Quadratic(0.1), 3), (nn.ReLU(), 2), (nn.ReLU(), cn.Truncation(3, wide=True))]


def problem(activation):
    stats = cn.estimate(*cn.tasks.xor().sample(200, 0), order=4, rank=2)
    return cn.mlp([2, 4, 3, 1], activation, 0, dtype=torch.float64), stats


def stepper(model, stats, truncation):
    def evaluate(_):
        return loss_of(Evaluation(model, stats, SquaredError(checked=True), truncation))

    return TorchTrainer(evaluate, list(model.parameters()), Descent(5, 1e-3, 0.0, "constant", None))


@pytest.mark.parametrize(("activation", "truncation"), CASES)
def test_a_step_reads_no_value(activation, truncation):
    model, stats = problem(activation)
    result, verdicts = stepper(model.to("meta"), stats, truncation).step(None, update=True)
    assert result.value.is_meta and verdicts.is_meta


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        if getattr(made, "is_meta", False) and made.dtype is torch.float64:
            raise TypeError("this device has no float64")
        return made


@pytest.mark.parametrize(
    "layer", [nn.LogSoftmax(1), nn.RMSNorm(4), nn.Dropout(), nn.GLU(), nn.ConstantPad1d(1, 2.0), nn.MaxPool1d(2)]
)
def test_a_device_without_float64(layer):
    model = nn.Sequential(nn.Linear(3, 4), layer).to("meta")
    with WithoutFloat64():
        out = cn.propagate(model, cn.noisy(torch.ones(1, 3), 0.1), 2)
    assert out.cov.is_meta and out.cov.dtype is torch.float32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("activation", "truncation"), CASES)
def test_cuda_agrees_with_the_cpu_and_never_waits(activation, truncation):
    model, stats = problem(activation)
    on_gpu = copy.deepcopy(model).cuda()
    losses = [torch.from_numpy(cn.fit(m, stats, 5, truncation=truncation).loss) for m in (model, on_gpu)]
    assert_close(losses[:1], losses[1:], 1e-4)
    trainer = stepper(on_gpu, stats, truncation)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(None, update=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
