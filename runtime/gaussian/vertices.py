"""Dressed vertices: Gaussian averages of the derivatives of an activation and of its powers.

There are two routes. The array route is `_support/gaussian_*.py`, which generated modules carry too. The launches do
the same work in numba's loops, and leave what is unusual to the array route.
"""

import functools

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.named_activations import is_familiar
from cumulantnet._support.gaussian_averages import VertexError
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.gaussian_vertices import Request
from cumulantnet._support.torch_vertices import Vertices as Vertices
from cumulantnet._support.torch_vertices import dress_tensors, tensor_vertices
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.networks.activations import ActivationFunction, named_function


def gaussian_vertices(
    function: ActivationFunction,
    mean: Tensor,
    cov: Tensor,
    *,
    kept: int = 0,
    powers: int,
    legs: int,
    series_powers: int,
    terms: int | None = None,
    compiled: bool = False,
) -> Vertices:
    """The vertices for `mean` (g, m) and `cov` (g, m, m). The last `kept` units have the identity for phi.

    `terms` fixes the length of the series, for a caller that answers for its accuracy.
    With `compiled`, the launches give the same numbers sooner on the CPU. Without it numba is never imported.
    """
    request = request_for(function, mean.shape[1], kept, (powers, legs, series_powers), terms)
    try:
        if compiled and mean.is_cpu and not function.segments:
            from cumulantnet.runtime.gaussian.launches.vertices import dress_by_launches

            return tensor_vertices(request, mean, cov, functools.partial(dress_by_launches, function))
        return tensor_vertices(request, mean, cov, dress_tensors)
    except VertexError as error:
        raise CumulantNetError(f"{function.name}: {error}") from None


@functools.lru_cache(maxsize=256)
def request_for(
    function: ActivationFunction, width: int, bypass: int, counts: tuple[int, int, int], terms: int | None = None
) -> Request:
    segments = [*(function.segments or [(function, width - bypass)]), (named_function("polynomial", 0, 1), bypass)]
    runs = tuple((integrand_of(part), units) for part, units in segments if units)
    return Request(runs, *counts, terms=terms, reserve=_reserve)


@functools.lru_cache(maxsize=64)
def integrand_of(function: ActivationFunction) -> Integrand:
    is_known = function.wrapped is None and is_familiar(function.parameters)
    phi, slope, coefficients = torch.no_grad()(function.__call__), function.slope, function.coefficients
    return Integrand(torch, phi, function.kinks, slope=slope, coefficients=coefficients, is_familiar=is_known)


def _reserve(nbytes: int, what: str) -> None:
    require_memory(nbytes, what, "Use fewer units or groups.")
