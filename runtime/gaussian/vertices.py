"""Dressed vertices: Gaussian averages of the derivatives of an activation and of its powers.

There are two routes. The array route is `_support/gaussian_*.py`, which generated modules carry too. The launches do
the same work in numba's loops, and leave what is unusual to the array route.
"""

import functools

from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._support.gaussian_averages import VertexError
from cumulantnet._support.gaussian_series import SERIES_TOLERANCE
from cumulantnet._support.torch_vertices import Vertices as Vertices
from cumulantnet._support.torch_vertices import dress_tensors, tensor_vertices
from cumulantnet.runtime.gaussian.requests import request_for
from cumulantnet.runtime.networks.activations import ActivationFunction


def gaussian_vertices(
    function: ActivationFunction,
    mean: Tensor,
    cov: Tensor,
    *,
    bypass: int = 0,
    powers: int,
    legs: int,
    series_powers: int,
    terms: int | None = None,
    tolerance: float = SERIES_TOLERANCE,
    compiled: bool = False,
) -> Vertices:
    """The vertices for `mean` (g, m) and `cov` (g, m, m). The last `bypass` units have the identity for phi.

    `terms` fixes the length of the series, for a caller that answers for its accuracy.
    With `compiled`, the launches give the same numbers sooner on the CPU. Without it numba is never imported.
    """
    request = request_for(function, mean.shape[1], bypass, (powers, legs, series_powers), terms, tolerance)
    try:
        if compiled and mean.is_cpu and not function.segments:
            from cumulantnet.runtime.gaussian.launches.vertices import dress_by_launches

            return tensor_vertices(request, mean, cov, functools.partial(dress_by_launches, function))
        return tensor_vertices(request, mean, cov, dress_tensors)
    except VertexError as error:
        raise CumulantNetError(f"{function.name}: {error}") from None
