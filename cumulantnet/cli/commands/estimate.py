"""`cumulantnet estimate`."""

import dataclasses
import time
from collections import Counter
from typing import Annotated

import typer

from cumulantnet.cli import options
from cumulantnet.cli.statistics_output import Confidential, Float32, Out, write_statistics

# The rows of each digit. They tell MNIST from other data in its layout, which need not be public.
_MNIST_ROWS = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]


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
        typer.Option(min=1, metavar="ROWS", help="Join smaller components, and refuse smaller classes."),
    ] = None,
    float32: Float32 = False,
    confidential: Confidential = False,
    seed: options.Seed = 0,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    as_json: options.Json = False,
) -> None:
    """Save the cumulants of each class, or of inputs and targets. `train` takes the file in place of the samples."""
    from cumulantnet.cli.sources import Source, note

    started = time.perf_counter()
    source = Source(data, data_options)
    dataset = source.read_task()[0] if source.is_task else source.read_file()
    # Only now, so that a faulty file is refused without the wait for torch.
    from cumulantnet.runtime.statistics.estimation import estimation, joining

    if dataset.labels is None and dataset.targets is None:
        note("found no labels, so all samples form one group; name the labels with --label")
    stats = estimation.estimate(
        dataset.samples,
        dataset.labels,
        input_order,
        rank,
        components or 1,
        targets=dataset.targets,
        min_group_size=min_group_size,
        seed=seed,
        class_names=dataset.class_names or None,
        input_names=dataset.input_names,
        target_names=dataset.target_names,
    )
    if source.is_task and (data != "mnist" or Counter(dataset.labels) == dict(enumerate(_MNIST_ROWS))):
        stats.provenance = dataclasses.replace(stats.provenance, is_released=True)
    elif not confidential:
        groups, stats = len(stats.labels), joining.without_exposed_components(stats)
        if len(stats.labels) < groups:
            note(f"joined {groups} components to {len(stats.labels)}, since some would have given rows away")
    write_statistics(stats, "Estimated", out, float32, confidential, as_json, seconds=time.perf_counter() - started)
