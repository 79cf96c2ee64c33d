"""`cumulantnet estimate`."""

import time
from typing import Annotated

import typer

from cumulantnet.cli import options
from cumulantnet.cli.statistics_output import Float32, Out, write_statistics


@options.reads_data
def estimate(
    data: Annotated[
        str,
        typer.Argument(metavar="DATA", help="A CSV, TSV, npy, npz or IDX file, or a task's training set."),
    ],
    out: Out,
    input_order: Annotated[int, typer.Option(min=1, metavar="M", help="The highest cumulant to estimate.")] = 2,
    rank: options.Rank = None,
    components: options.Components = None,
    min_group_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="ROWS", help="Join smaller components to their neighbours; refuse smaller classes."
        ),
    ] = None,
    float32: Float32 = False,
    seed: options.Seed = 0,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    as_json: options.Json = False,
) -> None:
    """Save the cumulants of each class, or of inputs and targets. `train` takes the file in place of the samples."""
    from cumulantnet.cli.sources import Source, note, statistics_of

    started = time.perf_counter()
    source = Source(data, data_options)
    options.check_output(out, data, *data_options.files)
    dataset = source.read_task()[0] if source.is_task else source.read_file()
    # Only now, so that a faulty file is refused without the wait for torch.
    from cumulantnet.runtime.statistics.estimation.scaling import column_units

    if dataset.labels is None and dataset.targets is None:
        note("found no labels, so all samples form one group; name the labels with --label")
    components, unit = components or 1, None
    if not source.is_task and (rank or components > 1):
        unit = column_units(dataset.samples)
        if unit is not None:
            note("directions and mixtures are fitted to standardised columns; the statistics keep the file's units")
    stats = statistics_of(dataset, input_order, rank, components, seed, unit, min_group_size)
    write_statistics(stats, "Estimated", out, float32, as_json, seconds=time.perf_counter() - started)
