"""`cumulantnet reproduce`: the experiments of the thesis and the letter."""

from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli import options
from cumulantnet.studies import STUDIES


def reproduce(
    study: Annotated[str, typer.Argument(metavar="STUDY", help=f"all, or one of: {', '.join(STUDIES)}.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="For figures, numbers and summary.md.")],
    quick: Annotated[bool, typer.Option("--quick", help="Few seeds, small sizes and no download.")] = False,
    seeds: Annotated[
        int | None,
        typer.Option("--seeds", min=1, max=10_000, metavar="N", help="Seeds a setting, in place of the paper's."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option("--workers", min=1, metavar="N", help="Local processes; by default one a core."),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option("--scheduler", metavar="ADDRESS", help="Run the sweeps on this Dask cluster."),
    ] = None,
    data_dir: options.DataDir = None,
) -> None:
    """Rerun the papers' experiments. Run it again with the same folder to resume."""
    if study != "all" and study not in STUDIES:
        raise CumulantNetError(f"there is no study {study!r}; choose all, or one of: {', '.join(STUDIES)}")
    if scheduler is not None:
        options.refuse_options({"--workers": workers}, "sets the local pool, and --scheduler uses none")
    if quick:
        options.refuse_options({"--data-dir": data_dir}, "has no use with --quick, which takes the 8 x 8 digits")
    if data_dir is not None and not data_dir.is_dir():
        raise CumulantNetError(f"--data-dir {data_dir} is not a folder")

    from cumulantnet.studies.runner import run_studies
    from cumulantnet.sweeps.executors import open_executor

    with open_executor(workers=workers, scheduler=scheduler) as executor:
        run_studies(
            list(STUDIES) if study == "all" else [study],
            out,
            executor,
            quick=quick,
            seeds=seeds,
            data_dir=data_dir,
            report=lambda message: typer.echo(message, err=True),
        )
    typer.echo(out / "summary.md")
