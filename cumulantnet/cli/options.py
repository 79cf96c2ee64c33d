"""Arguments and options that several commands share, and the checks that go with them."""

import enum
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model that `train --out` saved.")]
Source = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="xor, hills, digits, mnist, or a CSV, TSV, npy, npz or IDX file."),
]
Label = Annotated[
    str | None,
    typer.Option(
        "--label",
        metavar="COLUMN",
        help="A file's labels: a column's name or number (from 1), an array of an npz file, or a file.",
    ),
]
DataDir = Annotated[
    Path | None,
    typer.Option("--data-dir", metavar="DIR", help="With mnist: a folder of IDX files in MNIST's layout."),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option("--ignore", metavar="COLUMN", help="A column of the file that is no input. Repeat for more."),
]


class DecimalMark(enum.StrEnum):
    POINT = "point"
    COMMA = "comma"


Decimal = Annotated[
    DecimalMark | None,
    typer.Option("--decimal", help="A table's decimal mark, where its numbers leave it open."),
]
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


def check_output(path: Path, *inputs: str | Path | None) -> None:
    """Refuse, before a long run, an output file that cannot be written or that is one of the inputs."""
    if path.is_dir():
        raise CumulantNetError(f"--out {path} is a folder; name a file")
    if path.exists() and not path.is_file():
        raise CumulantNetError(f"--out {path} is not a regular file")
    if path.exists() and any(name and os.path.exists(name) and path.samefile(name) for name in inputs):
        raise CumulantNetError(f"--out {path} would overwrite an input; name another file")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir():
        raise CumulantNetError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise CumulantNetError(f"cannot write {path}: the folder {folder} is read-only")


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
