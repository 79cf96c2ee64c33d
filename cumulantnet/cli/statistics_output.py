"""What `estimate` and `merge` write and print."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cumulantnet.cli.options import print_json

if TYPE_CHECKING:
    from cumulantnet.runtime.statistics.statistics import Statistics

_KEEP_IT = ". It is confidential: keep it as safe as the rows themselves"

Out = Annotated[Path, typer.Option("--out", metavar="FILE", help="The statistics file to write (safetensors).")]
Float32 = Annotated[bool, typer.Option("--float32", help="Halve the file by keeping seven digits.")]
Confidential = Annotated[
    bool, typer.Option("--confidential", help="Write statistics that give rows away, marked and for you alone.")
]


def write_statistics(
    stats: "Statistics", verb: str, out: Path, float32: bool, confidential: bool, as_json: bool, **more: object
) -> None:
    import torch

    from cumulantnet.runtime.base.memory import format_bytes

    confidential = confidential or stats.confidential
    stats.save(out, torch.float32 if float32 else None, confidential=confidential)
    if not as_json:
        typer.echo(f"{verb} {stats} from {stats.count:,} samples")
        typer.echo(f"Wrote {out} ({format_bytes(out.stat().st_size)}){_KEEP_IT * confidential}")
        return
    print_json(
        {
            "samples": stats.count,
            "inputs": stats.cumulants.width,
            "classes": None if stats.joint else stats.class_names,
            "targets": stats.target_names,
            "groups": len(stats.weights),
            "input_order": stats.cumulants.order,
            "rank": stats.subspace.rank if stats.subspace else None,
            "confidential": confidential,
            **more,
            "out": str(out),
        }
    )
