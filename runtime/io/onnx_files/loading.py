"""Read an ONNX file. The `onnx` package parses and checks it, and nothing in it is run as code."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.container import FilePath, container_kind
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.frontend.tracing.sandbox import Sandbox
from cumulantnet.runtime.io.onnx_files.model import OnnxModel, OnnxNode
from cumulantnet.runtime.io.onnx_files.operators import OPERATORS
from cumulantnet.runtime.networks.models import private_generator

_OLDEST_OPSET = 7  # earlier ones broadcast in another way
_STANDARD = ("", "ai.onnx")
# The operators whose constant operands are weights, and how many of their operands may be.
_WEIGHTED = dict.fromkeys(("Gemm", "MatMul", "Einsum", "Add", "Mul", "PRelu", "Conv", "ConvTranspose"), 3)
_WEIGHTED |= {name: 3 for name in OPERATORS if name.endswith("Normalization")} | {"RNN": 4, "GRU": 4, "LSTM": 4}


def load_onnx(path: FilePath) -> OnnxModel:
    name = os.fspath(path)
    file = _parsed(name)
    try:
        model = _model(file)
        if model.input_shape is not None:
            _try_out(model, model.input_shape)
    except CumulantNetError as error:
        raise CumulantNetError(f"cannot load {name}: {error}") from error
    return model


def external_weights(path: Path) -> list[Path]:
    if container_kind(path):
        return []
    graph = _parsed(os.fspath(path), with_weights=False).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    return [path.parent / entry.value for item in tensors for entry in item.external_data if entry.key == "location"]


def _parsed(name: str, with_weights: bool = True) -> Any:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise CumulantNetError(f'reading {name} needs the package onnx: pip install "cumulantnet[onnx]"') from error
    try:
        require_memory(4 * os.path.getsize(name), f"reading {name}")
        file = onnx.load(name, format="protobuf", load_external_data=with_weights)
        if not file.graph.output:
            raise ValueError("it holds no graph")
        _require_known_operators(file, name)
        if with_weights:
            onnx.checker.check_model(file)
    except OSError as error:
        raise CumulantNetError(f"cannot read {name}: {error.strerror or error}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise CumulantNetError(f"{name} is damaged, or not an ONNX file: {error}") from error
    return file


def _require_known_operators(file: Any, name: str) -> None:
    used = (node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}" for node in _needed(file))
    if unknown := sorted(set(map(str, used)) - {*OPERATORS, "Constant"}):
        raise CumulantNetError(
            f"cannot load {name}: it uses ONNX operators that are not supported: {', '.join(unknown)}"
        )


def _needed(file: Any) -> list[Any]:
    """The nodes that the outputs depend on."""
    wanted, nodes = {output.name for output in file.graph.output}, []
    for node in reversed(file.graph.node):
        if not wanted.isdisjoint(node.output):
            wanted.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def _model(file: Any) -> OnnxModel:
    graph = file.graph
    opset = max((entry.version for entry in file.opset_import if entry.domain in _STANDARD), default=0)
    if opset < _OLDEST_OPSET:
        raise CumulantNetError(f"it has opset {opset}; convert it to {_OLDEST_OPSET} or later")
    arrays = {tensor.name: _array(tensor) for tensor in graph.initializer}
    inputs = [item for item in graph.input if item.name not in arrays]
    if len(inputs) != 1 or len(graph.output) != 1:
        found = (", ".join(str(item.name) for item in items) or "none" for items in (inputs, graph.output))
        raise CumulantNetError("a model needs one input and one output, and it has {} and {}".format(*found))
    nodes, stored = [], set(arrays)
    for node in _needed(file):
        attributes = {item.name: _attribute(item) for item in node.attribute}
        if node.op_type == "Constant":
            arrays[node.output[0]] = np.asarray(next(iter(attributes.values()), None))
        else:
            nodes.append(_node(node, attributes, opset))
    weights = {name for node in nodes for name in node.inputs[: _WEIGHTED.get(node.operator, 0)]} & stored
    kind, ends = inputs[0].type.tensor_type, (inputs[0].name, graph.output[0].name)
    dtype = _dtype(kind.elem_type)
    read = {ends[1], *(name for node in nodes for name in node.inputs)}
    tensors = {name: _tensor(array, dtype, name in weights) for name, array in arrays.items() if name in read}
    sizes = [axis.dim_value for axis in kind.shape.dim]  # 0 where it is left open
    shape = tuple(sizes[len(sizes) != 1 :])
    input_shape = shape if shape and min(shape) > 0 else None
    return OnnxModel(nodes, tensors, ends, input_shape, None if len(sizes) == 1 else max([*sizes[:1], 1])).eval()


def _node(node: Any, attributes: dict[str, Any], opset: int) -> OnnxNode:
    """What an operator meant in earlier opsets is made explicit here."""
    operator = "Upsample" if node.op_type == "Resize" and opset < 11 else node.op_type
    if operator in ("Softmax", "LogSoftmax") and opset < 13:
        attributes = {"axis": 1, "flattens": True} | attributes
    elif operator == "Split":
        attributes["num_outputs"] = len(node.output)
    elif operator == "ConstantOfShape" and "value" in attributes:
        attributes["value"] = attributes["value"].flat[0].item()
    return OnnxNode(operator, attributes, node.input, node.output)


def _array(tensor: Any) -> Any:
    from onnx import numpy_helper

    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise CumulantNetError(f"its tensor {tensor.name} is damaged: {error}") from error


def _attribute(attribute: Any) -> Any:
    from onnx import helper

    if attribute.type == attribute.TENSOR:
        return _array(attribute.t)
    value = helper.get_attribute_value(attribute)
    items = [
        item.decode(errors="replace") if isinstance(item, bytes) else item for item in np.array(value, object, ndmin=1)
    ]
    return items if isinstance(value, list) else items[0]


def _dtype(code: int) -> torch.dtype:
    from onnx import TensorProto

    if code not in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16):
        raise CumulantNetError("its input is no tensor of real numbers")
    return torch.float64 if code == TensorProto.DOUBLE else torch.float32


def _tensor(array: Any, dtype: torch.dtype, is_weight: bool) -> Tensor:
    if array.dtype.kind in "OSUc":
        raise CumulantNetError("it holds a constant that is not made of real numbers")
    if array.dtype.kind in "iub":
        return torch.from_numpy(array.astype(bool if array.dtype.kind == "b" else np.int64))
    tensor = torch.from_numpy(array.astype(np.float64)).to(dtype)
    return nn.Parameter(tensor) if is_weight and tensor.ndim else tensor


def _try_out(model: OnnxModel, shape: tuple[int, ...]) -> None:
    """Run one sample, so that a node which cannot run is named now. A fixed batch is dropped where nothing needs it."""
    require_memory(8 * math.prod(shape) * (model.batch or 1), f"an input of shape {shape}")
    like = next((tensor for tensor in model.state_dict().values() if tensor.is_floating_point()), torch.empty(0))
    sample = torch.rand(1, *shape, generator=private_generator(0), device="cpu").to(like)

    def run() -> Any:
        try:
            with torch.no_grad():
                return Sandbox(model).run(sample)
        except CumulantNetError as error:
            raise CumulantNetError(str(error).removeprefix("cannot propagate through ")) from error

    expected, fixed = run(), model.batch
    if fixed and fixed > 1:
        model.batch = 1
        try:
            torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
        except (AssertionError, CumulantNetError):
            model.batch = fixed
