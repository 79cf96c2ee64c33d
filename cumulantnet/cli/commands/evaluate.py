"""`cumulantnet evaluate`."""

import typer

from cumulantnet.cli import options


@options.reads_data
def evaluate(
    model: options.ModelFile,
    source: options.Source,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    as_json: options.Json = False,
) -> None:
    """Measure a saved model's accuracy and loss. It uses a task's test set, or all rows of a file."""
    from cumulantnet.cli.sources import Source, samples_for
    from cumulantnet.runtime.analysis.scores import score
    from cumulantnet.runtime.storage.model_files import load_model

    network = load_model(model)
    samples, labels, _ = samples_for(network, Source(source, data_options))
    result = score(network, samples, labels)
    if as_json:
        options.print_json({"accuracy": result.accuracy, "loss": result.loss, "samples": len(labels)})
    else:
        typer.echo(f"Accuracy {result.accuracy:.2%} and loss {result.loss:.4g} on {len(labels):,} samples")
