"""ONNX's operators on images: convolutions, pooling, padding and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet.runtime.base.memory import require_memory

Sizes = Sequence[int] | None
_TIE = 1e-6  # onnxruntime takes a coordinate so near the middle of two entries to be on it


def numbers(given: Any) -> Any:
    """A setting as Python's numbers. Later versions of ONNX pass as tensors what earlier ones gave as attributes."""
    return given.tolist() if isinstance(given, Tensor) else given


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not supported")


class _Windows:
    def __init__(
        self,
        x: Tensor,
        kernel_shape: Sequence[int],
        strides: Sizes = None,
        dilations: Sizes = None,
        pads: Sizes = None,
        auto_pad: str = "NOTSET",
        is_transposed: bool = False,
    ) -> None:
        self.axes, self.sizes, self.kernel = x.ndim - 2, x.shape[2:], list(kernel_shape)
        self.strides, self.dilations = list(strides or [1] * self.axes), list(dilations or [1] * self.axes)
        self.spans = [gap * (taps - 1) + 1 for taps, gap in zip(self.kernel, self.dilations, strict=True)]
        pads = list(pads or [0] * 2 * self.axes)
        self.before, self.after, self._auto_pad = pads[: self.axes], pads[self.axes :], auto_pad
        if auto_pad.startswith("SAME"):
            sides = zip(self.sizes, self.strides, self.spans, strict=True)
            totals = [span - (size % step or step) for size, step, span in sides]
            # There the standard and onnxruntime disagree.
            require(min(totals) >= -1 or is_transposed, f"{auto_pad} with strides that skip the last entries")
            self.share([max(total, 0) for total in totals])

    def share(self, totals: Sequence[int]) -> None:
        self.before = [total // 2 if self._auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
        self.after = [total - start for total, start in zip(totals, self.before, strict=True)]

    @property
    def margins(self) -> list[int]:
        """In the order of torch's `pad`."""
        return [size for pair in zip(self.before[::-1], self.after[::-1], strict=True) for size in pair]

    @property
    def suits_pooling(self) -> bool:
        return self.before == self.after and all(2 * pad <= k for pad, k in zip(self.before, self.kernel, strict=True))

    def function(self, name: str) -> Any:
        return getattr(functional, f"{name}{self.axes}d")


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = None,
    **geometry: Any,
) -> Any:
    windows = _Windows(x, weight.shape[2:], **geometry)
    is_even = windows.before == windows.after
    x, padding = (x, windows.before) if is_even else (functional.pad(x, windows.margins), 0)
    return windows.function("conv")(x, weight, bias, windows.strides, padding, windows.dilations, group)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    **geometry: Any,
) -> Any:
    windows = _Windows(x, weight.shape[2:], is_transposed=True, **geometry)
    whole = windows.function("conv_transpose")(
        x, weight, bias, windows.strides, 0, output_padding or 0, group, windows.dilations
    )
    if output_shape or geometry.get("auto_pad", "").startswith("SAME"):
        wanted = output_shape or np.multiply(windows.sizes, windows.strides).tolist()
        windows.share(np.subtract(whole.shape[2:], wanted[-windows.axes :]).tolist())
    require(min(windows.margins) >= 0, "an output larger than the convolution's")
    return functional.pad(whole, [-size for size in windows.margins])


def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any) -> Any:
    windows = _Windows(x, **geometry)
    require(max(windows.dilations) == 1 or "SAME" not in geometry.get("auto_pad", ""), "auto_pad with dilations")
    padding: Any = windows.before
    if not windows.suits_pooling:  # the entry at the edge is in every window that passes it
        require(max(windows.dilations) == 1 and not ceil_mode, "uneven padding with dilations or ceil_mode")
        x, padding = functional.pad(x, windows.margins, "replicate"), 0
    return windows.function("max_pool")(x, windows.kernel, windows.strides, padding, windows.dilations, bool(ceil_mode))


def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any) -> Any:
    windows = _Windows(x, **geometry)
    require(max(windows.dilations) == 1, "dilation")
    pool, settings = windows.function("avg_pool"), (windows.kernel, windows.strides)
    if windows.suits_pooling:
        return pool(x, *settings, windows.before, bool(ceil_mode), bool(count_include_pad))
    require(not ceil_mode, "uneven padding with ceil_mode")
    means = pool(functional.pad(x, windows.margins), *settings)
    inside = functional.pad(torch.ones(1, 1, *windows.sizes, dtype=x.dtype, device=x.device), windows.margins)
    return means if count_include_pad else means / pool(inside, *settings)


def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    pads, axes = numbers(pads), range(x.ndim) if axes is None else numbers(axes)
    margins = np.zeros((x.ndim, 2), int)
    margins[list(axes)] = np.reshape(pads, (2, -1)).T
    if mode == "constant":
        first = min(int(margins.any(1).argmax()), max(x.ndim - 2, 0))
        filling = 0 if value is None else np.ravel(numbers(value))[0].item()
        return functional.pad(x, margins[first:][::-1].ravel().tolist(), value=filling)
    require(mode in ("reflect", "edge", "wrap"), f"the mode {mode}")
    for axis in np.flatnonzero(margins.any(1)).tolist():
        places = np.pad(np.arange(x.shape[axis]), margins[axis], mode)  # type: ignore[call-overload]
        x = x.index_select(axis, torch.as_tensor(places, device=x.device))
    return x


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    axes: Sizes = None,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    """One axis after another, by a matrix of interpolation weights or, for the nearest entry, by its index."""
    require(not antialias and not exclude_outside, "antialias or exclude_outside")
    require(keep_aspect_ratio_policy == "stretch", "keeping the aspect ratio")
    axes, sizes = axes or range(x.ndim), numbers(sizes)
    old_sizes = np.array([x.shape[axis] for axis in axes], np.float32)
    # In float32, as onnxruntime has it: there 10 * 0.7 is 7, and the rounding decides which entry is nearest.
    scales = np.array(sizes, np.float32) / old_sizes if sizes else np.array(numbers(scales), np.float32)
    exact_sizes = sizes or (old_sizes * scales).tolist()
    if np.array_equal(np.floor(exact_sizes), old_sizes):
        return x
    for axis, scale, exact in zip(axes, scales, exact_sizes, strict=True):
        if scale == 1:
            continue
        old, new = x.shape[axis], math.floor(exact)
        require_memory(8 * new * max(old, x.numel() // old), f"resizing to {new:,}")
        steps = np.arange(new, dtype=np.float32)
        centred = (steps + 0.5) / scale - 0.5
        coordinates = {"half_pixel": centred, "pytorch_half_pixel": centred * (new > 1), "asymmetric": steps / scale}
        coordinates["align_corners"] = steps * (old - 1) / max(new - 1, 1)
        require(coordinate_transformation_mode in coordinates, coordinate_transformation_mode)
        # There the standard and onnxruntime disagree.
        is_unclear = coordinate_transformation_mode == "align_corners" and new != exact
        require(not is_unclear, "align_corners with a scale that gives no whole size (export it with a size)")
        at = coordinates[coordinate_transformation_mode].astype(float)
        if mode == "nearest":
            nearest = {"round_prefer_floor": np.ceil(at - 0.5 - _TIE), "round_prefer_ceil": np.floor(at + 0.5 + _TIE)}
            nearest |= {"floor": np.floor(at), "ceil": np.ceil(at)}
            rounding = nearest_mode or ("ceil" if scale < 1 else "floor")
            require(rounding in nearest, f"the nearest_mode {rounding}")
            places = nearest[rounding].clip(0, old - 1).astype(int)
            x = x.index_select(axis, torch.as_tensor(places, device=x.device))
        else:
            require(mode in ("linear", "cubic"), f"the mode {mode}")
            matrix = _interpolation(at, old, cubic_coeff_a if mode == "cubic" else None)
            x = (x.movedim(axis, -1) @ torch.as_tensor(matrix.T, dtype=x.dtype, device=x.device)).movedim(-1, axis)
    return x


def _interpolation(at: Any, size: int, a: float | None) -> Any:
    """Linear, or Keys's cubic with the coefficient a. Neighbours past the edge repeat it."""
    neighbours = np.floor(at).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(at[:, None] - neighbours)
    if a is None:
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((len(at), size))
    np.add.at(matrix, (np.arange(len(at))[:, None], neighbours.clip(0, size - 1)), weights)
    return matrix


def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    """Also Resize before opset 11, which rounds up where it shrinks, and else down."""
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="")


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)
