"""`cumulantnet estimate`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet.cli import options
from cumulantnet.cli.training_settings import Scale


@options.reads_data
def estimate(
    data: Annotated[
        str,
        typer.Argument(metavar="DATA", help="A CSV, TSV, npy, npz or IDX file, or a task's training set."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The statistics file to write (safetensors).")],
    input_order: Annotated[int, typer.Option(min=1, metavar="M", help="The highest cumulant to estimate.")] = 2,
    rank: options.Rank = None,
    components: options.Components = None,
    seed: options.Seed = 0,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    as_json: options.Json = False,
) -> None:
    """Save each class's cumulants in a statistics file. `train` takes it in place of the samples."""
    from cumulantnet.cli.scaling import choose_scaling
    from cumulantnet.cli.sources import Source, note, statistics_of
    from cumulantnet.runtime.base.memory import format_bytes

    started = time.perf_counter()
    source = Source(data, data_options)
    options.check_output(out, data, *data_options.files)
    dataset = source.read_task()[0] if source.is_task else source.read_file()
    if dataset.labels is None:
        note("found no labels, so all samples form one group; name the labels with --label")
    components, unit = components or 1, None
    if not source.is_task and (rank or components > 1):
        scaling = choose_scaling(dataset.samples, None)
        if scaling and scaling.kind is Scale.COLUMNS:
            unit = scaling.unit
            note("directions and mixtures are fitted to standardised columns; the statistics keep the file's units")
    stats = statistics_of(dataset, input_order, rank, components, seed, unit)
    stats.save(out)
    count, width = dataset.samples.shape
    if as_json:
        options.print_json(
            {
                "samples": count,
                "inputs": width,
                "classes": stats.class_names,
                "groups": len(stats.weights),
                "input_order": stats.cumulants.order,
                "rank": stats.subspace.rank if stats.subspace else None,
                "seconds": time.perf_counter() - started,
                "out": str(out),
            }
        )
    else:
        typer.echo(f"Estimated {stats} from {count:,} samples")
        typer.echo(f"Wrote {out} ({format_bytes(out.stat().st_size)})")
