"""Maxima, as trees of max(a, b) = b + relu(a - b)."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.frontend.aten.masks import activated, filled, is_infinite, offsets
from cumulantnet.runtime.frontend.aten.table import AtenCall, rule
from cumulantnet.runtime.frontend.graph import Index, Symbolic, VertexNode, apply_vertex, constant, joined
from cumulantnet.runtime.frontend.maps import Convolution
from cumulantnet.runtime.frontend.vertices import Activation
from cumulantnet.runtime.networks.activations import named_function

_RELU = named_function("relu")


def maximum(a: Any, b: Any, name: str) -> Symbolic:
    """Of a Symbolic and a Symbolic or a constant."""
    a, b = (a, b) if isinstance(a, Symbolic) else (b, a)
    other, shape = b if isinstance(b, Symbolic) else constant(b), np.broadcast_shapes(a.shape, getattr(b, "shape", ()))
    if offsets(a) is None and offsets(other) is None:
        larger: Symbolic = apply_vertex(Activation(_RELU, math.prod(shape), name=name), [a - b], shape) + b
        return larger
    both = joined([a.expand(shape), other.expand(shape)]).reshape([2, -1])
    return _masked_maximum(both, name).reshape(shape)


def _masked_maximum(both: Symbolic, name: str) -> Symbolic:
    """The sum starts from the higher of each pair, or a mask would swallow the digits of the other."""
    found = offsets(both)
    assert found is not None
    low, high = np.take_along_axis(both.positions, found.argsort(0, kind="stable"), 0)
    is_settled, is_constant = is_infinite(found).any(0), is_infinite(top := found.max(0))
    base = filled(both.take(high[~is_constant]), is_constant, constant(torch.from_numpy(top[is_constant])))
    if is_settled.all():
        return base
    gains = activated(both.take(low[~is_settled]) - both.take(high[~is_settled]), _RELU, name)
    return base + filled(gains, np.asarray(is_settled), constant(0.0, [int(is_settled.sum())]))


def minimum(a: Any, b: Any, name: str) -> Symbolic:
    return -maximum(-a, -b, name)


@rule("maximum", "fmax", "minimum", "fmin")
def _of_two(call: AtenCall, a: Any, b: Any) -> Symbolic:
    return (maximum if "max" in call.kind else minimum)(a, b, call.name)


@rule("amax", "max", "amin", "min")
def _along_axes(call: AtenCall, x: Symbolic, dim: int | Sequence[int] = (), keepdim: bool = False) -> Symbolic:
    axes = [dim] if isinstance(dim, int) else list(dim) or list(range(len(x.shape)))
    windows = np.moveaxis(x.positions, axes, range(len(axes))).reshape(-1, math.prod(call.shape))
    result = _tournament(x, windows, call.name) if "max" in call.kind else -_tournament(-x, windows, call.name)
    return result.reshape(call.shape)


def _tournament(x: Symbolic, windows: Index, name: str) -> Symbolic:
    """The maximum over the first axis of some positions."""
    candidates, level = x.take(windows), 0
    while (pairs := candidates.shape[0] // 2) > 0:
        level += 1
        winners = maximum(candidates[:pairs], candidates[pairs : 2 * pairs], f"{name}, level {level}")
        candidates = joined([winners, candidates[2 * pairs :]]).reshape([-1, *candidates.shape[1:]])
    return candidates[0]


def _before_rising(pool: Callable[..., Symbolic]) -> Callable[..., Symbolic]:
    """A maximum commutes with a rising activation. Before it, the units are nearer to Gaussian, and after, fewer."""

    @functools.wraps(pool)
    def reordered(call: AtenCall, x: Symbolic, *settings: Any) -> Symbolic:
        node = x.node
        vertex = node.vertex if isinstance(node, VertexNode) else None
        if not isinstance(vertex, Activation) or not vertex.function.rises or vertex.bypass:
            return pool(call, x, False, *settings)
        pooled = pool(call, Symbolic(node.inputs[0], x.shape), vertex.function == _RELU, *settings)
        return activated(pooled, vertex.function, vertex.name)

    return reordered


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
@_before_rising
def _max_pool(
    call: AtenCall,
    x: Symbolic,
    is_rectified: bool,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Symbolic:
    axes = 2 if "2d" in call.kind else 3
    settings = [np.broadcast_to(sizes, axes).tolist() for sizes in (kernel, stride or kernel, padding, dilation)]
    sides = list(zip(x.shape[-axes:], call.shape[-axes:], *settings, strict=True))
    fits = all((n + 2 * pad - gap * (k - 1) - 1) // step + 1 == m for n, m, k, step, pad, gap in sides)
    is_plain = axes == 2 and fits and offsets(x) is None
    if is_plain and (is_rectified or not any(padding)):  # padded zeros cannot win before a ReLU
        pool = _ImagePool(x, call.name)
        for axis in (1, 0):
            pool.along(axis, *sides[axis][2:])
        return pool.result(call.shape)
    windows = []
    for size, count, taps, step, pad, gap in sides:
        places = step * np.arange(count) - pad + gap * np.arange(taps)[:, None]
        inside = (places >= 0) & (places < size)
        windows.append(np.where(inside, places, places[inside.argmax(0), np.arange(count)]))
    return _by_windows(call, x, windows)


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
@_before_rising
def _adaptive_max_pool(call: AtenCall, x: Symbolic, is_rectified: bool, sizes: Sequence[int]) -> Symbolic:
    windows = []
    for size, count in zip(x.shape[-len(sizes) :], sizes, strict=True):
        starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
        windows.append(np.minimum(starts + np.arange((ends - starts).max())[:, None], ends - 1))
    return _by_windows(call, x, windows)


def _by_windows(call: AtenCall, x: Symbolic, windows: list[Index]) -> Symbolic:
    """Pool the last axes in turn. For each, `windows` holds (taps, outputs) places; short windows repeat one."""
    for axis, places in enumerate(windows, len(x.shape) - len(windows)):
        name = f"{call.name}, axis {axis}"
        x = _tournament(x, np.moveaxis(np.take(x.positions, places, axis), axis, 0), name)
    return x


class _ImagePool:
    """Each level is a convolution that gives the channels [a - b, b], then a ReLU that passes the b channels.

    The image holds blocks of channels, and each candidate for the maximum is a sum of blocks.
    """

    def __init__(self, x: Symbolic, name: str) -> None:
        height, width = x.shape[-2:]
        self._channels, self._name, self._level = x.size // (height * width), name, 0
        self._image = x.reshape([self._channels, height, width])
        self._winner = torch.ones(1, device="cpu")

    def along(self, axis: int, taps: int, stride: int, padding: int, dilation: int) -> None:
        while taps > 2 and taps % 2 == stride % 2 == 0 and dilation == 1:
            self._pool(axis, 2, 2, padding, 1)
            taps, stride, padding = taps // 2, stride // 2, 0
        if (taps, stride, padding) != (1, 1, 0):
            self._pool(axis, taps, stride, padding, dilation)

    def result(self, shape: Sequence[int]) -> Symbolic:
        return self._convolved(self._winner[None, :, None, None]).reshape(shape)

    def _pool(self, axis: int, taps: int, stride: int, padding: int, dilation: int) -> None:
        def pair(own: int, other: int) -> tuple[int, int]:
            return (other, own) if axis else (own, other)

        # (candidates, blocks, kernel height, kernel width)
        candidates = (_eye(taps)[:, None] * self._winner[:, None]).reshape(taps, -1, *pair(taps, 1))
        geometry: tuple[tuple[int, int], ...] = pair(stride, 1), pair(padding, 0), pair(dilation, 1)
        if taps == 1:
            self._image, self._winner = self._convolved(candidates, *geometry), torch.ones(1, device="cpu")
            return
        while (pairs := len(candidates) // 2) > 0:
            blocks = torch.cat([candidates[:pairs] - candidates[pairs : 2 * pairs], candidates[pairs:]])
            image, self._level = self._convolved(blocks, *geometry), self._level + 1
            passed = image.size // len(blocks) * (len(blocks) - pairs)
            relu = Activation(_RELU, image.size - passed, bypass=passed, name=f"{self._name}, level {self._level}")
            self._image = apply_vertex(relu, [image], image.shape)
            sums = _eye(len(blocks))[pairs:]
            sums[:pairs, :pairs] = _eye(pairs)
            candidates, geometry = sums[:, :, None, None], ()
        self._winner = candidates.flatten()

    def _convolved(self, blocks: Tensor, *geometry: Any) -> Symbolic:
        weight = torch.kron(blocks.contiguous(), _eye(self._channels)[:, :, None, None])
        channels, height, width = self._image.shape
        convolution = Convolution(weight, (channels, height, width), *geometry)
        return self._image.mapped(convolution, convolution.output_shape)


def _eye(size: int) -> Tensor:
    return torch.eye(size, device="cpu")
