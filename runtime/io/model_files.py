"""Models as safetensors files: the layers' arguments as JSON beside their tensors, and never a pickle."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import checked_path
from cumulantnet.runtime.base.container import FilePath, container_kind, interpreting, read_container, write_container
from cumulantnet.runtime.base.names import checked_names
from cumulantnet.runtime.frontend.network import checked_shape
from cumulantnet.runtime.io.layer_descriptions import build, describe, require_shallow
from cumulantnet.runtime.io.onnx_files.loading import load_onnx
from cumulantnet.runtime.statistics.objectives import LIKELIHOOD, checked_objective

FORMAT_VERSION = 3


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
    trained for become attributes of the loaded model. Where one is not given, a loaded or trained model keeps its own.
    """
    if not isinstance(model, nn.Sequential):
        raise CumulantNetError(
            f"save_model takes an nn.Sequential and then a path, not {type(model).__name__}. "
            f"A custom module is code, which a model file never holds: save its state_dict instead"
        )
    require_shallow(model)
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
        "model": describe(model),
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


def load_model(path: FilePath) -> Any:
    """Read a saved model, or a file named *.onnx, onto the CPU: the one as an nn.Sequential, the other an nn.Module.

    Its `class_names`, `input_names` and `input_shape` are tuples or None.
    """
    if str(checked_path(path)).lower().endswith(".onnx") and container_kind(path) is None:
        return load_onnx(path)
    container = read_container(path, "model", FORMAT_VERSION)
    with interpreting(path):
        return _assemble(container.header, container.tensors)


def _labels(class_names: Any, input_names: Any, input_shape: Any, target_names: Any, objective: Any) -> dict[str, Any]:
    return {
        "input_shape": None if input_shape is None else checked_shape(input_shape),
        "class_names": checked_names(class_names, "class_names"),
        "input_names": checked_names(input_names, "input_names"),
        "target_names": checked_names(target_names, "target_names"),
        "objective": None if objective is None else checked_objective(objective, LIKELIHOOD),
    }


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, model.named_buffers(remove_duplicate=False)))


def _assemble(header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Sequential:
    with torch.device("meta"):  # allocates nothing, and draws nothing from the global generator
        model = build(header["model"])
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
