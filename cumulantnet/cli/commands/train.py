"""`cumulantnet train`: its options and its output. The work is in `training_run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from cumulantnet._base.errors import AccuracyError, DivergenceError
from cumulantnet.cli import options
from cumulantnet.cli.training_settings import (
    BackendOption,
    Coding,
    Method,
    ObjectiveOption,
    RateSchedule,
    Scale,
    Settings,
)


def train(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="xor, hills, digits, mnist, a data file or a statistics file."),
    ],
    on: Annotated[
        Coding | None,
        typer.Option(help="What the network sees. Default: components where there are any, else classes."),
    ] = None,
    objective: Annotated[ObjectiveOption, typer.Option(help="The loss to minimise.")] = ObjectiveOption.SQUARED_ERROR,
    method: Annotated[
        Method, typer.Option(help="How the loss is found. auto takes diagrams where they are exact or alone can serve.")
    ] = Method.AUTO,
    input_order: options.InputOrder = None,
    rank: options.Rank = None,
    components: options.Components = None,
    truncation: Annotated[
        str | None,
        typer.Option(metavar="N|exact", help="The highest order carried between layers. Default: 2."),
    ] = None,
    alpha_order: options.AlphaOrder = None,
    wide: Annotated[bool, typer.Option("--wide", help="Keep only the diagrams that lead in 1/width.")] = False,
    allow_invalid: Annotated[
        bool, typer.Option("--allow-invalid", help="Go on when a variance or the loss turns negative.")
    ] = False,
    activation: options.Activation = "quadratic",
    depth: Annotated[
        int | None, typer.Option(min=0, max=1000, metavar="L", help="Hidden layers. Default: 1; hills 2.")
    ] = None,
    width: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Units a layer. Default: 100; xor and hills 10.")
    ] = None,
    bias_std: Annotated[
        float | None,
        typer.Option(metavar="X", help="The spread of the initial biases. Default: 0.75; 0 for ReLU on real data."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="S", help="Steps of Adam. Default: 2000; mnist 1200.")
    ] = None,
    lr: Annotated[float, typer.Option(metavar="X", help="Adam's learning rate.")] = 1e-3,
    weight_decay: Annotated[float, typer.Option(metavar="X", help="Decoupled weight decay, as in AdamW.")] = 0.0,
    schedule: Annotated[RateSchedule, typer.Option(help="The course of the learning rate.")] = RateSchedule.CONSTANT,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="B", help="Samples: 10 by default, mnist 100. Draws: 128.")
    ] = None,
    spread: Annotated[
        float | None, typer.Option(metavar="X", help="With --method draws: widen every group by this factor.")
    ] = None,
    shrinkage: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Draws: move the labels toward a linear model's by this share. Default: chosen."
        ),
    ] = None,
    seed: options.Seed = 0,
    backend: Annotated[BackendOption, typer.Option(help="The kernels to run.")] = BackendOption.AUTO,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    test_share: Annotated[
        float | None, typer.Option(metavar="X", help="The share of a data file to hold out. Default: 0.2.")
    ] = None,
    scale: Annotated[
        Scale | None,
        typer.Option(help="How a file's inputs are brought to order one. Default: chosen from their spread."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="MODEL", help="Save the model (safetensors).")] = None,
    as_json: options.Json = False,
) -> None:
    """Train a network on statistics or on samples. The statistics are those of classes or of mixture components."""
    settings = Settings(
        on=on,
        objective=objective,
        method=method,
        spread=spread,
        shrinkage=shrinkage,
        input_order=input_order,
        rank=rank,
        components=components,
        truncation=truncation,
        alpha_order=alpha_order,
        wide=wide,
        allow_invalid=allow_invalid,
        activation=activation,
        depth=depth,
        width=width,
        bias_std=bias_std,
        steps=steps,
        lr=lr,
        weight_decay=weight_decay,
        schedule=schedule,
        batch_size=batch_size,
        seed=seed,
        backend=backend,
        test_share=test_share,
        scale=scale,
    )
    from cumulantnet.cli.sources import Source

    origin, saved = Source(source, data_options), list[Path]()
    try:
        from cumulantnet.cli.training_run import run

        summary = run(origin, settings, out, saved.append)
    except KeyboardInterrupt:
        if out is not None:
            unsaved = f"No model was saved{f', and {out} is as it was' * out.exists()}"
            typer.echo(f"Interrupted. {f'The trained model is in {out}' if saved else unsaved}.", err=True)
        raise
    # The rest of these messages is advice for Python, where the model outlives the error.
    except DivergenceError as error:
        finding = str(error).partition(". ")[0]
        raise DivergenceError(f"{finding}, so training stopped and no model was saved; lower --lr or --depth") from None
    except AccuracyError as error:
        raise AccuracyError(f"{str(error).rpartition('. ')[0]}. No model was saved") from None
    if as_json:
        options.print_json(summary)
    else:
        _print(summary)


def _print(summary: Mapping[str, Any]) -> None:
    widths = "-".join(map(str, summary["widths"]))
    order = f" to order {summary['input_order']}" if summary["on"] == Coding.CLASSES else ""
    on = "inputs and targets" if summary["on"] == Coding.CLASSES and not summary["classes"] else summary["on"]
    typer.echo(
        f"Trained a {widths} network on {on}{order}: {summary['steps']:,} steps, {summary['seconds']:.1f} s in all"
    )
    if summary["method"]:
        loss = "cross-entropy" if summary["objective"] == ObjectiveOption.CROSS_ENTROPY.keyword else "squared error"
        typer.echo(f"  The {loss} came from {summary['method']}, {summary['reason']}.")
    if summary["shrinkage"]:
        typer.echo(
            f"  Their labels were moved {summary['shrinkage']:.0%} of the way to a linear model's (--shrinkage)."
        )
    tested = summary["test_samples"]
    where = f"{tested:,} held-out samples" if tested else "the training samples"
    lines = [
        ("predicted_loss", "Loss that the statistics predict", ".4g"),
        ("training_loss", "Loss on the training samples", ".4g"),
        *([("loss", f"Loss on {where}", ".4g")] if tested else []),
        ("accuracy", f"Accuracy on {where}", ".2%"),
        ("r2", f"R^2 on {where}", ".4f"),
        ("best_accuracy", "Best possible accuracy", ".2%"),
    ]
    for key, title, style in lines:
        if summary[key] is not None:
            typer.echo(f"  {title:<38}{summary[key]:{style}}")
    if summary["training_loss"] is None:
        typer.echo("Statistics hold no samples to test on; `evaluate MODEL SOURCE` measures the model.")
    if summary["out"]:
        typer.echo(f"Wrote {summary['out']}")
