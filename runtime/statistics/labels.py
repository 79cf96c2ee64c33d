"""How classes are coded as a network's targets, and read back from its outputs."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.base.class_names import FEW_CLASSES, look_measured, numeric_values, positions_among
from cumulantnet.runtime.base.names import quoted

# What numpy and pandas make of a missing value in an array of text.
_MISSING_AS_TEXT = ("", "nan", "<NA>")


def label_array(labels: Any, first_row: int = 0, *, any_text: bool = False) -> NDArray[Any]:
    """One number or text a row, none of them missing. `first_row` numbers the rows in messages.

    With `any_text`, as for the groups of a saved file, no text counts as missing.
    """
    if np.ma.is_masked(labels):
        _refuse_missing(np.ma.getmaskarray(labels).reshape(len(np.atleast_1d(labels)), -1).any(axis=1), first_row)
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        labels = labels.float() if labels.dtype == torch.bfloat16 else labels
    if isinstance(labels, list | tuple):
        _refuse_missing([label is np.ma.masked for label in labels], first_row)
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
    if array.dtype.kind in "OT":
        values = array.tolist()
        _refuse_missing([_is_missing(value) for value in values], first_row)
        if len({isinstance(value, str) for value in values}) > 1:
            raise CumulantNetError("labels mix text with other values, so they cannot be sorted")
        try:
            array = np.array(values)
        except ValueError as error:
            raise CumulantNetError(f"labels must be one number or text a row: {error}") from None
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "backslashreplace")
    if array.dtype.kind == "f":
        _refuse_missing(~np.isfinite(array), first_row)
    elif array.dtype.kind == "U" and not any_text:
        _refuse_missing(np.isin(np.char.strip(array), _MISSING_AS_TEXT), first_row)
    if array.dtype.kind not in "biufU" or array.ndim != 1:
        raise CumulantNetError(f"labels must be numbers or text, not {array.dtype}")
    return array


def _is_missing(value: Any) -> bool:
    """NaN of any type and NaT differ from themselves. pandas' NA will not say."""
    try:
        return value is None or value is np.ma.masked or bool(value != value)
    except TypeError:
        return True
    except ValueError:  # an array, which is refused for its shape
        return False


def _refuse_missing(missing: Any, first_row: int) -> None:
    if np.any(missing):
        row = first_row + int(np.argmax(missing))
        raise CumulantNetError(f"the label in row {row} (counted from 0) is missing, NaN or infinite")


def check_classes(class_rows: Mapping[Any, int]) -> None:
    """Refuse labels that are hardly classes, as the commands do, and warn of those that may be none."""
    if len(class_rows) <= 4:
        return
    labels = sorted(class_rows)
    counts, is_text = [class_rows[label] for label in labels], isinstance(labels[0], str)
    finding = f"the labels have {len(labels)} different values in {sum(counts)} rows"
    if is_text and len(labels) > max(FEW_CLASSES, sum(counts) // 2):
        raise CumulantNetError(f"{finding}, so they are hardly classes; if they are, give class_names=")
    if not is_text and look_measured(labels, counts):
        finding += (
            ", and look like measurements; for regression pass them as targets=, and for classes give class_names="
        )
        are_whole = all(float(label).is_integer() for label in labels)
        is_thin = 2 * len(labels) > sum(counts) or 4 * counts.count(1) > len(labels)
        if len(labels) > FEW_CLASSES and (is_thin or not are_whole):
            raise CumulantNetError(finding)
        warnings.warn(finding, CumulantNetWarning, stacklevel=3)


def sorted_classes(labels: Any) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The distinct labels in order, and each row's index among them."""
    return np.unique(label_array(labels), return_inverse=True)


def model_classes(found: NDArray[Any], count: int, names: Sequence[str] | None) -> NDArray[np.intp]:
    """Which of a model's `count` classes each sorted label means: by name, else by order or as an index."""
    is_text = found.dtype.kind == "U"
    if names is not None:
        if len(names) != count:
            raise CumulantNetError(f"there are {len(names)} class names for the model's {count} classes")
        labels = [str(label) for label in found]
        positions = positions_among(labels, names)
        if None not in positions:
            return np.array(positions, dtype=np.intp)
        are_indices = not is_text and np.isin(found, np.arange(count)).all()
        # Numbers may stand for classes that are named by words.
        if not are_indices and (is_text or numeric_values(names)):
            unknown = labels[positions.index(None)]
            raise CumulantNetError(f"the model does not know the class {unknown!r}; it knows {quoted(names)}")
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


def predicted_classes(outputs: Tensor, cut: float = 0.5) -> Tensor:
    """(..., outputs) -> (...): the index of the class whose target is nearest."""
    return (outputs[..., 0] > cut).long() if outputs.shape[-1] == 1 else outputs.argmax(-1)
