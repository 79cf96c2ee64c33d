"""Arguments and options that several commands share, and the checks that go with them."""

import dataclasses
import enum
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError

TASKS = ("xor", "hills", "digits", "mnist")

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model that `train --out` saved, or an ONNX file.")]
Source = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="xor, hills, digits, mnist, or a CSV, TSV, ARFF, npy, npz or IDX file."),
]
DataDir = Annotated[
    Path | None,
    typer.Option("--data-dir", metavar="DIR", help="With mnist: a folder of IDX files in MNIST's layout."),
]


class DecimalMark(enum.StrEnum):
    POINT = "point"
    COMMA = "comma"


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The options that say how SOURCE is read. A command takes them all as one parameter."""

    label: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="A file's labels: a column's name or number (from 1), an array of an npz file, or a file.",
        ),
    ] = None
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="For regression: the numbers to predict, named like --label. Repeatable."),
    ] = None
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column of the file that is no input. Repeat for more.")
    ] = None
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="An input, although it seems to number the rows.")
    ] = None
    decimal: Annotated[
        DecimalMark | None, typer.Option(help="A table's decimal mark, where its numbers leave it open.")
    ] = None
    separator: Annotated[
        str | None,
        typer.Option(
            metavar="MARK", help="Between a table's cells: comma, semicolon, tab, space, a character, or none."
        ),
    ] = None
    header: Annotated[
        str | None, typer.Option(metavar="ROW|none", help="The line of the file (from 1) that names the columns.")
    ] = None
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="A text file's encoding, such as utf-8, cp1252 or cp850.")
    ] = None
    data_dir: DataDir = None


NO_DATA_OPTIONS = DataOptions()
InputOrder = Annotated[
    int | None, typer.Option("--input-order", min=1, metavar="M", help="The input's highest cumulant.")
]
AlphaOrder = Annotated[
    int | None,
    typer.Option(
        "--alpha-order",
        min=0,
        metavar="A",
        help="The highest power of alpha in terms that have a higher cumulant as input or output.",
    ),
]
Activation = Annotated[
    str,
    typer.Option(
        "--activation",
        metavar="SPEC",
        help="quadratic, cubic, a polynomial in z such as 'z + 0.3 z^2', or a name such as relu or tanh.",
    ),
]
Rank = Annotated[
    int | None,
    typer.Option("--rank", min=1, metavar="R", help="Describe each class in the top R principal directions."),
]
Components = Annotated[
    int | None, typer.Option("--components", min=1, metavar="C", help="Fit C Gaussians to each class.")
]
Seed = Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, metavar="S", help="The seed of all random choices.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def refuse_options(given: Mapping[str, object], reason: str) -> None:
    """Refuse the first of these options that was set, since it would have no effect."""
    for option, value in given.items():
        if value is not None and value is not False:
            raise CumulantNetError(f"{option} {reason}")


def print_json(fields: Mapping[str, object]) -> None:
    """JSON has no NaN or infinity, so a figure that is not finite is null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields.items()
    }
    typer.echo(json.dumps(finite))
