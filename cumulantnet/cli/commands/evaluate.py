"""`cumulantnet evaluate`."""

import typer

from cumulantnet.cli import options


def evaluate(
    model: options.ModelFile,
    source: options.Source,
    label: options.Label = None,
    ignore: options.Ignore = None,
    decimal: options.Decimal = None,
    data_dir: options.DataDir = None,
    as_json: options.Json = False,
) -> None:
    """Measure a saved model's accuracy and loss. It uses a task's test set, or all rows of a file."""
    from cumulantnet.cli.sources import samples_for
    from cumulantnet.runtime.analysis.scores import score
    from cumulantnet.runtime.storage.model_files import load_model

    network = load_model(model)
    samples, labels, _ = samples_for(network, source, label, data_dir, ignore, decimal)
    result = score(network, samples, labels)
    if as_json:
        options.print_json({"accuracy": result.accuracy, "loss": result.loss, "samples": len(labels)})
    else:
        typer.echo(f"Accuracy {result.accuracy:.2%} and loss {result.loss:.4g} on {len(labels):,} samples")
