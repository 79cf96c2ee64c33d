"""Order 2 on trained public networks, beside sampling and the peers: `python -m benchmarks.public_networks`."""

import argparse
import importlib.util
import itertools
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

import cumulantnet as cn
from benchmarks.public_cases import Case, Moments, convolutional_cases, dense_cases
from benchmarks.random_networks import errors
from benchmarks.timing import interleaved, peak_bytes
from cumulantnet.runtime.frontend.maps import Affine, Convolution, Operator, Rearrangement
from cumulantnet.runtime.frontend.network import Activation, read_network

Method = Callable[[], Moments]
_BATCH, _SAMPLING_SEEDS = 250, 5


def ours(case: Case) -> Method:
    def run() -> Moments:
        out = cn.propagate(case.model, case.noisy, 2, "numba")
        return out.mean[0], out.cov[0]

    return run


def linearised(case: Case) -> Method:
    def run() -> Moments:
        jacobian = torch.autograd.functional.jacobian(lambda x: case.model(x).flatten(), case.point).flatten(1)
        return case.model(case.point).flatten(), case.std**2 * jacobian @ jacobian.T

    return run


def distprop(case: Case) -> Method | None:
    if not importlib.util.find_spec("distprop"):
        return None
    from distprop import SDP

    wrapped = SDP(case.model, case.std, case.model(case.point).numel(), create_graph=False)

    def run() -> Moments:
        mean, cov = wrapped(case.point.clone())
        return mean.detach()[0], cov[0]

    return run


def torch_adf(case: Case) -> Method | None:
    """In its default mode, which carries variances. It has linear layers, convolutions and ReLU, in a plain chain."""
    if not importlib.util.find_spec("torchadf"):
        return None
    from torchadf.nn import functional as adf

    operations = read_network(case.model, case.point.numel())
    if not all(isinstance(v, Activation) and v.function.name == "relu" and not v.bypass for v in operations[1::2]):
        return None

    def mapped(step: Affine | Operator, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        if isinstance(step, Affine):
            return adf.linear(mean, variance, step.weight, step.bias)
        for part in step.parts:
            if isinstance(part, Rearrangement):
                mean, variance = part(mean), part(variance.sqrt()).square()
            else:
                assert isinstance(part, Convolution)
                images = (moment.reshape(1, *part.shape) for moment in (mean, variance))
                mean, variance = (
                    m.flatten(1) for m in adf.conv2d(*images, part.weight, None, part.stride, part.padding)
                )
        return mean + step.bias, variance

    def run() -> Moments:
        state = case.point.flatten(1), torch.full((1, case.point.numel()), case.std**2)
        for step in operations:
            state = adf.relu(*state) if isinstance(step, Activation) else mapped(step, *state)
        return state[0][0], state[1][0].diag()

    return run


def _cell(found: Moments, true: Moments) -> str:
    return "{:.2g} / {:.2g}".format(*errors(found, true))


def row(case: Case, seconds: float) -> list[str]:
    true, batch = case.reference(), case.point.expand(_BATCH, *case.point.shape[1:]).contiguous()
    methods = [ours(case), linearised(case), distprop(case), torch_adf(case)]
    sides = [lambda: case.model(batch), lambda: case.antithetic(_BATCH, 0), *filter(None, methods)]
    forward, sampling, *times = interleaved(sides, seconds, time.process_time)
    count, timed = int(_BATCH * times[0] / sampling), iter(times)
    cells = [f"{_cell(run(), true)} in {_BATCH * next(timed) / forward:,.0f}" if run else "" for run in methods]
    sampled = zip(*(errors(case.antithetic(count, seed), true) for seed in range(_SAMPLING_SEEDS)), strict=True)
    mean, cov = (statistics.fmean(error**2 for error in part) ** 0.5 for part in sampled)
    peak = f"{1e3 * times[0]:.0f} ms, {peak_bytes(methods[0]) / 1e6:.0f} MB"
    return [case.name, cells[0], peak, f"{mean:.2g} / {cov:.2g}", *cells[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each case")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    print("| Network | Order 2 | Its time and memory | Sampling for as long | Linearised | distprop | torch-adf |")
    for case in itertools.chain(convolutional_cases(), dense_cases()):
        if arguments.only in case.name:
            print(f"| {' | '.join(row(case, arguments.seconds))} |", flush=True)


if __name__ == "__main__":
    main()
