"""An ONNX graph as a torch module."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.io.onnx_files.operators import OPERATORS
from cumulantnet.runtime.io.onnx_files.windows import require


class OnnxNode(nn.Module):
    """One operator with its attributes. An empty name stands for an operand or result that is left out."""

    def __init__(
        self, operator: str, attributes: dict[str, Any], inputs: Iterable[str], outputs: Iterable[str]
    ) -> None:
        super().__init__()
        self.operator, self.attributes, self.inputs, self.outputs = operator, attributes, tuple(inputs), tuple(outputs)

    def forward(self, *operands: Tensor | None) -> tuple[Tensor, ...]:
        results = OPERATORS[self.operator](*operands, **self.attributes)
        return (results,) if isinstance(results, Tensor) else tuple(results)

    def _get_name(self) -> str:
        return self.operator

    def extra_repr(self) -> str:
        return f"{', '.join(self.inputs)} -> {', '.join(self.outputs)}"


class OnnxInput(NamedTuple):
    name: str
    sizes: tuple[int, ...]  # as the file has them, with 0 for an open one
    dtype: torch.dtype


class OnnxModel(nn.Module):
    """Takes any batch of samples, flat or of `input_shape`, and runs the graph on each as a batch of one.

    Where the graph's first axis is no batch, its whole input is one sample. Several inputs go by place or by name, and
    several outputs come as a tuple. `input_shape` is None where the file leaves a size open, or has several inputs.
    Weights are parameters, and other tensors buffers.
    """

    knows_input_shape = takes_samples_alone = True
    class_names = input_names = target_names = objective = None  # as a saved model has them

    def __init__(
        self,
        nodes: Iterable[OnnxNode],
        tensors: Mapping[str, Tensor],
        inputs: Sequence[OnnxInput],
        outputs: Sequence[str],
    ) -> None:
        super().__init__()
        self.inputs, self.argument_names, self.output_names = (
            tuple(inputs),
            [each.name for each in inputs],
            tuple(outputs),
        )
        # The graph takes `batch` samples, for which one is repeated. The inputs that `have_batch` get them.
        lead = next((each.sizes[0] for each in inputs if len(each.sizes) > 1), None)
        self.batch: int | None = None if lead is None else 1
        self.have_batch = [each.sizes[:1] == (lead,) for each in inputs]
        self.input_shape = (self.input_shapes[0] or None) if len(inputs) == 1 else None
        for position, node in enumerate(nodes):
            self.add_module(str(position), node)
        self._keys: dict[str, str] = {}  # the file's names need not be ones that torch allows
        for position, (name, tensor) in enumerate(tensors.items()):
            self._keys[name] = key = f"{name.replace('.', '_')}:{position}"
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(key, tensor)
            else:
                self.register_buffer(key, tensor)

    @property
    def input_shapes(self) -> list[tuple[int, ...] | None]:
        """Of one sample of each input."""
        shapes = (each.sizes[has_batch:] for each, has_batch in zip(self.inputs, self.have_batch, strict=True))
        return [shape if all(shape) else None for shape in shapes]

    def forward(self, *arguments: Any, **named: Any) -> Any:
        given = dict(zip(self.argument_names, arguments, strict=False)) | named
        if given.keys() != set(self.argument_names) or len(arguments) + len(named) != len(given):
            raise CumulantNetError(f"the model takes {', '.join(self.argument_names)}: give them as a tuple or dict")
        outputs = self.on_batch([torch.as_tensor(given[name]) for name in self.argument_names])
        return outputs if len(outputs) > 1 else outputs[0]

    def on_batch(self, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        shapes = self.input_shapes if len(given) > 1 or self.input_shape is None else [self.input_shape]
        # An input without a batch axis in the file may come as the file takes it, for all samples.
        axes = [
            None
            if not has_batch and (x.shape == shape or (shape is None and len(given) > 1 and x.ndim == len(each.sizes)))
            else 0
            for x, shape, has_batch, each in zip(given, shapes, self.have_batch, self.inputs, strict=True)
        ]
        samples = [
            x if axis is None else _as_samples(x, shape) for x, shape, axis in zip(given, shapes, axes, strict=True)
        ]
        counts = {len(x) for x, axis in zip(samples, axes, strict=True) if axis == 0}
        if len(counts) > 1:
            raise CumulantNetError(f"the inputs hold different numbers of samples: {sorted(counts)}")
        if not counts:
            return self._one(*samples)
        if (count := counts.pop()) > 1:
            outputs: tuple[Tensor, ...] = torch.vmap(self._one, tuple(axes), randomness="different")(*samples)
            return outputs
        first = (
            x if axis is None else x[0] if count else x.new_zeros(x.shape[1:])
            for x, axis in zip(samples, axes, strict=True)
        )
        return tuple(output[None][:count] for output in self._one(*first))

    @property
    def nodes(self) -> list[OnnxNode]:
        return [node for node in self.children() if isinstance(node, OnnxNode)]

    def _one(self, *sample: Tensor) -> tuple[Tensor, ...]:
        given = [
            x.expand(self.batch, *x.shape) if self.batch and has_batch else x
            for x, has_batch in zip(sample, self.have_batch, strict=True)
        ]
        return tuple(output[0] if output.shape[:1] == (self.batch,) else output for output in self.outputs(given))

    def outputs(self, given: Sequence[Tensor]) -> list[Tensor]:
        values = self.values(given)
        return [values[name] for name in self.output_names]

    def values(self, given: Sequence[Tensor], keep_all: bool = False) -> dict[str, Tensor]:
        """Run the graph as it stands. A value is dropped after its last use."""
        nodes, like = self.nodes, next((x for x in given if x.is_floating_point()), torch.empty(0))
        values = {name: getattr(self, key) for name, key in self._keys.items()}
        values |= dict(zip(self.argument_names, given, strict=True))
        last_reader = {name: node for node in nodes for name in node.inputs} | dict.fromkeys(self.output_names)
        for position, node in enumerate(nodes):
            try:
                results = node(*(values[name] if name else None for name in node.inputs))
                for number, name in enumerate(node.outputs[len(results) :], len(results) + 1):
                    require(not name or name not in last_reader, f"its output {number}")
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise CumulantNetError(f"layer {position} ({node.operator}): {error}") from error
            if node.operator in ("Cast", "ConstantOfShape", "RandomNormal") and results[0].is_floating_point():
                results = (results[0].to(like),)  # all reals follow the model's dtype and device
            values.update(zip(node.outputs, results, strict=False))
            for name in () if keep_all else node.inputs:
                if last_reader[name] is node:
                    values.pop(name, None)
        return values


def _as_samples(given: Tensor, shape: Sequence[int] | None) -> Tensor:
    shape = given.shape[1:] if shape is None else shape
    found, wanted = ([size for size in sizes if size != 1] for sizes in (given.shape[1:], shape))
    if not given.ndim or (found != wanted and found != [math.prod(wanted)]):
        raise CumulantNetError(
            f"the model takes a batch of samples of shape {tuple(shape)}, not a tensor of {tuple(given.shape)}"
        )
    return given.reshape(len(given), *shape)
