"""`critical`: the initialisation at which neither an input's size nor the distance between two grows with depth."""

import itertools
import math
from dataclasses import dataclass

import torch
from scipy.optimize import brentq
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._support.ensemble_chain import RandomLayer
from cumulantnet._support.ensemble_edges import SingleInputs
from cumulantnet._support.gaussian_averages import VertexError
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet.runtime.ensembles.architecture import activation_of
from cumulantnet.runtime.frontend.layers import layer_name
from cumulantnet.runtime.networks.models import named_activation

_DECADES, _NEAR_ZERO = range(-8, 5), 1e-24
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Critical:
    """`variance` is the fixed point of a unit's variance. Where every one is, as for ReLU, it is 1 and `is_free`."""

    weight_std: float
    bias_std: float
    variance: float
    is_free: bool = False


def critical(activation: nn.Module | str) -> Critical:
    """The scales for `mlp` at which both susceptibilities are 1 at a fixed point K that inputs approach.

    They are C_W d<phi^2>/dK and C_W <phi'^2>. An activation without such a point is refused, with the reason.
    """
    module = named_activation(activation) if isinstance(activation, str) else activation
    if not isinstance(module, nn.Module):
        raise CumulantNetError(f"the activation must be a module or a name such as tanh, not {activation!r}")
    function = activation_of([(layer_name("", module), module)])
    try:
        with torch.no_grad():
            return _critical(function)
    except (VertexError, CumulantNetError) as error:
        name = activation if isinstance(activation, str) else module._get_name()
        raise CumulantNetError(f"{name} has no critical initialisation: {error}") from None


def _single(function: Integrand, variances: list[float]) -> SingleInputs:
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return SingleInputs(one.new_tensor(variances), [RandomLayer(function, 1, one, one)])


def _imbalance(single: SingleInputs) -> Tensor:
    """The ratio of the two susceptibilities, less 1."""
    return single.average((2, 0), 2) / (2 * single.variance * single.average((0, 2), 0)) - 1


def _point(function: Integrand, variance: float) -> tuple[float, float]:
    """C_W and C_b."""
    single = _single(function, [variance])
    gain = float(1 / single.average((0, 2), 0))
    return gain, variance - gain * float(single.average((2, 0), 0))


def _critical(function: Integrand) -> Critical:
    one = _single(function, [0.25, 1.0])
    if not (one.average((0, 1), 0) * one.scale).allclose(one.average((1, 0), 1), _ROUNDING, _ROUNDING):
        raise CumulantNetError("it jumps, so two close inputs part at any scale")
    scan: list[tuple[float, float]] = []
    for decade in _DECADES:
        variances = [10 ** (decade + step / 8) for step in range(8)]
        try:
            scan += zip(variances, _imbalance(_single(function, variances)).tolist(), strict=True)
        except VertexError:  # it grows too fast to be averaged from here on
            break
    clear = [(variance, value) for variance, value in scan if _ROUNDING < abs(value) < math.inf]
    gain, bias = _point(function, _NEAR_ZERO)
    is_zero_fixed = gain < 1 / _ROUNDING**2 and abs(bias) < _ROUNDING * _NEAR_ZERO
    if is_zero_fixed and (not clear or clear[0][1] < 0):
        return Critical(math.sqrt(gain), 0.0, float(not clear), not clear)
    needed = None
    for (low, before), (high, after) in itertools.pairwise(clear):
        if before * after < 0:
            variance = brentq(lambda k: float(_imbalance(_single(function, [k]))), low, high, xtol=1e-13 * low)
            gain, needed = _point(function, variance)
            if needed >= 0:
                return Critical(math.sqrt(gain), math.sqrt(needed), variance)
    if needed is not None:
        raise CumulantNetError(f"its susceptibilities agree only where the biases would need the variance {needed:.3g}")
    at_zero = "the one at zero repels" if is_zero_fixed else "at zero it does not pass through the origin with a slope"
    raise CumulantNetError(f"its two susceptibilities agree at no positive variance, and {at_zero}")
