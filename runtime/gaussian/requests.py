"""An activation as both routes take it: what to integrate, and which averages are wanted."""

import functools
from collections.abc import Callable

import torch

from cumulantnet._base.named_activations import is_familiar
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.gaussian_series import SERIES_TOLERANCE
from cumulantnet._support.gaussian_vertices import Request
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.networks.activations import ActivationFunction, named_function


@functools.lru_cache(maxsize=256)
def request_for(
    function: ActivationFunction,
    width: int,
    bypass: int,
    counts: tuple[int, int, int],
    terms: int | None = None,
    tolerance: float = SERIES_TOLERANCE,
) -> Request:
    segments = [*(function.segments or [(function, width - bypass)]), (named_function("polynomial", 0, 1), bypass)]
    runs = tuple((integrand_of(part), units) for part, units in segments if units)
    return Request(runs, *counts, terms=terms, tolerance=tolerance, reserve=_reserve)


@functools.lru_cache(maxsize=64)
def integrand_of(function: ActivationFunction) -> Integrand:
    return integrand_with(function, torch.no_grad()(function.__call__))


def integrand_with(function: ActivationFunction, phi: Callable[[torch.Tensor], torch.Tensor]) -> Integrand:
    """`phi` evaluates the function, with gradients or without."""
    is_known = function.wrapped is None and is_familiar(function.parameters)
    slope, coefficients = function.slope, function.coefficients
    return Integrand(torch, phi, function.kinks, slope=slope, coefficients=coefficients, is_familiar=is_known)


def _reserve(nbytes: int, what: str) -> None:
    require_memory(nbytes, what, "Use fewer units or groups.")
