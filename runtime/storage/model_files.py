"""Models as safetensors files: the layers' arguments as JSON beside their tensors, and never a pickle."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.container import FilePath, interpreting, read_container, write_container
from cumulantnet.runtime.networks.activations import Polynomial, Quadratic
from cumulantnet.runtime.networks.layers import has_hooks, keeps_forward, layer_name
from cumulantnet.runtime.networks.network import checked_shape
from cumulantnet.runtime.statistics.labels import checked_names
from cumulantnet.runtime.statistics.objectives import checked_objective

FORMAT_VERSION = 1

_CONVOLUTION = "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode"
_POOLING = "kernel_size stride padding ceil_mode count_include_pad"
_BATCH_NORM = "num_features eps momentum affine track_running_stats"

# Part of the file format: the only classes that a file can name, and the arguments stored for each.
_ARGUMENTS: dict[type[nn.Module], str] = {
    nn.Sequential: "",
    nn.Linear: "in_features out_features bias",
    nn.Conv1d: _CONVOLUTION,
    nn.Conv2d: _CONVOLUTION,
    nn.AvgPool1d: _POOLING,
    nn.AvgPool2d: f"{_POOLING} divisor_override",
    nn.AdaptiveAvgPool1d: "output_size",
    nn.AdaptiveAvgPool2d: "output_size",
    nn.BatchNorm1d: _BATCH_NORM,
    nn.BatchNorm2d: _BATCH_NORM,
    nn.Dropout: "p inplace",
    nn.Dropout1d: "p inplace",
    nn.Dropout2d: "p inplace",
    nn.AlphaDropout: "p inplace",
    nn.Flatten: "start_dim end_dim",
    nn.Unflatten: "dim unflattened_size",
    nn.Identity: "",
    Quadratic: "alpha",
    Polynomial: "coefficients",
    nn.ReLU: "inplace",
    nn.LeakyReLU: "negative_slope inplace",
    nn.GELU: "approximate",
    nn.SiLU: "inplace",
    nn.Tanh: "",
    nn.Sigmoid: "",
    nn.Softplus: "beta threshold",
    nn.ELU: "alpha inplace",
}
_CLASSES = {kind.__name__: kind for kind in _ARGUMENTS}


def save_model(
    model: nn.Module,
    path: FilePath,
    *,
    class_names: Iterable[str] | None = None,
    input_names: Iterable[str] | None = None,
    input_shape: Sequence[int] | None = None,
    target_names: Iterable[str] | None = None,
    objective: str | None = None,
) -> None:
    """Write a (nested) nn.Sequential of supported layers, atomically.

    The names of the classes, inputs and numeric targets, the shape of one sample, and the objective that it was
    trained for become attributes of the loaded model. Where one is not given, a loaded model keeps its own.
    """
    if not isinstance(model, nn.Sequential):
        raise CumulantNetError(
            f"save_model takes an nn.Sequential and then a path, not {type(model).__name__}. "
            f"A custom module is code, which a model file never holds: save its state_dict instead"
        )
    own = vars(model)
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    tied = {}
    for name, tensor in _named_tensors(model).items():
        if first_names.setdefault(id(tensor), name) == name:
            tensors[name] = tensor
        else:
            tied[name] = first_names[id(tensor)]
    header = {
        "model": _describe(model, ""),
        "tied": tied,
        "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
        **_labels(
            own.get("class_names") if class_names is None else class_names,
            own.get("input_names") if input_names is None else input_names,
            own.get("input_shape") if input_shape is None else input_shape,
            own.get("target_names") if target_names is None else target_names,
            own.get("objective") if objective is None else objective,
        ),
    }
    try:  # a file that would not load is never written
        header = json.loads(json.dumps(header, default=lambda number: np.asarray(number).tolist()))
        _assemble(header, {name: tensor.detach() for name, tensor in tensors.items()})
    except (CumulantNetError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CumulantNetError(f"cannot save the model, since it could not be rebuilt: {error}") from error
    write_container(path, "model", FORMAT_VERSION, tensors, header)


def load_model(path: FilePath) -> nn.Sequential:
    """Read a model onto the CPU. Its `class_names`, `input_names` and `input_shape` are tuples or None."""
    container = read_container(path, "model", FORMAT_VERSION)
    with interpreting(path):
        return _assemble(container.header, container.tensors)


def _labels(class_names: Any, input_names: Any, input_shape: Any, target_names: Any, objective: Any) -> dict[str, Any]:
    return {
        "input_shape": None if input_shape is None else checked_shape(input_shape),
        "class_names": checked_names(class_names, "class_names"),
        "input_names": checked_names(input_names, "input_names"),
        "target_names": checked_names(target_names, "target_names"),
        "objective": None if objective is None else checked_objective(objective),
    }


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, model.named_buffers(remove_duplicate=False)))


def _describe(layer: nn.Module, path: str) -> dict[str, Any]:
    kind = next((base for base in type(layer).__mro__ if base in _ARGUMENTS), None)
    if kind is None or not keeps_forward(layer, kind):
        raise CumulantNetError(
            f"cannot save {layer_name(path, layer)}: a model file holds no code, so it takes only the "
            f"supported torch layers, Quadratic and Polynomial. Save the model's state_dict instead"
        )
    if has_hooks(layer) or nn.utils.parametrize.is_parametrized(layer):
        raise CumulantNetError(f"cannot save {layer_name(path, layer)}: remove its hooks or parametrizations")
    description: dict[str, Any] = {"type": kind.__name__, "training": layer.training}
    if isinstance(layer, nn.Sequential):
        children = zip(layer._modules, layer, strict=True)
        prefix = f"{path}." if path else ""
        description["layers"] = [[key, _describe(child, prefix + key)] for key, child in children]
    else:
        description["arguments"] = {
            key: layer.bias is not None if key == "bias" else getattr(layer, key) for key in _ARGUMENTS[kind].split()
        }
    return description


def _build(description: dict[str, Any]) -> nn.Module:
    if description["type"] not in _CLASSES:
        raise ValueError(f"it names the unknown layer {description['type']!r}")
    kind = _CLASSES[description["type"]]
    arguments = {key: description["arguments"][key] for key in _ARGUMENTS[kind].split()}
    layer = kind(**{key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()})
    layer.training = bool(description["training"])
    for key, child in description["layers"] if kind is nn.Sequential else ():
        layer.add_module(key, _build(child))
    return layer


def _assemble(header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Sequential:
    with torch.device("meta"):  # allocates nothing, and draws nothing from the global generator
        model = _build(header["model"])
    if not isinstance(model, nn.Sequential):
        raise ValueError("it holds no Sequential")
    parameters = dict(model.named_parameters())
    state = {name: nn.Parameter(tensor) if name in parameters else tensor for name, tensor in tensors.items()}
    state |= {name: state[first] for name, first in header["tied"].items()}
    if different := state.keys() ^ _named_tensors(model).keys():
        raise ValueError(f"its layers and its tensors disagree about {', '.join(sorted(different))}")
    model.load_state_dict(state, assign=True)
    for name in header["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    optional = header.get("target_names"), header.get("objective")
    vars(model).update(_labels(header["class_names"], header["input_names"], header["input_shape"], *optional))
    return model
