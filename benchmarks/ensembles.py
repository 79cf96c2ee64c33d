"""Averages over weights: `python -m benchmarks.ensembles convergence|speed|many|peer`.

`peer` needs NEURAL_TANGENTS_PYTHON, an interpreter that has neural-tangents. Run it on one core, as with taskset.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import cumulantnet as cn
from benchmarks.timing import peak_bytes

PEER = """
import sys, time
from unittest.mock import MagicMock
sys.modules.update(dict.fromkeys(("tensorflow", "tf2jax", "jax.experimental.jax2tf"), MagicMock()))
import jax, numpy as np
jax.config.update("jax_enable_x64", True)
from neural_tangents import stax
name, path, rows = sys.argv[1:]
layer = {"relu": stax.Relu, "gelu": stax.Gelu, "erf": stax.Erf, "sin": stax.Sin}.get(name)
layer = layer() if layer else stax.ElementwiseNumerical(jax.numpy.tanh, 25)
dense, x = stax.Dense(1, 1.4, 0.3), np.load(path)
kernels = jax.jit(stax.serial(*[dense, layer] * 5, dense)[2], static_argnames="get")
blocks, times = np.split(x, len(x) // int(rows)), []
jax.block_until_ready(kernels(blocks[0], None if len(blocks) == 1 else x, get=("nngp", "ntk")))
for _ in range(3 if len(blocks) == 1 else 1):
    start = time.process_time()
    found = jax.block_until_ready([kernels(b, None if len(blocks) == 1 else x, get=("nngp", "ntk")) for b in blocks])
    times.append(time.process_time() - start)
np.save(path, np.concatenate([np.stack(each) for each in found], 1))
print(min(times))
"""


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def rows(count, width=32):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def sampled(widths, activation, x, count, generator, with_tangents=False, scales=(1.4, 0.3)):
    """The empirical kernels of real networks, and their tangent kernels."""
    y, ys, zs = x.expand(count, -1, -1), [], []
    for a, b in itertools.pairwise(widths):
        ys.append(scales[0] / a**0.5 * y)
        weight, bias = (torch.randn(count, n, b, generator=generator) for n in (a, 1))
        zs.append(torch.baddbmm(scales[1] * bias, ys[-1], weight).requires_grad_(with_tangents))
        y = activation(zs[-1])
    kernel = (ys[-1] @ ys[-1].mT + scales[1] ** 2).detach()
    if not with_tangents:
        return kernel, None
    slopes = torch.autograd.grad(zs[-1].sum(), zs)
    return kernel, sum((g @ g.mT) * (y @ y.mT + scales[1] ** 2) for g, y in zip(slopes, ys, strict=True)).detach()


def convergence(networks=4_000_000, batch=5000):
    """Each error in Frobenius norm, over three hidden layers of n, 2n and 3n/2 units."""
    x = rows(2, 2) * 0.8
    for activation in (nn.Tanh(), nn.ReLU()):
        for n in (4, 8, 16):
            widths, generator, parts = [2, n, 2 * n, 3 * n // 2, 1], torch.Generator().manual_seed(n), []
            for _ in range(networks // batch):
                kernel, tangent = sampled(widths, activation, x.float(), batch, generator, with_tangents=True)
                parts.append(torch.stack([kernel.mean(0), kernel.var(0), tangent.mean(0)]).double())
            truth, noise = torch.stack(parts).mean(0), torch.stack(parts).std(0) / len(parts) ** 0.5
            errors = []
            for order in range(4):
                e = cn.ensemble(cn.mlp(widths, activation), x, 1.4, 0.3, order)
                variance = torch.einsum("abab->ab", e.cumulant(2))
                errors.append(torch.stack([e.kernel, variance, e.ntk]) - truth)
            table = torch.stack([*errors, noise]).norm(dim=(2, 3)) / truth.norm(dim=(1, 2))
            for name, column in zip(("kernel", "variance", "ntk"), table.T.tolist(), strict=True):
                print(activation, n, name, "orders 0 to 3, then noise:", *(f"{value:.1e}" for value in column))


def speed():
    """Order 1 against sampling to its error, which orders 2 and 3 give on 40 of the inputs."""
    widths, x = [32, *[128] * 10, 1], rows(500)
    model = cn.mlp(widths, "tanh")
    for scales in ((1.0, 0.0), (1.4, 0.3)):
        cn.ensemble(model, x[:2], *scales, 1).kernel  # noqa: B018
        kernel, ours = timed(lambda scales=scales: cn.ensemble(model, x, *scales, 1).kernel)
        terms = cn.ensemble(model, x[:40], *scales, 3).kernel_terms
        error = float(terms[2:].sum(0).norm() / terms.sum(0).norm())
        generator = torch.Generator().manual_seed(0)
        draws = (sampled(widths, torch.tanh, x.float(), 1, generator, scales=scales)[0] for _ in range(400))
        kernels, seconds = timed(lambda draws=draws: torch.cat(list(draws)))
        spread = float(kernels[:, :40, :40].std(0).norm() / kernel[:40, :40].norm())
        needed = (spread / error) ** 2
        print(
            f"scales {scales}: {ours:.1f} s, error {error:.1e}; {needed:.1e} networks of {seconds / 400:.1e} s:",
            end=" ",
        )
        print(f"{needed * seconds / 400 / ours:,.0f} times as long")


def many():
    for activation, order in (("relu", 0), ("tanh", 1)):
        e, seconds = cn.ensemble(cn.mlp([32, 128, 128, 1], activation), rows(10_000), 1.4, 0.3, order), []
        peak = peak_bytes(lambda e=e, seconds=seconds: seconds.append(timed(lambda: e.kernel)[1]))
        print(f"{activation}, order {order}: {seconds[0]:.0f} s, {peak / 1e9:.1f} GB")


def peer():
    """Both kernels of 2,000 inputs through five layers. The peer's quadrature takes 20 rows at a time, to fit."""
    x, path = rows(2000), Path(tempfile.mkdtemp()) / "array.npy"
    for name in sys.argv[2:] or ("relu", "gelu", "erf", "sin", "tanh"):
        model = cn.mlp([32, *[128] * 5, 1], name)

        def both(model=model):
            e = cn.ensemble(model, x, 1.4, 0.3, order=0)
            return e.kernel, e.ntk

        found, ours = min((timed(both) for _ in range(3)), key=lambda each: each[1])
        np.save(path, x)
        command = [os.environ["NEURAL_TANGENTS_PYTHON"], "-c", PEER, name, path, "20" if name == "tanh" else "2000"]
        theirs = float(subprocess.check_output(command))
        gap = (torch.stack(found) - torch.from_numpy(np.load(path))).abs()
        print(f"{name}: {ours:.2f} s, the peer {theirs / ours:.2f} times that; largest differences", end=" ")
        print(f"{gap[0].max():.0e}; ntk {gap[1].triu(1).max():.0e}, on its diagonal {gap[1].diag().max():.0e}")


if __name__ == "__main__":
    {"convergence": convergence, "speed": speed, "many": many, "peer": peer}[sys.argv[1]]()
