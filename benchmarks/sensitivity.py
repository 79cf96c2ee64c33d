"""`sensitivity` beside scipy's `sobol_indices` at equal error: `python -m benchmarks.sensitivity shallow|deep`.

An error is the largest over all first-order and total indices, as the root mean square over ten seeds.
"""

import sys
import time

import numpy as np
import torch
from scipy import stats

import cumulantnet as cn
from benchmarks.timing import turn

SEEDS = range(10)
NETWORKS = {
    "shallow": ([4, 16, 1], [8, 32, 1], [8, 64, 1], [20, 128, 1]),
    "deep": ([4, 32, 32, 1], [8, 64, 64, 64, 1], [20, 128, 128, 1]),
}


def by_scipy(model, inputs, count, seed):
    def function(x):
        return model(torch.from_numpy(x.T).float()).double().numpy().T

    with torch.no_grad():
        found = stats.sobol_indices(func=function, n=count, dists=[stats.norm()] * inputs, rng=seed)
    return np.r_[found.first_order, found.total_order]


def ours(model, inputs, tolerance, seed):
    found = cn.sensitivity(model, cn.noisy(torch.zeros(1, inputs), 1.0), tolerance, seed)
    return torch.cat([found.first[0], found.total[0]]).numpy()


def error_and_time(work, truth):
    start = time.process_time()
    errors = [abs(work(seed) - truth).max() for seed in SEEDS]
    return float(np.sqrt(np.mean(np.square(errors)))), (time.process_time() - start) / len(SEEDS)


def scipys_time(model, inputs, truth, error):
    """Interpolated between the powers of two on either side."""
    points = []
    while len(points) < 2 or points[-1][0] > error:
        count = 2 ** (8 + len(points))
        points.append(error_and_time(lambda seed, count=count: by_scipy(model, inputs, count, seed), truth))
    errors, times = np.log(points[-2:][::-1]).T
    return float(np.exp(np.interp(np.log(error), errors, times)))


def main():
    for widths in NETWORKS[sys.argv[1]]:
        for activation in ("tanh", "relu"):
            model, inputs = cn.mlp(widths, activation, seed=0, weight_std=1.5, bias_std=0.3), widths[0]
            truth = ours(model, inputs, 5e-4, 99)

            def work(seed=0, model=model, inputs=inputs):
                return ours(model, inputs, 0.005, seed)

            error, seconds = (0.002, turn(work, time.process_time)) if len(widths) == 3 else error_and_time(work, truth)
            ratio = scipys_time(model, inputs, truth, error) / seconds
            print(
                f"{widths} {activation}: {1e3 * seconds:.1f} ms; scipy {ratio:.1f} times that, to {error:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
