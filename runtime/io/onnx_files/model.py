"""An ONNX graph as a torch module."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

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


class OnnxModel(nn.Module):
    """Takes any batch of samples, flat or of `input_shape`, and runs the graph on each as a batch of one.

    Where the graph's first axis is no batch, its whole input is one sample.
    `input_shape` is None where the file leaves a size open. Weights are parameters, and other tensors buffers.
    """

    knows_input_shape = takes_samples_alone = True
    class_names = input_names = target_names = objective = None  # as a saved model has them

    def __init__(
        self,
        nodes: Iterable[OnnxNode],
        tensors: Mapping[str, Tensor],
        ends: tuple[str, str],
        input_shape: tuple[int, ...] | None,
        batch: int | None,
    ) -> None:
        """The graph takes `batch` samples, for which one is repeated, or with None one without a batch axis."""
        super().__init__()
        self.input_shape, self.ends, self.batch = input_shape, ends, batch
        for position, node in enumerate(nodes):
            self.add_module(str(position), node)
        self._keys: dict[str, str] = {}  # the file's names need not be ones that torch allows
        for position, (name, tensor) in enumerate(tensors.items()):
            self._keys[name] = key = f"{name.replace('.', '_')}:{position}"
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(key, tensor)
            else:
                self.register_buffer(key, tensor)

    def forward(self, samples: Tensor) -> Tensor:
        if self.batch is None and samples.shape == self.input_shape:  # as the file takes it
            return self.values(samples)[self.ends[1]]
        shape = self.input_shape or samples.shape[1:]
        given, wanted = ([size for size in sizes if size != 1] for sizes in (samples.shape[1:], shape))
        if not samples.ndim or (given != wanted and given != [math.prod(wanted)]):
            raise CumulantNetError(
                f"the model takes a batch of samples of shape {tuple(shape)}, not a tensor of {tuple(samples.shape)}"
            )
        samples = samples.reshape(len(samples), *shape)
        if len(samples) > 1:
            outputs: Tensor = torch.vmap(self._one, randomness="different")(samples)
            return outputs
        return self._one(samples[0] if len(samples) else samples.new_zeros(shape))[None][: len(samples)]

    @property
    def nodes(self) -> list[OnnxNode]:
        return [node for node in self.children() if isinstance(node, OnnxNode)]

    def _one(self, sample: Tensor) -> Tensor:
        output = self.values(sample if self.batch is None else sample.expand(self.batch, *sample.shape))[self.ends[1]]
        return output[0] if output.shape[:1] == (self.batch,) else output

    def values(self, given: Tensor, keep_all: bool = False) -> dict[str, Tensor]:
        """Run the graph as it stands. A value is dropped after its last use."""
        (first, last), nodes = self.ends, self.nodes
        values = {name: getattr(self, key) for name, key in self._keys.items()} | {first: given}
        last_reader = {name: node for node in nodes for name in node.inputs} | {last: None}
        for position, node in enumerate(nodes):
            try:
                results = node(*(values[name] if name else None for name in node.inputs))
                for number, name in enumerate(node.outputs[len(results) :], len(results) + 1):
                    require(not name or name not in last_reader, f"its output {number}")
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise CumulantNetError(f"layer {position} ({node.operator}): {error}") from error
            if node.operator in ("Cast", "ConstantOfShape", "RandomNormal") and results[0].is_floating_point():
                results = (results[0].to(given),)  # all reals follow the model's dtype and device
            values.update(zip(node.outputs, results, strict=False))
            for name in () if keep_all else node.inputs:
                if last_reader[name] is node:
                    values.pop(name, None)
        return values
