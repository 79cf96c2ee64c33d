"""Run studies into a folder, and keep one summary of all that it holds."""

import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import write_atomically
from cumulantnet.studies import STUDIES
from cumulantnet.studies.study import Context, Finding

_INTRODUCTION = """\
# Published values against ours

A value with ± is a mean and its standard error, unless its row or heading says median. A row with one seed
shows a network that was fixed in advance, which is not the paper's example.
"""


def run_studies(
    names: Sequence[str],
    out: Path,
    executor: Executor,
    *,
    quick: bool,
    seeds: int | None,
    data_dir: Path | None,
    report: Callable[[str], None],
) -> None:
    """A study that is refused, as for want of a download, does not keep the others from running."""
    refusals = []
    for name in names:
        report(f"{name}: {STUDIES[name].title}")
        start = time.perf_counter()
        context = Context(out / name, out / "runs", executor, quick, seeds, data_dir, progress=True)
        try:
            findings = STUDIES[name].load()(context)
        except CumulantNetError as error:
            refusals.append(f"{name}: {error}")
            continue
        record = {"quick": quick, "findings": [dataclasses.asdict(finding) for finding in findings]}
        write_atomically(out / name / "findings.json", json.dumps(record, indent=1))
        write_atomically(out / "summary.md", summary(out))
        report(f"{name}: done in {time.perf_counter() - start:.0f} s")
    if refusals:
        raise CumulantNetError("\n".join(refusals))


def summary(out: Path) -> str:
    """One table for each study that has run into this folder, now or earlier."""
    lines = [_INTRODUCTION]
    for name, study in STUDIES.items():
        try:
            record = json.loads((out / name / "findings.json").read_bytes())
            findings, quick = [Finding(**fields) for fields in record["findings"]], record["quick"]
        except (OSError, ValueError, TypeError, KeyError):
            continue
        lines += [f"## {study.title}", ""]
        if quick:
            lines += ["A quick run: few seeds and small sizes.", ""]
        lines += ["| Quantity | Published | Ours | Seeds | Note |", "| --- | --- | --- | --- | --- |"]
        for finding in findings:
            cells = ("" if cell is None else str(cell).replace("|", r"\|") for cell in dataclasses.astuple(finding))
            lines.append(f"| {' | '.join(cells)} |")
        figures = sorted((out / name).glob("*.png"))
        lines += ["", " ".join(f"[{path.stem}]({name}/{path.name})" for path in figures), ""]
    return "\n".join(lines)
