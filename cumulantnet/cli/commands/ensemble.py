"""`cumulantnet ensemble`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli import options

_USUAL_DEPTH, _SAMPLED_NETWORKS = 10, 2048
_PICTURES = (".png", ".svg", ".pdf")


def ensemble(
    source: options.Source,
    width: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="Units a layer.")] = 100,
    depth: Annotated[
        int | None,
        typer.Option(min=1, max=1000, metavar="L", help="Hidden layers. Default: 10, or fewer if --critical says so."),
    ] = None,
    activation: options.Activation = "tanh",
    weight_std: Annotated[float | None, typer.Option(metavar="S", help="Times 1/sqrt(fan-in). Default: 1.")] = None,
    bias_std: Annotated[float | None, typer.Option(metavar="S", help="Default: 0.")] = None,
    critical: Annotated[
        bool, typer.Option("--critical", help="Find the critical scales, and the depth that this width allows.")
    ] = False,
    order: Annotated[
        int | None, typer.Option(min=0, metavar="K", help="The highest power of 1/width. Default: chosen, or refused.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="The first N rows are the inputs.")] = 8,
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write one line for each layer.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the orders beside sampled networks: .png, .svg or .pdf.")
    ] = None,
    seed: options.Seed = 0,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    as_json: options.Json = False,
) -> None:
    """Average a dense network over its random weights: each layer's variance, correlation and fluctuation."""
    if critical:
        options.refuse_options({"--weight-std": weight_std, "--bias-std": bias_std}, "is what --critical finds")
    if plot and (plot.suffix.lower() not in _PICTURES or (out and plot.resolve() == out.resolve())):
        raise CumulantNetError(f"--plot {plot} must be a file of its own that ends in {', '.join(_PICTURES)}")

    from cumulantnet._base.files import write_atomically
    from cumulantnet.cli.sources import Source
    from cumulantnet.runtime.base.checks import whole_number
    from cumulantnet.runtime.ensembles import profile
    from cumulantnet.runtime.ensembles.architecture import uniform_network
    from cumulantnet.runtime.ensembles.critical import critical as critical_point
    from cumulantnet.runtime.ensembles.ensemble import MOST_ORDER, WidthSeries

    order = None if order is None else whole_number(order, "--order", 0, MOST_ORDER)
    given = Source(source, data_options)
    inputs = (given.read_task()[0] if given.is_task else given.read_file(classes_are_known=True)).samples[:rows]
    fields: dict[str, Any] = {"activation": activation, "width": width, "rows": len(inputs)}
    scales = 1.0 if weight_std is None else weight_std, bias_std or 0.0
    if critical:
        point = critical_point(activation)
        scales = point.weight_std, point.bias_std
        most = profile.greatest_depth(uniform_network(inputs, activation, width, 1, *scales))
        fields |= {"fixed_point": None if point.is_free else point.variance, "greatest_depth": most}
        depth = depth or min(max(most or 1, 1), _USUAL_DEPTH)
        if not as_json:  # before the series, which may refuse the depth
            typer.echo(_advice(*scales, fields))
    network = uniform_network(inputs, activation, width, depth or _USUAL_DEPTH, *scales)
    series = WidthSeries(network, network.inputs, order)
    by_order = profile.profile_by_order(series)
    used = len(by_order.variance) - 1
    fields |= {"weight_std": scales[0], "bias_std": scales[1], "order": used, "error": series.error(-1, used)}
    table = [(layer, *row) for layer, row in enumerate(zip(*(part[-1].tolist() for part in by_order), strict=True), 1)]
    columns = ("layer", *by_order._fields)
    if plot:
        _plot(plot, by_order, *profile.sampled_profile(network, _SAMPLED_NETWORKS, seed))
    if out:
        write_atomically(out, "".join(",".join(map(str, row)).replace("nan", "") + "\n" for row in (columns, *table)))
    if as_json:
        layers = [{k: v if math.isfinite(v) else None for k, v in zip(columns, row, strict=True)} for row in table]
        options.print_json(fields | {"layers": layers})
        return
    typer.echo(
        f"Through order {used} in 1/width, on {len(inputs)} rows. The last kernel's error is {fields['error']:.1g}."
    )
    typer.echo("".join(f"{name:>13}" for name in columns))
    for row in table:
        typer.echo("".join(f"{value:>13.4g}" for value in row).replace("nan", "  -"))
    for path in filter(None, (out, plot)):
        typer.echo(f"Wrote {path}")


def _advice(weight_std: float, bias_std: float, fields: dict[str, Any]) -> str:
    fixed, most = fields["fixed_point"], fields["greatest_depth"]
    return (
        f"Draw weights with the standard deviation {weight_std:.6g} / sqrt(fan-in), and biases with {bias_std:.6g}. "
        + ("Every variance is then a fixed point." if fixed is None else f"The variance's fixed point is {fixed:.6g}.")
        + f"\nAt width {fields['width']:,}, "
        + ("these rows set no limit to the depth." if most is None else f"stay below about {most:,} hidden layers: ")
        + "there a unit's variance differs between networks by as much as its mean." * (most is not None)
    )


def _plot(path: Path, by_order: Any, sampled: Any, errors: Any) -> None:
    from cumulantnet import plots
    from cumulantnet._base.files import replacing

    figure, axes = plots.panels(1, 3)
    layers = range(1, len(sampled.variance) + 1)
    for ax, name, orders, found, error in zip(axes, sampled._fields, by_order, sampled, errors, strict=True):
        for order, values in enumerate(orders):
            ax.plot(layers, values, linewidth=1.3, label=f"order {order}" if order else "infinite width")
        ax.errorbar(layers, found, error, fmt="ko", markersize=3, linewidth=1, label=f"{_SAMPLED_NETWORKS:,} networks")
        ax.set(xlabel="layer", ylabel=name)
        ax.locator_params(axis="x", integer=True)
    axes[2].legend(fontsize="small")
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=110, metadata={"Title": "cumulantnet ensemble"})
