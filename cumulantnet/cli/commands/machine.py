"""The command `machine`: correlations between the hidden units of a tree machine."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import progress, tracked
from cumulantnet.cli import options

_OUTPUTS: dict[str, Any] = {"+1": 1, "1": 1, "-1": -1, "both": "both"}
_LONGEST_DENOMINATOR = 10**20
_PIECE_DIGITS = 2000
_PIECE = 10**_PIECE_DIGITS


def machine(
    name: Annotated[str, typer.Argument(metavar="parity|and|committee", help="The decoder.")],
    units: Annotated[int, typer.Option("--units", metavar="K", help="The number of hidden units.")],
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            metavar="+1|-1|both",
            help="The output asked for. Default: both for and, otherwise +1.",
        ),
    ] = None,
    simulate: Annotated[
        list[float] | None,
        typer.Option(
            "--simulate",
            metavar="LOAD",
            help="Also train five machines on LOAD random patterns per coupling. May be repeated.",
        ),
    ] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Print the correlations between a tree machine's hidden units. They are c_1 to c_K, at saturation."""
    from cumulantnet import machines
    from cumulantnet.machines._decoders import asked_outputs

    if output is not None and output not in _OUTPUTS:
        raise CumulantNetError(f"--output must be +1, -1 or both, not {output!r}")
    name, asked = name.lower(), _OUTPUTS[output] if output else None
    trained = _simulations(name, units, simulate, asked, seed) if simulate else []
    with progress("Working out the fractions"):
        exact = machines.correlations(name, units, output=asked)
    outputs = asked_outputs(name, asked)
    if json:
        options.print_json(
            {
                "machine": name,
                "units": units,
                "outputs": outputs,
                "correlations": [float(value) for value in exact],
                "fractions": [_fraction(value) for value in tracked(exact, "Writing the fractions")],
                "simulations": trained,
            }
        )
        return
    signs = " and ".join(f"{sign:+d}" for sign in outputs)
    typer.echo(f"The {'AND' if name == 'and' else name} machine at saturation: K = {units}, output {signs}")
    _print_exact(exact)
    for result in trained:
        _print_simulation(result)


def _simulations(name: str, units: int, loads: list[float], output: Any, seed: int) -> list[dict[str, Any]]:
    from cumulantnet import machines
    from cumulantnet.machines._theory import MAX_SADDLE_UNITS

    result = machines.simulate(name, units, loads, output=output, seed=seed)
    solvable = units <= MAX_SADDLE_UNITS
    return [
        {
            "load": load,
            "solved": float(result.solved[row]),
            "training_error": float(result.training_error[row]),
            "correlations": result.correlations[row].tolist(),
            "error": result.error[row].tolist(),
            "theory": machines.correlations(name, units, output=output, load=load) if solvable else None,
        }
        for row, load in enumerate(result.loads.tolist())
    ]


def _fraction(value: Fraction) -> str:
    return _digits(value.numerator) + ("" if value.denominator == 1 else f"/{_digits(value.denominator)}")


def _digits(number: int) -> str:
    """In pieces, because Python refuses to print an integer of more than 4300 digits."""
    if abs(number) < _PIECE:
        return str(number)
    high, low = divmod(abs(number), _PIECE)
    return f"{'-' * (number < 0)}{_digits(high)}{low:0{_PIECE_DIGITS}}"


def _decimal(value: Fraction) -> Decimal:
    """Holds what underflows a float. Only the leading bits are converted, since all would take quadratic time."""
    top, bottom = (max(0, part.bit_length() - 128) for part in value.as_integer_ratio())
    return Decimal(value.numerator >> top) / (value.denominator >> bottom) * Decimal(2) ** (top - bottom)


def _print_exact(exact: Sequence[Fraction]) -> None:
    columns = {"c_n": [f"{_decimal(value):.8g}" for value in exact]}
    if max(value.denominator for value in exact) < _LONGEST_DENOMINATOR:
        _print_table(columns | {"exact": [_fraction(value) for value in exact]})
    else:
        _print_table(columns)
        typer.echo("The exact fractions are long: --json gives them.")


def _print_simulation(result: dict[str, Any]) -> None:
    typer.echo(
        f"\nLoad {result['load']:.4g}: {result['solved']:.0%} of the runs stored every pattern, "
        f"and {result['training_error']:.2%} of all patterns are wrong"
    )
    headings = {"correlations": "measured", "error": "standard error", "theory": "theory at this load"}
    _print_table(
        {heading: [f"{value:z.4f}" for value in result[key]] for key, heading in headings.items() if result[key]}
    )


def _print_table(columns: dict[str, list[str]]) -> None:
    rows: list[Iterable[str]] = [["n", *columns]]
    rows += [[str(n), *cells] for n, cells in enumerate(zip(*columns.values(), strict=True), 1)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    typer.echo("\n".join("  ".join(map(str.rjust, row, widths)) for row in rows))
