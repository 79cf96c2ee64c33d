"""cumulantnet derive"""

import enum
from typing import Annotated

import typer

from cumulantnet.cli import options

Order = Annotated[int, typer.Option("--order", min=1, metavar="N", help="The order of the output cumulant.")]
InputOrder = Annotated[
    int | None, typer.Option("--input-order", min=1, metavar="M", help="The input's highest cumulant. Default: any.")
]
Dressed = Annotated[bool, typer.Option("--dressed", help="Sum the cumulants on one unit into its vertex.")]
Budget = Annotated[
    int | None,
    typer.Option("--budget", min=0, metavar="B", help="The highest cost of a diagram, in powers of 1/width."),
]


class Format(enum.StrEnum):
    text = "text"
    latex = "latex"
    json = "json"


def derive(
    order: Order,
    input_order: InputOrder = None,
    alpha_order: options.AlphaOrder = None,
    activation: options.Activation = "quadratic",
    dressed: Dressed = False,
    budget: Budget = None,
    output_format: Annotated[Format, typer.Option("--format", help="How to print it.")] = Format.text,
    all_terms: Annotated[bool, typer.Option("--all-terms", help="Write out every term, however many.")] = False,
) -> None:
    """Print one cumulant of an activation's output. It is written in the cumulants of the input."""
    from cumulantnet.diagrams import expansion

    result = expansion.derive(order, activation, input_order, alpha_order, dressed=dressed, budget=budget)
    printers = {Format.text: result.text, Format.latex: result.latex, Format.json: result.json}
    typer.echo(printers[output_format](all_terms=all_terms))
