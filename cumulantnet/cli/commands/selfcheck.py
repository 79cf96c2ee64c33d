"""cumulantnet selfcheck"""

import typer


def selfcheck() -> None:
    """Compare the published equations with the derived ones and the kernels' terms. The status is 1 if one differs."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from cumulantnet._base.progress import progress
    from cumulantnet.codegen.ensembles import kernel_recursion
    from cumulantnet.codegen.polynomial import kernel_cumulant
    from cumulantnet.diagrams.selfcheck import checks, ensemble_checks
    from cumulantnet.machines._identities import identities

    rows: list[tuple[str, str, str, list[bool]]] = []
    differences = []
    with progress("Deriving the published equations"):
        pairs = list(zip(checks(), checks(kernel_cumulant), strict=True))
        pairs += zip(ensemble_checks(), ensemble_checks(kernel_recursion), strict=True)
    for check, in_kernel in pairs:
        rests = {"derived": check.difference, "kernel": in_kernel.difference}
        rows.append((check.equation, check.subject, str(check.term_count), [rest == 0 for rest in rests.values()]))
        where = f"{check.equation}, {check.subject}"
        differences += [f"{where}: {source} - published = {rest}" for source, rest in rests.items() if rest != 0]
    rows += [("Engel", name.removeprefix("Engel: "), "", [passed]) for name, passed in identities()]

    table = Table("Published", "What", "Terms", "Derived", "Kernel", box=box.SIMPLE_HEAD, show_edge=False)
    table.columns[2].justify = "right"
    for *cells, results in rows:
        verdicts = (Text("ok", "green") if passed else Text("DIFFERS", "bold red") for passed in results)
        table.add_row(*map(Text, cells), *verdicts)
    Console().print(table)
    for difference in differences:
        typer.echo(difference)
    agreeing = sum(all(results) for *_, results in rows)
    typer.echo(f"{agreeing} of {len(rows)} checks agree.")
    if agreeing < len(rows):
        raise typer.Exit(1)
