"""Vertices by each route, and the covariance that a kernel would make of them."""

import contextlib
from unittest import mock

import torch

from cumulantnet._support.gaussian_vertices import dress
from cumulantnet.runtime.gaussian import vertices
from cumulantnet.runtime.networks.activations import ActivationFunction, activation_function

# "device" is the array route as a GPU takes it, with the covariance in torch.
ROUTES = ["launches", "arrays", "device"]


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def _as_on_a_device(request, mean, cov):
    return dress(request, torch, mean.numpy(force=True), cov.detach())


def compute(module, mean, cov, powers=4, legs=6, series_powers=2, bypass=0, route="launches"):
    function = module if isinstance(module, ActivationFunction) else activation_function(module)
    extent = {"bypass": bypass, "powers": powers, "legs": legs, "series_powers": series_powers}
    with (
        mock.patch.object(vertices, "dress_tensors", _as_on_a_device) if route == "device" else contextlib.nullcontext()
    ):
        return vertices.gaussian_vertices(function, mean, cov, compiled=route == "launches", **extent)


def summed_edge(result, cov, a=0, b=0):
    rho = cov * result.inverse_std[:, :, None] * result.inverse_std[:, None, :]
    total = torch.zeros_like(cov)
    for j in reversed(range(result.hermite.shape[2])):
        total = (total + result.hermite[a, :, j, :, None] * result.hermite[b, :, j, None, :]) * rho
    return total if a or b or result.correction is None else total + result.correction


def covariance(result, cov):
    diagonal = torch.eye(cov.shape[-1], dtype=torch.bool)
    variance = result.values[1, 0] - result.values[0, 0] ** 2
    return torch.where(diagonal, torch.diag_embed(variance), summed_edge(result, cov))
