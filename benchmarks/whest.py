"""The networks of `depth` in the harness of whestbench, if it is installed: `python -m benchmarks.whest`."""

import argparse
import warnings
from typing import Any

import flopscope.numpy as fnp
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from whestbench import MLP, BaseEstimator
from whestbench.scoring import ContestData, ContestSpec, evaluate_estimator

import cumulantnet as cn
from benchmarks.deep_networks import deep_network, reference_halves
from benchmarks.depth import CASES

aten = torch.ops.aten
_BUDGET = 2**41
# What flopscope is asked to do in place of each operation. It has no triangular solver.
_TWINS = {
    aten.mm: fnp.matmul,
    aten.bmm: fnp.matmul,
    aten.addmm: lambda plus, a, b: plus + fnp.matmul(a, b),
    aten.baddbmm: lambda plus, a, b: plus + fnp.matmul(a, b),
    aten.linalg_cholesky_ex: fnp.linalg.cholesky,
    aten.linalg_solve_triangular: fnp.linalg.solve,
}


class Metered(TorchDispatchMode):
    """flopscope sees only its own arrays, so it repeats each of torch's operations.

    One without a twin, be it a copy, counts as a sum over all that it reads, or over what it writes if that is more.
    """

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = function(*args, **(kwargs or {})), [x for x in args if isinstance(x, Tensor)]
        if twin := _TWINS.get(function.overloadpacket):
            twin(*(fnp.asarray(x.numpy()) for x in given))
        elif not function.is_view:
            written = result.numel() if isinstance(result, Tensor) else 0
            fnp.sum(np.broadcast_to(np.float32(0), 1 + max(written, sum(x.numel() for x in given))))
        return result


class OrderThree(BaseEstimator):
    def predict(self, mlp: MLP, budget: int) -> Any:
        """Only the last layer's mean is scored, so the others stay zero."""
        model = nn.Sequential()
        for weight in mlp.weights:
            model.extend([nn.Linear(mlp.width, mlp.width, bias=False).requires_grad_(False), nn.ReLU()])
            model[-2].weight.copy_(torch.from_numpy(np.asarray(weight)).T)
        x, means = cn.Cumulants(torch.zeros(mlp.width), torch.eye(mlp.width)), torch.zeros(mlp.depth, mlp.width)
        with Metered():
            means[-1] = cn.propagate(model, x, cn.Truncation(3, wide=True), "torch", order=1, allow_invalid=True).mean
        return fnp.asarray(means.numpy())


def report(width: int, depth: int, chunks: int) -> str:
    """The harness would also limit the time spent outside flopscope, which here is all of ours."""
    spec = ContestSpec(width, depth, 1, _BUDGET, 1, wall_time_limit_s=None, residual_wall_time_limit_s=None)
    mlp = MLP(width, depth, [fnp.asarray(linear.weight.T.numpy()) for linear in deep_network(width, depth, 0)[::2]])
    halves, targets = reference_halves(width, depth, 0, chunks), torch.zeros(depth, width)
    targets[-1] = halves.mean(0)
    data = ContestData(spec, [mlp], [fnp.asarray(targets.numpy())], [fnp.asarray(targets[-1].numpy())], [1.0])
    (score,) = evaluate_estimator(OrderThree(), data, fail_fast=True)["per_mlp"]
    noise = float(halves.diff(dim=0).square().mean()) / 4
    error = f"squared error {score['final_layer_mse']:.3g}, of which the reference has {noise:.2g}"
    return f"Width {width}, depth {depth}: {score['flops_used']:.3g} operations, {error}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    for case in CASES:
        print(report(case.width, case.depth, case.chunks), flush=True)


if __name__ == "__main__":
    main()
