"""How classes are coded as a network's targets, and read back from its outputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError


def label_array(labels: Any, first_row: int = 0) -> NDArray[Any]:
    """One number or text a row, none of them missing. `first_row` numbers the rows in messages."""
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        labels = labels.float() if labels.dtype == torch.bfloat16 else labels
    try:
        array = np.asarray(labels)
    except ValueError as error:
        raise CumulantNetError(f"labels must be one number or text a row: {error}") from None
    if array.dtype.kind == "U" and isinstance(labels, list | tuple):
        array = np.array(labels, dtype=object)  # numpy would turn a NaN among texts into the class "nan"
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise CumulantNetError(
            f"labels must be one number or text a row, but have the shape {array.shape}; "
            "for one-hot rows pass labels.argmax(1)"
        )
    missing: Any = []
    if array.dtype.kind in "OT":
        values = array.tolist()
        missing = [value is None or (isinstance(value, float) and not np.isfinite(value)) for value in values]
        if not any(missing) and len({isinstance(value, str) for value in values}) > 1:
            raise CumulantNetError("labels mix text with other values, so they cannot be sorted")
        array = np.array(values)
    elif array.dtype.kind == "f":
        missing = ~np.isfinite(array)
    if np.any(missing):
        row = first_row + int(np.argmax(missing))
        raise CumulantNetError(f"the label in row {row} (counted from 0) is missing, NaN or infinite")
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "backslashreplace")
    if array.dtype.kind not in "biufU" or array.ndim != 1:
        raise CumulantNetError(f"labels must be numbers or text, not {array.dtype}")
    return array


def checked_names(names: Any, argument: str) -> tuple[str, ...] | None:
    if names is not None and (isinstance(names, str) or not isinstance(names, Iterable)):
        raise CumulantNetError(f"{argument} must be a list of names, not {names!r}")
    return None if names is None else tuple(map(str, names))


def sorted_classes(labels: Any) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The distinct labels in order, and each row's index among them."""
    return np.unique(label_array(labels), return_inverse=True)


def model_classes(found: NDArray[Any], count: int, names: Sequence[str] | None) -> NDArray[np.intp]:
    """Which of a model's `count` classes each sorted label means: text by name, else by order or as an index."""
    if names is not None and len(names) != count:
        raise CumulantNetError(f"there are {len(names)} class names for the model's {count} classes")
    is_text = found.dtype.kind == "U"
    if names is not None and is_text and set(found) <= set(names):
        return np.array([list(names).index(label) for label in found])
    if len(found) == count:
        return np.arange(count)
    if not is_text and np.isin(found, np.arange(count)).all():
        return found.astype(np.intp)
    by_name = "" if names is None else ", or by its class names"
    raise CumulantNetError(
        f"the labels hold {len(found)} classes, but the model tells {count} apart; "
        f"where some are absent, label the others by their indices from 0 to {count - 1}{by_name}"
    )


def class_targets(count: int) -> Tensor:
    """(count, outputs): 0 and 1 on one output for up to two classes, one-hot rows for more."""
    if count <= 2:
        return torch.arange(count, dtype=torch.float64)[:, None]
    return torch.eye(count, dtype=torch.float64)


def predicted_classes(outputs: Tensor) -> Tensor:
    """(..., outputs) -> (...): the index of the class whose target is nearest."""
    return (outputs[..., 0] > 0.5).long() if outputs.shape[-1] == 1 else outputs.argmax(-1)
