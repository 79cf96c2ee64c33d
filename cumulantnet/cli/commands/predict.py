"""`cumulantnet predict`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli import options


@options.reads_data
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
    if out:
        options.check_output(out, model, source, *data_options.files)

    from cumulantnet._base.files import write_atomically
    from cumulantnet.cli.prediction_table import PredictionTable
    from cumulantnet.cli.sources import Source, dataset_for
    from cumulantnet.runtime.io.model_files import load_model
    from cumulantnet.runtime.prediction import prediction
    from cumulantnet.runtime.statistics.noise import noisy

    network = load_model(model)
    samples = dataset_for(network, Source(source, data_options)).samples[:rows]
    if len(noise) not in (1, width := samples.shape[1]):
        raise CumulantNetError(f"--noise is given {len(noise)} times: give it once, or once for each of {width} inputs")
    found = prediction.predict(network, noisy(samples, noise), tolerance, seed, max_samples=max_samples)
    table = PredictionTable(network, found)
    if out:
        write_atomically(out, table.as_csv())
    if as_json:
        options.print_json({"rows": len(samples), "tolerance": tolerance, **table.fields})
    else:
        typer.echo(table.as_text() + (f"\nWrote {out}" if out else ""))
