"""`cumulantnet estimate`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet.cli import options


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
    label: options.Label = None,
    ignore: options.Ignore = None,
    decimal: options.Decimal = None,
    data_dir: options.DataDir = None,
    as_json: options.Json = False,
) -> None:
    """Estimate each class's cumulants, and save them for `train` to use in place of the samples."""
    from cumulantnet.cli.sources import Source, note, statistics_of
    from cumulantnet.runtime.memory import format_bytes

    started = time.perf_counter()
    source = Source(data, label, data_dir, ignore, decimal)
    options.check_output(out, data, label)
    dataset = source.read_task()[0] if source.is_task else source.read_file()
    if dataset.labels is None:
        note("found no labels, so all samples form one group; name the labels with --label")
    stats = statistics_of(dataset, input_order, rank, components or 1, seed)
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
