"""cumulantnet render"""

import enum
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet.cli.commands.derive import Derivation


class DrawingFormat(enum.StrEnum):
    svg = "svg"
    pdf = "pdf"
    tikz = "tikz"


def render(
    derivation: Derivation,
    out: Annotated[
        Path, typer.Option("--out", metavar="PATH", help="A .svg, .pdf or .tex file, or a folder for a file a diagram.")
    ],
    output_format: Annotated[
        DrawingFormat | None, typer.Option("--format", help="Default: that of the file's name; svg in a folder.")
    ] = None,
    diagram: Annotated[str | None, typer.Option("--diagram", metavar="ID", help="Draw only this one.")] = None,
    equation: Annotated[bool, typer.Option("--equation", help="Draw a sum, with factors and plus signs.")] = False,
    captions: Annotated[bool, typer.Option(help="Write formulas and ids under the drawings.")] = True,
    notes: Annotated[bool, typer.Option(help="Write the conditions, and define the symbols.")] = True,
    width: Annotated[float | None, typer.Option("--width", metavar="PT", help="The width to fit, in points.")] = None,
    height: Annotated[float | None, typer.Option("--height", metavar="PT", help="That of a page, in points.")] = None,
) -> None:
    """Draw the diagrams of one output cumulant. They go on a sheet or into an equation."""
    expansion = derivation.derived()
    paths = expansion.render(
        out,
        output_format,
        diagram=diagram,
        equation=equation,
        captions=captions,
        notes=notes,
        width=width,
        height=height,
    )
    count = 1 if diagram else len(expansion.diagrams)
    diagrams = f"{count:,} diagram{'s' * (count != 1)}"
    if len(paths) > count and out.is_dir():
        together = ", ".join(map(str, paths[count:]))
        typer.echo(f"Wrote {diagrams} and their {'equation' if equation else 'sheet'}, {together}")
    else:
        typer.echo(f"Wrote {diagrams} to {', '.join(map(str, paths))}")
