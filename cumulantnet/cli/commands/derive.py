"""cumulantnet derive"""

import dataclasses
import enum
from typing import TYPE_CHECKING, Annotated

import typer

from cumulantnet.cli import options

if TYPE_CHECKING:
    from cumulantnet.diagrams.diagram_sum import DiagramSum

Order = Annotated[int, typer.Option("--order", min=1, metavar="N", help="The order of the output cumulant.")]
InputOrder = Annotated[
    int | None, typer.Option("--input-order", min=1, metavar="M", help="The input's highest cumulant. Default: any.")
]
Dressed = Annotated[bool, typer.Option("--dressed", help="Sum the cumulants on one unit into its vertex.")]
Budget = Annotated[
    int | None,
    typer.Option("--budget", min=0, metavar="B", help="The highest cost of a diagram, in powers of 1/width."),
]
Depth = Annotated[
    int | None,
    typer.Option("--depth", min=1, metavar="L", help="A whole network: L activations, each between two linear maps."),
]
Truncation = Annotated[
    int | None, typer.Option("--truncation", min=1, metavar="K", help="With --depth: the order carried between layers.")
]
Ensemble = Annotated[
    bool, typer.Option("--ensemble", help="Averages over weights: the kernel's recursion, through order --budget.")
]


@dataclasses.dataclass(frozen=True)
class Derivation:
    """The options that say which sum of diagrams is meant."""

    order: Order
    input_order: InputOrder = None
    alpha_order: options.AlphaOrder = None
    activation: options.Activation = "quadratic"
    dressed: Dressed = False
    budget: Budget = None
    depth: Depth = None
    truncation: Truncation = None
    ensemble: Ensemble = False

    def derived(self) -> "DiagramSum":
        from cumulantnet.diagrams import ensembles, expansion

        given = {name: value for name, value in vars(self).items() if name != "ensemble"}
        if not self.ensemble:
            return expansion.derive(**given)  # type: ignore[no-any-return]
        unused = {
            name: value for name, value in given.items() if name not in ("order", "budget") and value != "quadratic"
        }
        options.refuse_options({f"--{k.replace('_', '-')}": v for k, v in unused.items()}, "has no place in --ensemble")
        return ensembles.derive_ensemble(self.order, max(self.order - 1, 1) if self.budget is None else self.budget)


class FormulaFormat(enum.StrEnum):
    text = "text"
    latex = "latex"
    json = "json"


def derive(
    derivation: Derivation,
    output_format: Annotated[FormulaFormat, typer.Option("--format", help="How to print it.")] = FormulaFormat.text,
    all_terms: Annotated[bool, typer.Option("--all-terms", help="Write out every term, however many.")] = False,
    short: Annotated[bool, typer.Option("--short", help="Write one term a diagram, and [m] for its m terms.")] = False,
    width: Annotated[
        float | None, typer.Option("--width", metavar="PT", help="LaTeX: the width of a row in points. Default: 345.")
    ] = None,
    environment: Annotated[
        str | None,
        typer.Option("--environment", metavar="NAME", help="LaTeX: aligned; or align or align*, which break pages."),
    ] = None,
    no_notes: Annotated[bool, typer.Option("--no-notes", help="LaTeX: leave out the conditions.")] = False,
) -> None:
    """Print one cumulant of the output of an activation or a network. It is written in those of the input."""
    from cumulantnet.diagrams.draw.drawable import TEXT_WIDTH

    if output_format is not FormulaFormat.latex:
        options.refuse_options(
            {"--width": width, "--environment": environment, "--no-notes": no_notes}, "needs --format latex"
        )
    result = derivation.derived()
    if output_format is FormulaFormat.latex:
        width, environment = TEXT_WIDTH if width is None else width, environment or "aligned"
        typer.echo(
            result.latex(all_terms=all_terms, short=short, width=width, environment=environment, notes=not no_notes)
        )
    elif output_format is FormulaFormat.json:
        typer.echo(result.json(all_terms=all_terms))
    else:
        typer.echo(result.text(all_terms=all_terms, short=short))
