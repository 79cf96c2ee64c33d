"""`cumulantnet predict`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli import options

if TYPE_CHECKING:
    from torch import nn


def predict(
    model: options.ModelFile,
    source: options.Source,
    noise: Annotated[
        list[float],
        typer.Option(metavar="STD", help="The standard deviation of each input's noise. Once, or once for each input."),
    ],
    tolerance: Annotated[
        float, typer.Option(metavar="T", help="The error allowed in a mean, in output standard deviations.")
    ] = 0.02,
    variance_tolerance: Annotated[
        float,
        typer.Option(metavar="T", help="The relative error allowed in a variance from rare events; 1 skips them."),
    ] = 0.25,
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write one line for each row.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the first N rows.")] = None,
    max_samples: Annotated[
        int, typer.Option(min=256, metavar="N", help="The most passes through the model for one row.")
    ] = 1_000_000,
    seed: options.Seed = 0,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    as_json: options.Json = False,
) -> None:
    """Predict a model's outputs when noise is added to each row: mean, spread, quantiles and each class's chance."""
    if not all(0 <= std < math.inf for std in noise):
        raise CumulantNetError(f"--noise must be a standard deviation of 0 or more, not {', '.join(map(str, noise))}")

    from cumulantnet._base.files import write_atomically
    from cumulantnet.cli.prediction_table import PredictionTable
    from cumulantnet.runtime.io.model_files import load_model
    from cumulantnet.runtime.prediction import prediction
    from cumulantnet.runtime.statistics.noise import noisy

    network = load_model(model)
    samples, classes, targets, objective = _read(network, source, data_options)
    samples = samples[:rows]
    if len(noise) not in (1, width := samples.shape[1]):
        raise CumulantNetError(f"--noise is given {len(noise)} times: give it once, or once for each of {width} inputs")
    given: dict[str, Any] = {
        "variance_tolerance": variance_tolerance,
        "max_samples": max_samples,
        "objective": objective,
    }
    table = PredictionTable(
        prediction.predict(network, noisy(samples, noise), tolerance, seed, **given), classes, targets
    )
    if out:
        write_atomically(out, table.as_csv())
    if as_json:
        options.print_json({"rows": len(samples), "tolerance": tolerance, **table.fields})
    else:
        typer.echo(table.as_text() + (f"\nWrote {out}" if out else ""))


def _read(
    network: "nn.Module", name: str, given: options.DataOptions
) -> tuple[Any, Sequence[str], Sequence[str], str | None]:
    """The rows, the classes, the targets and the objective. What the model does not say is read as `evaluate` does."""
    from cumulantnet.cli.sources import Source, dataset_for, samples_for
    from cumulantnet.runtime.analysis.scores import output_count, score
    from cumulantnet.runtime.statistics.objectives import objective_of, require_outputs

    source, objective = Source(name, given), objective_of(network)
    classes, targets = (getattr(network, kind, None) or () for kind in ("class_names", "target_names"))
    if classes:
        options.refuse_options({"--target": given.target or None}, "is for regression, and this model has classes")
    if targets or given.target:
        options.refuse_options({"--label": given.label}, "is for classes, and this model predicts numbers")
    elif (given.label or source.mixture()) and not (classes and objective):
        samples, labels, classes = samples_for(network, source)
        return samples, classes, (), score(network, samples, labels).objective
    dataset = dataset_for(network, source)
    if dataset.targets is not None and not targets:
        count = dataset.targets.shape[1]
        require_outputs(output_count(network, dataset.samples), count, "squared_error")
        targets = dataset.target_names or [str(index) for index in range(count)]
    return dataset.samples, classes, targets, objective
