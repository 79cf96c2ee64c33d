"""Validation: users' numbers become tensors, and what cannot be a cumulant is refused."""

import numbers
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most


def whole_number(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise CumulantNetError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if most is not None:
        require_at_most(int(value), most, name)
    return int(value)


def finite_tensor(values: Any, name: str) -> Tensor:
    """A floating-point tensor is returned itself. Anything else is copied, and integers become float64."""
    if isinstance(values, list | tuple) and values and all(isinstance(row, Tensor) for row in values):
        if len({row.shape for row in values}) > 1:
            raise CumulantNetError(f"{name} has rows of different shapes")
        values = torch.stack(list(values))
    if isinstance(values, Tensor):
        if values.is_complex() or values.layout != torch.strided:
            raise CumulantNetError(f"{name} must be a dense tensor of real numbers")
        tensor = values if values.is_floating_point() else values.double()
    else:
        try:
            array = np.asarray(values)
            if array.dtype.kind not in "biufO" or values is None:
                raise TypeError(f"got {values!r:.60}")
            dtype = array.dtype.type if array.dtype.type in (np.float16, np.float32) else np.float64
            tensor = torch.from_numpy(np.array(array, dtype=dtype, order="C"))
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise CumulantNetError(f"{name} must be a regular array of real numbers: {error}") from None
    finite = tensor.isfinite()
    if not finite.all():
        index = _first(~finite)
        value = "NaN" if tensor[index].isnan() else "an infinite value"
        raise CumulantNetError(f"{name} must be finite, but has {value} at {list(index)}")
    return tensor


def checked_weights(weights: Tensor | ArrayLike, groups: int) -> Tensor:
    tensor = finite_tensor(weights, "weights")
    if tensor.shape != (groups,):
        raise CumulantNetError(f"weights has the shape {tuple(tensor.shape)}, but {groups} groups need ({groups},)")
    if (tensor < 0).any():
        raise CumulantNetError(f"weights must not be negative, but weight {int(tensor.argmin())} is")
    if not tensor.any():
        raise CumulantNetError("weights must not all be zero")
    return tensor


def require_symmetric(tensor: Tensor, order: int, cov: Tensor, name: str) -> None:
    """Each entry is judged on the scale of its own inputs, so a large input hides no fault in a small one."""
    relative, rounding = _tolerances(tensor.dtype)
    tensor = _for_checking(tensor)
    std = _for_checking(cov).diagonal(dim1=-2, dim2=-1).abs().sqrt()
    axes = range(tensor.ndim - order, tensor.ndim)
    for axis in axes[:-1]:
        swapped = tensor.transpose(axis, axis + 1)
        if torch.equal(tensor, swapped):
            continue
        scale = std
        for lower in range(1, order):
            scale = scale[..., None] * std.reshape(*std.shape[:-1], *(1,) * lower, -1)
        size = tensor.abs()
        allowed = relative * (scale + size) + rounding * size.amax(tuple(axes), keepdim=True)
        faults = (tensor - swapped).abs() > allowed
        if faults.any():
            index = _first(faults)
            mirror = [*index[:axis], index[axis + 1], index[axis], *index[axis + 2 :]]
            raise CumulantNetError(
                f"{name} is not symmetric: entry {list(index)} is {tensor[index]:.8g}, "
                f"but entry {mirror} is {swapped[index]:.8g}"
            )


def require_semidefinite(cov: Tensor, name: str = "the covariance") -> None:
    """Singular is fine, and so is a negative eigenvalue that rounding explains."""
    relative, rounding = _tolerances(cov.dtype)
    cov = _for_checking(cov).double()
    width, variances = cov.shape[-1], cov.diagonal(dim1=-2, dim2=-1)
    slack = relative * width**0.5 * variances.abs() + rounding * variances.abs().amax(-1, keepdim=True) + 1e-300
    if (variances < -slack).any():
        *batch, unit = index = _first(variances < -slack)
        raise CumulantNetError(
            f"{name} is indefinite (not positive semidefinite): "
            f"it has the negative variance {variances[index]:.6g} at {[*batch, unit, unit]}"
        )
    failed = torch.linalg.cholesky_ex(cov + torch.diag_embed(slack)).info != 0
    if failed.any():
        index = _first(failed)
        where = f" at batch index {list(index)}" if index else ""
        raise CumulantNetError(
            f"{name}{where} is indefinite (not positive semidefinite): "
            f"its smallest eigenvalue is {torch.linalg.eigvalsh(cov[index])[0]:.6g}"
        )


def _tolerances(dtype: torch.dtype) -> tuple[float, float]:
    """The error allowed relative to an entry's own scale, and relative to the largest entry."""
    epsilon = torch.finfo(dtype).eps
    # The floor admits float64 values that were once float32.
    return max(1e-6, epsilon**0.5 / 4), 4 * epsilon


def _for_checking(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32))


def _first(mask: Tensor) -> tuple[int, ...]:
    flat = int(mask.flatten().byte().argmax())
    return tuple(int(index) for index in np.unravel_index(flat, tuple(mask.shape)))
