"""`cumulantnet merge`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import progress
from cumulantnet.cli import options
from cumulantnet.cli.statistics_output import Confidential, Float32, Out, write_statistics


def merge(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Statistics files that `estimate` wrote.")],
    out: Out,
    count: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE=ROWS", help="The rows behind a file of format version 1. Repeat for more."),
    ] = None,
    input_order: Annotated[int | None, typer.Option(min=1, metavar="M", help="Drop the orders above this.")] = None,
    rank: Annotated[
        int | None, typer.Option(min=1, metavar="R", help="Principal directions. Default: the files' largest.")
    ] = None,
    components: Annotated[
        int | None, typer.Option(min=1, metavar="C", help="The most groups a class. Default: keep all.")
    ] = None,
    float32: Float32 = False,
    confidential: Confidential = False,
    as_json: options.Json = False,
) -> None:
    """Join statistics files by class name and by column name. The result describes all their rows."""
    places = [os.path.realpath(file) for file in files]
    if len(set(places)) < len(places):
        repeated = next(file for at, file in enumerate(files) if places[at] in places[:at])
        raise CumulantNetError(f"{repeated} is named twice, so its rows would count twice")
    counts = _counts(count or (), places)

    from cumulantnet.runtime.io.statistics_files import load
    from cumulantnet.runtime.statistics.estimation.merging import merge_named

    parts = [(str(file), load(file).truncated(input_order) if input_order else load(file)) for file in files]
    if input_order and (held := parts[0][1].cumulants.order) < input_order:
        raise CumulantNetError(f"--input-order {input_order} is above the order {held} that {files[0]} holds")
    with progress("Merging"):
        merged = merge_named(parts, counts, rank, components)
    write_statistics(merged, "Merged", out, float32, confidential, as_json)


def _counts(given: Sequence[str], places: Sequence[str]) -> list[int | None]:
    counts: dict[str, int | None] = dict.fromkeys(places)
    for text in given:
        file, _, rows = text.rpartition("=")
        if os.path.realpath(file) not in counts or not (rows.isascii() and rows.isdigit() and len(rows) < 19):
            raise CumulantNetError(f"--count takes one of the files and its rows, such as old.safetensors=500: {text}")
        counts[os.path.realpath(file)] = int(rows)
    return list(counts.values())
