"""Random networks of four hidden layers, their Monte Carlo reference, and the peer mlp_kprop on the same weights."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import cumulantnet as cn
from cumulantnet._base.files import cache_folder, replacing

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}
HAS_PEER = importlib.util.find_spec("mlp_kprop") is not None
# Enough to resolve the errors at each width.
REFERENCE_SAMPLES = {16: 8_000_000, 64: 8_000_000, 256: 30_000_000}
Moments = tuple[Tensor, Tensor]


def weight_variances(activation: str) -> list[float]:
    """He's rule: each pre-activation keeps a second moment near 1."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(200)
    power = weights @ ACTIVATIONS[activation]()(torch.from_numpy(nodes)).numpy() ** 2 / weights.sum()
    return [1.0] + [1 / float(power)] * 4


def random_network(activation: str, width: int, seed: int) -> nn.Sequential:
    model = cn.mlp([width] * 6, ACTIVATIONS[activation](), seed, weight_std=1.0, bias_std=0.1, dtype=torch.float64)
    for linear, variance in zip(model.requires_grad_(False)[::2], weight_variances(activation), strict=True):
        linear.weight *= variance**0.5
    return model


def standard_input(width: int) -> cn.Cumulants:
    return cn.Cumulants(torch.zeros(width, dtype=torch.float64), torch.eye(width, dtype=torch.float64))


def reference(activation: str, width: int, seed: int) -> Moments:
    """The output's mean and covariance from float32 samples summed in float64. Kept in the cache folder."""
    count, chunk = REFERENCE_SAMPLES[width], 2000
    path = cache_folder() / "references" / f"{activation}-{width}-{seed}-{count}.safetensors"
    model = random_network(activation, width, seed)
    if not path.exists():
        layers = [(linear.weight.T.float().numpy().copy(), linear.bias.float()) for linear in model[:-1:2]]
        generator = torch.Generator().manual_seed(seed + 1000)
        first, second = np.zeros(width), np.zeros((width, width))
        for _ in range(count // chunk):
            y = torch.randn(chunk, width, generator=generator).numpy()
            for weight, bias in layers:
                y = model[1](torch.from_numpy(y @ weight).add_(bias)).numpy()
            first += np.ones(chunk, np.float32) @ y
            second += y.T @ y
        with replacing(path) as scratch:
            save_file({"first": torch.from_numpy(first / count), "second": torch.from_numpy(second / count)}, scratch)
    sums, last = load_file(path), model[-1]
    return last(sums["first"]), last.weight @ (sums["second"] - sums["first"].outer(sums["first"])) @ last.weight.T


def errors(found: Moments, true: Moments) -> tuple[float, float]:
    """The root mean square error of the mean in output standard deviations, and the covariance's relative error."""
    mean_error = (found[0] - true[0]).norm() / true[1].trace().sqrt()
    return float(mean_error), float((found[1] - true[1]).norm() / true[1].norm())


def ours(model: nn.Sequential, truncation: Any) -> Callable[[], Moments]:
    x = standard_input(model[0].in_features)

    def run() -> Moments:
        out = cn.propagate(model, x, truncation, "numba", allow_invalid=True)
        return out.mean, out.cov

    return run


def peer(model: nn.Sequential, activation: str, variances: list[float] | None = None) -> Callable[[], Moments]:
    """mlp_kprop at order 3, factored, with its defaults. `variances` are those that the weights were drawn with."""
    from mlp_kprop.kprop_harmonic import mlp_kprop
    from mlp_kprop.mlp import MLP

    width, dtype, linears = model[0].in_features, model[0].weight.dtype, model[::2]
    bias_variance = 0.0 if model[0].bias is None else 0.01
    theirs = MLP(hidden_dim=width, num_layers=len(linears), nonlin=activation, b_var=bias_variance)
    for mine, its in zip(linears, theirs.to(dtype).requires_grad_(False).Ws, strict=True):
        its.load_state_dict(mine.state_dict())
    theirs.init_scale = variances or weight_variances(activation)
    x = {order: cumulant.to(dtype) for order, cumulant in enumerate(standard_input(width), 1)}

    def run() -> Moments:
        # It makes some tensors in the default dtype.
        default = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            out = mlp_kprop(theirs, x, k_max=3, factor=True, output_d_max=2)
        finally:
            torch.set_default_dtype(default)
        return out[1].to_tensor(), out[2].to_tensor()

    return run
