"""`cumulantnet explain`."""

from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import progress
from cumulantnet.cli import options
from cumulantnet.cli.training_settings import ObjectiveOption


def explain(
    model: options.ModelFile,
    source: options.Source,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The HTML file to write.")],
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    input_order: Annotated[
        int, typer.Option("--input-order", min=2, max=4, metavar="M", help="The highest cumulant to try.")
    ] = 4,
    rank: Annotated[
        int | None, typer.Option(min=1, metavar="R", help="Principal directions. Default: all; 50 above 64 inputs.")
    ] = None,
    components: Annotated[
        int | None, typer.Option(min=1, metavar="C", help="Gaussians a class in the mixture. Default: 2 to 8.")
    ] = None,
    truncation: Annotated[
        int, typer.Option("--truncation", min=2, max=4, metavar="N", help="The order carried between layers.")
    ] = 2,
    objective: Annotated[
        ObjectiveOption | None, typer.Option(help="The loss to judge by. Default: the model's own.")
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Show which statistics and diagrams a saved model uses. The report is one HTML file."""
    from cumulantnet.cli.sources import Source, samples_for
    from cumulantnet.report import explanation
    from cumulantnet.runtime.io.model_files import load_model

    network = load_model(model)
    if getattr(network, "target_names", None):
        raise CumulantNetError(f"an explanation compares classes, and {model} predicts numbers")
    samples, labels, class_names = samples_for(network, Source(source, data_options))
    with progress("Explaining"):
        result = explanation.explain(
            network,
            samples,
            labels,
            order=input_order,
            rank=rank,
            components=components,
            truncation=truncation,
            class_names=class_names,
            seed=seed,
            objective=objective.keyword if objective else None,
        )
        result.save(out)
    typer.echo(f"{result.summary}\nWrote {out}")
