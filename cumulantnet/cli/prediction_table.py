"""A prediction for the rows of a file: as JSON's fields, as CSV, and as text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.text import printable
from cumulantnet.runtime.prediction.prediction import Prediction

_LEVELS = {"q05": 0.05, "median": 0.5, "q95": 0.95}
_ROWS_SHOWN, _OUTPUTS_SHOWN = 10, 3
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,10}")
# What a spreadsheet runs as a formula, or turns into a number, a date or a truth value.
_CONVERTED = re.compile(
    r"[=+\-@\s'#]|[$(.]?\d|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.IGNORECASE
)


def as_spreadsheet_text(name: str) -> str:
    """With a leading apostrophe where a spreadsheet would change it."""
    return "'" * bool(_CONVERTED.match(name) and not _PLAIN_NUMBER.fullmatch(name)) + printable(name)


class PredictionTable:
    """A model that names neither `classes` nor `targets` gets the chance of each output to be the largest."""

    def __init__(self, prediction: Prediction, classes: Sequence[str], targets: Sequence[str]) -> None:
        width = prediction.mean.shape[1]
        named = list(targets or classes[-width:])  # a single output is the second class's
        self._outputs = named if len(named) == width else [str(index) for index in range(width)]
        levels = list(_LEVELS.values())
        self._by_output = {
            "mean": prediction.mean,
            "std": prediction.cov.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt(),
            **dict(zip(_LEVELS, prediction.quantile(levels), strict=True)),
        }
        self._classes, self._chances = list[str](), prediction.mean[:, :0]
        if not targets and (width > 1 or len(classes) == 2):
            self._classes, self._chances = self._outputs if width > 1 else list(classes), prediction.probabilities
        self._likeliest = [self._classes[i] for i in self._chances.argmax(1).tolist()] if self._classes else []
        self._prediction = prediction

    @property
    def fields(self) -> dict[str, Any]:
        prediction, figures = self._prediction, {name: part.tolist() for name, part in self._by_output.items()}
        fields = {"outputs": self._outputs, **figures, "cov": prediction.cov.tolist()}
        fields["cov_error"] = prediction.cov_error.tolist()
        if self._classes:
            fields |= {"classes": self._classes, "class": self._likeliest, "probabilities": self._chances.tolist()}
            fields["probability_error"] = prediction.probability_error.tolist()
        return fields | {"error": prediction.error.tolist(), "method": prediction.method}

    def as_csv(self) -> bytes:
        columns: dict[str, Any] = {"row": range(1, len(self._chances) + 1)}
        if self._classes:
            columns["class"] = map(as_spreadsheet_text, self._likeliest)
        columns |= {"error": _texts(self._prediction.error), "method": self._prediction.method}
        table = [*columns.items()]
        table += [(f"chance_{name}", _texts(part)) for name, part in zip(self._classes, self._chances.T, strict=True)]
        for kind, figures in self._by_output.items():
            table += [(f"{kind}_{name}", _texts(part)) for name, part in zip(self._outputs, figures.T, strict=True)]
        stream = io.StringIO()
        csv.writer(stream).writerows(zip(*([printable(name), *cells] for name, cells in table), strict=True))
        text = stream.getvalue()
        return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel reads UTF-8 only after its mark

    def as_text(self) -> str:
        prediction, lines = self._prediction, []
        for row, method in enumerate(prediction.method[:_ROWS_SHOWN]):
            mean, std = (self._by_output[kind][row, :_OUTPUTS_SHOWN].tolist() for kind in ("mean", "std"))
            said = ", ".join(f"{centre:.5g} +- {spread:.2g}" for centre, spread in zip(mean, std, strict=True))
            said += ", ..." * (len(self._outputs) > _OUTPUTS_SHOWN)
            if self._classes:
                chance = float(self._chances[row].max())
                said = f"class {printable(self._likeliest[row])} with chance {chance:.3f}; outputs {said}"
            lines.append(f"Row {row + 1}: {said}; error {float(prediction.error[row]):.2g} by {method}")
        if (count := len(prediction.method)) > _ROWS_SHOWN:
            lines.append(f"... {count:,} rows in all, with errors up to {float(prediction.error.max()):.2g}")
        return "\n".join(lines)


def _texts(column: Tensor) -> list[str]:
    """The fewest digits that give each number back."""
    return list(map(str, column.to(torch.promote_types(column.dtype, torch.float32)).cpu().numpy()))
