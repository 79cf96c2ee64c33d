"""`cumulantnet evaluate`."""

import dataclasses
from typing import TYPE_CHECKING

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli import options
from cumulantnet.cli.training_settings import ObjectiveOption

if TYPE_CHECKING:
    from torch import nn


def evaluate(
    model: options.ModelFile,
    source: options.Source,
    data_options: options.DataOptions = options.NO_DATA_OPTIONS,
    as_json: options.Json = False,
) -> None:
    """Measure a saved model's accuracy and loss, or its error and R^2. It uses a task's test set, or a whole file."""
    from cumulantnet.cli.sources import Source, samples_for
    from cumulantnet.runtime.analysis.scores import score
    from cumulantnet.runtime.io.model_files import load_model

    network = load_model(model)
    if data_options.target or getattr(network, "target_names", None):
        fields, text = _regression(network, source, data_options)
    else:
        samples, labels, _ = samples_for(network, Source(source, data_options))
        result = score(network, samples, labels)
        fields, kind = {"accuracy": result.accuracy, "loss": result.loss, "samples": len(labels)}, ""
        if result.objective == ObjectiveOption.CROSS_ENTROPY.keyword:
            fields["objective"], kind = result.objective, " (cross-entropy)"
        text = f"Accuracy {result.accuracy:.2%} and loss {result.loss:.4g}{kind} on {len(labels):,} samples"
    if as_json:
        options.print_json(fields)
    else:
        typer.echo(text)


def _regression(network: "nn.Module", source: str, data_options: options.DataOptions) -> tuple[dict[str, object], str]:
    """The targets are the columns that the model was trained on, unless --target names others."""
    from cumulantnet.cli.sources import Source, dataset_for
    from cumulantnet.runtime.analysis.scores import regression_score

    if getattr(network, "class_names", None):
        raise CumulantNetError("--target is for regression, and this model tells classes apart; use --label")
    options.refuse_options({"--label": data_options.label}, "is for classes, and this model predicts numbers")
    known = list(getattr(network, "target_names", None) or ())
    wanted = data_options.target or known
    dataset = dataset_for(network, Source(source, dataclasses.replace(data_options, target=wanted)))
    targets, found = dataset.targets, dataset.target_names
    assert targets is not None
    if found and sorted(found) == sorted(known) and len(set(known)) == len(known):
        targets = targets[:, [found.index(name) for name in known]]
    loss, r2 = regression_score(network, dataset.samples, targets)
    rmse = (loss / targets.shape[1]) ** 0.5
    text = f"Squared error {loss:.4g} (root mean {rmse:.4g}) and R^2 {r2:.4f} on {len(targets):,} samples"
    return {"loss": loss, "rmse": rmse, "r2": r2, "samples": len(targets)}, text
