"""Read an ONNX file. The `onnx` package parses and checks it, and nothing in it is run as code."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.container import FilePath, container_kind
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.io.onnx_files.model import OnnxInput, OnnxModel, OnnxNode
from cumulantnet.runtime.io.onnx_files.operators import OPERATORS
from cumulantnet.runtime.networks.models import private_generator

_OLDEST_OPSET = 7  # earlier ones broadcast in another way
_STANDARD = ("", "ai.onnx")
# The operators whose constant operands are weights, and how many of their operands may be.
_WEIGHTED = dict.fromkeys(("Gemm", "MatMul", "Einsum", "Add", "Mul", "PRelu", "Conv", "ConvTranspose"), 3)
_WEIGHTED |= {name: 3 for name in OPERATORS if name.endswith("Normalization")} | {"RNN": 4, "GRU": 4, "LSTM": 4}
_NOISE_OFF = {"RandomNormal": {"scale": 0}, "RandomNormalLike": {"scale": 0}, "Dropout": {"is_off": 1}}
_USUAL_SIZES, _MOST_TRIALS = (8, 28, 32, 64, 224), 200


def load_onnx(path: FilePath) -> OnnxModel:
    name = os.fspath(path)
    file = _parsed(name)
    try:
        model = _model(file)
        with torch.no_grad(), torch.random.fork_rng([]), _without_noise(model):
            _settle_first_axis(model)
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
    inputs = [_input(item) for item in graph.input if item.name not in arrays]
    dtype = next((each.dtype for each in inputs if each.dtype.is_floating_point), None)
    if dtype is None:
        raise CumulantNetError("its input is no tensor of real numbers")
    outputs = [item.name for item in graph.output]
    nodes, stored = [], set(arrays)
    for node in _needed(file):
        attributes = {item.name: _attribute(item) for item in node.attribute}
        if node.op_type == "Constant":
            arrays[node.output[0]] = np.asarray(next(iter(attributes.values()), None))
        else:
            nodes.append(_node(node, attributes, opset, arrays))
    nodes = _with_safe_softmax(nodes, arrays, outputs)
    weights = {name for node in nodes for name in node.inputs[: _WEIGHTED.get(node.operator, 0)]} & stored
    read = {*outputs, *(name for node in nodes for name in node.inputs)}
    tensors = {name: _tensor(array, dtype, name in weights) for name, array in arrays.items() if name in read}
    return OnnxModel(nodes, tensors, inputs, outputs).eval()


def _input(item: Any) -> OnnxInput:
    from onnx import TensorProto

    kind = item.type.tensor_type
    dtypes = dict.fromkeys((TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16), torch.float32)
    dtypes |= {TensorProto.DOUBLE: torch.float64, TensorProto.BOOL: torch.bool}
    dtypes |= {TensorProto.INT64: torch.int64, TensorProto.INT32: torch.int32}
    if kind.elem_type not in dtypes:
        raise CumulantNetError(f"its input {item.name} is no tensor of real numbers")
    if any(axis.HasField("dim_value") and not axis.dim_value for axis in kind.shape.dim):
        raise CumulantNetError("its input has an axis of length 0")
    return OnnxInput(item.name, tuple(max(axis.dim_value, 0) for axis in kind.shape.dim), dtypes[kind.elem_type])


def _node(node: Any, attributes: dict[str, Any], opset: int, arrays: dict[str, Any]) -> OnnxNode:
    """What an operator meant in earlier opsets is made explicit here."""
    from onnx import TensorProto, helper

    if node.op_type == "CastLike" and node.input[1] in arrays:
        attributes["to"] = helper.np_dtype_to_tensor_dtype(arrays[node.input[1]].dtype)
    if "to" in attributes:
        known = TensorProto.DataType.items()
        kind = next((name for name, code in known if code == attributes["to"]), str(attributes["to"]))
        return OnnxNode("Cast", {"to": kind}, node.input[:1], node.output)
    operator = "Upsample" if node.op_type == "Resize" and opset < 11 else node.op_type
    if operator in ("Softmax", "LogSoftmax") and opset < 13:
        attributes = {"axis": 1, "flattens": True} | attributes
    elif operator == "Split":
        attributes["num_outputs"] = len(node.output)
    elif operator == "ConstantOfShape" and "value" in attributes:
        attributes["value"] = attributes["value"].flat[0].item()
    return OnnxNode(operator, attributes, node.input, node.output)


def _with_safe_softmax(nodes: list[OnnxNode], arrays: dict[str, Any], outputs: list[str]) -> list[OnnxNode]:
    """torch exports masked attention as Where(IsNaN(p), 0, p), which zeroes the rows that are masked throughout."""
    makers = {node.outputs[0]: node for node in nodes}
    for position, node in enumerate(nodes):
        if node.operator != "Where":
            continue
        test, softmax = makers.get(node.inputs[0]), makers.get(node.inputs[2])
        is_zero = np.array_equal(np.ravel(arrays.get(node.inputs[1], 1)), [0])
        is_guarded = is_zero and test and (test.operator, test.inputs) == ("IsNaN", node.inputs[2:])
        if is_guarded and softmax and softmax.operator == "Softmax":
            nodes[position] = OnnxNode("Softmax", softmax.attributes | {"safe": True}, softmax.inputs, node.outputs)
    read = {*outputs, *(name for node in nodes for name in node.inputs)}
    return [node for node in nodes if not read.isdisjoint(node.outputs)]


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


def _tensor(array: Any, dtype: torch.dtype, is_weight: bool) -> Tensor:
    if array.dtype.kind in "OSUc":
        raise CumulantNetError("it holds a constant that is not made of real numbers")
    if array.dtype.kind in "iub":
        return torch.from_numpy(array.copy())
    tensor = torch.from_numpy(array.astype(np.float64)).to(dtype)
    return nn.Parameter(tensor) if is_weight and tensor.ndim else tensor


@contextlib.contextmanager
def _without_noise(model: OnnxModel) -> Iterator[None]:
    noisy = {node: node.attributes for node in model.nodes if node.operator in _NOISE_OFF}
    for node, attributes in noisy.items():
        node.attributes = attributes | _NOISE_OFF[node.operator]
    yield
    for node, attributes in noisy.items():
        node.attributes = attributes


def _settle_first_axis(model: OnnxModel) -> None:
    """Run the graph, so that a node which cannot run is named now, and see whether its first axis is a batch."""
    if not any(each.sizes for each in model.inputs):
        raise CumulantNetError("its input is a single number, with no axis for a batch")
    shapes, is_fixed = _running_shapes(model), all(all(each.sizes) for each in model.inputs)
    if model.batch is None or (lead := model.inputs[model.have_batch.index(True)].sizes[0]) == 1:
        return
    shapes = [
        (lead or 3, *shape[1:]) if has_batch else shape
        for shape, has_batch in zip(shapes, model.have_batch, strict=True)
    ]
    trials = [_noise(model, shapes, is_signed) for is_signed in (False, True)]
    try:
        wholes = [model.outputs(trial) for trial in trials]
    except CumulantNetError:
        return  # an open batch that only runs with one sample
    pairs = list(zip(trials, wholes, strict=True))
    for model.batch in dict.fromkeys((1, lead or 1)):  # a fixed batch is dropped where nothing needs it
        if all(_runs_row_by_row(model, trial, whole, exactly=is_fixed) for trial, whole in pairs):
            return
    if not is_fixed:
        raise CumulantNetError(
            f"its first axis is no batch: {_mixing(model, trials[0])}. Export it with the batch first, or fixed sizes"
        )
    model.batch, model.have_batch = None, [False] * len(shapes)
    model.input_shape = shapes[0] if len(shapes) == 1 else None


def _running_shapes(model: OnnxModel) -> list[tuple[int, ...]]:
    """Shapes of the inputs that the graph runs on. Open sizes are tried from usual ones and those of the weights."""
    stored = (size for weight in model.parameters() for size in weight.shape)
    usual = list(dict.fromkeys([*_USUAL_SIZES, *stored]))[: 3 * len(_USUAL_SIZES)]
    each_input = (
        itertools.product(
            *([size] if size else usual if axis or not has_batch else [1] for axis, size in enumerate(each.sizes))
        )
        for each, has_batch in zip(model.inputs, model.have_batch, strict=True)
    )
    trials = list(itertools.islice(itertools.product(*(itertools.islice(each, 10_000) for each in each_input)), 10_000))
    trials.sort(
        key=lambda shapes: (len({size for shape in shapes for size in shape[-2:]}), sum(map(math.prod, shapes)))
    )
    errors = []
    for shapes in trials[:_MOST_TRIALS]:
        try:
            model.values(_noise(model, shapes))
        except CumulantNetError as error:
            tried = f"; tried on {', '.join(map(str, shapes))}, as the file leaves sizes open"
            errors.append(f"{error}{tried * (len(trials) > 1)}")
        else:
            return list(shapes)
    raise CumulantNetError(next((error for error in errors if "not supported" in error), errors[0]))


def _noise(model: OnnxModel, shapes: Sequence[tuple[int, ...]], is_signed: bool = False) -> list[Tensor]:
    """Whole numbers are zeros, which any index may be."""
    require_memory(8 * sum(map(math.prod, shapes)), f"an input of shape {max(shapes, key=math.prod)}")
    like = next((tensor for tensor in model.state_dict().values() if tensor.is_floating_point()), torch.empty(0))
    generator, found = private_generator(0), []
    for shape, each in zip(shapes, model.inputs, strict=True):
        uniform = torch.rand(shape, generator=generator, device="cpu").to(like)
        found.append(
            (10 * uniform - 5 if is_signed else uniform)
            if each.dtype.is_floating_point
            else (0 * uniform).to(each.dtype)
        )
    return found


def _runs_row_by_row(model: OnnxModel, given: list[Tensor], wholes: list[Tensor], exactly: bool) -> bool:
    """Whether each sample alone gives its part of the batch's output: the same numbers, and `exactly` the same axes."""
    count = len(given[model.have_batch.index(True)])
    rows = slice(None) if model.batch == 1 else slice(None, None, -(-count // 16))
    try:
        found = model.on_batch(
            [x[rows] if has_batch else x for x, has_batch in zip(given, model.have_batch, strict=True)]
        )
        for ours, whole in zip(found, wholes, strict=True):
            parts = whole.reshape(count, *ours.shape[1:]).double()
            largest = float(parts.nan_to_num(0, 0, 0).abs().max()) if parts.numel() else 0
            if (exactly and parts.squeeze().shape != whole.squeeze().shape) or not torch.allclose(
                ours.double(), parts[rows], 1e-4, 1e-4 * largest, equal_nan=True
            ):
                return False
    except (CumulantNetError, RuntimeError):
        return False
    return True


def _mixing(model: OnnxModel, given: list[Tensor]) -> str:
    """The first node with an entry that depends on two samples."""
    varies = [has_batch and x.is_floating_point() for x, has_batch in zip(given, model.have_batch, strict=True)]
    changed = [
        [x.index_fill(0, torch.tensor([row]), 2) if own else x for x, own in zip(given, varies, strict=True)]
        for row in (0, 1)
    ]
    plain, first, second = (model.values(each, keep_all=True) for each in (given, *changed))
    for position, node in enumerate(model.nodes):
        name = next(filter(None, node.outputs))
        if ((first[name] != plain[name]) & (second[name] != plain[name])).any():
            return f"layer {position} ({node.operator}) mixes along it"
    return f"the output of layer {len(model.nodes) - 1} ({model.nodes[-1].operator}) does not have it first"
