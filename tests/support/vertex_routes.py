"""Vertices by each route, and the covariance that a kernel would make of them."""

from unittest import mock

import torch

from cumulantnet.runtime.gaussian import vertices
from cumulantnet.runtime.networks.activations import activation_function

ROUTES = ["compiled", "host", "device"]


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def compute(module, mean, cov, powers=4, legs=6, series_powers=2, kept=0, route="compiled"):
    """The routes of other devices, with float64 and without, run on the CPU too."""
    extent = {"kept": kept, "powers": powers, "legs": legs, "series_powers": series_powers}
    with (
        mock.patch.object(vertices, "_on_host", lambda like: like.is_cpu and "device" not in route),
        mock.patch.object(vertices, "_has_float64", lambda like: route != "float32 device"),
    ):
        return vertices.gaussian_vertices(
            activation_function(module), mean, cov, compiled=route == "compiled", **extent
        )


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
