"""cumulantnet render"""

from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli import options
from cumulantnet.cli.commands.derive import Budget, Dressed, InputOrder, Order


def render(
    order: Order,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the SVG files.")],
    input_order: InputOrder = None,
    alpha_order: options.AlphaOrder = None,
    activation: options.Activation = "quadratic",
    dressed: Dressed = False,
    budget: Budget = None,
) -> None:
    """Draw the diagrams of one output cumulant. Each gets an SVG file, and sheet.svg holds them all."""
    from cumulantnet.diagrams.expansion import derive

    if out.exists() and not out.is_dir():
        raise CumulantNetError(f"--out {out} is a file; name a folder")
    options.check_output(out / "sheet.svg")
    *drawings, sheet = derive(order, activation, input_order, alpha_order, dressed=dressed, budget=budget).render(out)
    typer.echo(f"Wrote {len(drawings):,} diagram{'s' * (len(drawings) != 1)} and their sheet, {sheet}")
