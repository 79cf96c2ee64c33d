"""cumulantnet selfcheck"""

import typer


def selfcheck() -> None:
    """Derive the published equations and compare them symbolically. The exit status is 1 if one differs."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from cumulantnet.diagrams.selfcheck import checks
    from cumulantnet.machines._identities import identities

    results = [(check, check.difference) for check in checks()]
    rows = [(check.equation, check.subject, str(check.term_count), rest == 0) for check, rest in results]
    rows += [("Engel", name.removeprefix("Engel: "), "", passed) for name, passed in identities()]

    table = Table("Published", "What", "Terms", "Result", box=box.SIMPLE_HEAD, show_edge=False)
    table.columns[2].justify = "right"
    for *cells, passed in rows:
        table.add_row(*map(Text, cells), Text("ok", "green") if passed else Text("DIFFERS", "bold red"))
    Console().print(table)
    for check, rest in results:
        if rest != 0:
            typer.echo(f"{check.equation}, {check.subject}: derived - published = {rest}")
    agreeing = sum(passed for *_, passed in rows)
    typer.echo(f"{agreeing} of {len(rows)} checks agree.")
    if agreeing < len(rows):
        raise typer.Exit(1)
