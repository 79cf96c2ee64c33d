"""Read a custom module by running its traced graph on values of the chain."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.calls import ACTIVATIONS, HANDLERS, VIEWS, activation
from cumulantnet.runtime.networks.layers import BATCH_SIZES, has_hooks, layer_name, read_layer, reader_of, reshape
from cumulantnet.runtime.networks.operations import Chain, Value
from cumulantnet.runtime.networks.tracing import ROOT, is_opaque, trace

_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"}
_SIZE_METHODS = frozenset({"size", "dim", "numel"})
_SIZE_ATTRIBUTES = frozenset({"shape", "ndim"})


@dataclass(frozen=True)
class _ByBatch:
    """A size that depends on the batch, such as x.shape: its value for each of the trial batch sizes."""

    values: dict[int, Any]


def read_custom(chain: Chain, value: Value, module: nn.Module, path: str) -> Value:
    if is_opaque(module):
        return read_layer(None, chain, value, module, layer_name(path, module))
    prefix = f"{path}." if path else ""
    chain.hooked += [layer_name(prefix + key, part) for key, part in module.named_modules() if key and has_hooks(part)]
    run = _Run(chain, module, path)
    chain.alive = run.alive
    output = run.evaluate(value)
    chain.alive = tuple
    if not isinstance(output, Value):
        raise CumulantNetError(
            f"cannot propagate through {layer_name(path, module)}: it must return one tensor that depends on its input"
        )
    return output


class _Run:
    """One pass over a graph. A node's result is a Value, a _ByBatch, or a constant."""

    def __init__(self, chain: Chain, module: nn.Module, path: str) -> None:
        self.chain, self.module, self.path = chain, module, path
        self.trace = trace(module, layer_name(path, module))
        self.results: dict[fx.Node, Any] = {}
        self.position = 0

    def alive(self) -> list[Value]:
        return [
            result
            for node, result in self.results.items()
            if isinstance(result, Value) and self.trace.last_use.get(node, 0) > self.position
        ]

    def evaluate(self, value: Value) -> Any:
        *nodes, output = self.trace.graph.nodes
        for self.position, node in enumerate(nodes):
            self.results[node] = value if node.op == "placeholder" else self._result(node)
        return self.results[output.args[0]] if isinstance(output.args[0], fx.Node) else None

    def _result(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return self._attribute(str(node.target))
        operands = [self.results[source] for source in node.all_input_nodes]
        values = [operand for operand in operands if isinstance(operand, Value)]
        if node.op == "call_module" and values:
            layer = self._attribute(str(node.target))
            return read_layer(reader_of(layer), self.chain, values[0], layer, self._name(str(node.target)))
        owner = next(reversed(node.meta["nn_module_stack"].values()))[0]
        name = f"{node.name} in {self._name(owner)}"
        kind = _kind(node)
        asks_size = kind in _SIZE_METHODS or (node.target is getattr and node.args[1] in _SIZE_ATTRIBUTES)
        if values and not asks_size:
            known = any(_base(kind) in table for table in (ACTIVATIONS, HANDLERS, VIEWS))
            return read_layer(self._call if known else None, self.chain, values[0], node, name)
        try:
            if not values and not any(isinstance(operand, _ByBatch) for operand in operands):
                return self._execute(node, BATCH_SIZES[0])
            first, second = results = [self._execute(node, batch) for batch in BATCH_SIZES]
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise CumulantNetError(f"cannot propagate through {name}: {error}") from error
        if not isinstance(first, Tensor) and first == second:
            return first
        return _ByBatch(dict(zip(BATCH_SIZES, results, strict=True)))

    def _attribute(self, target: str) -> Any:
        root, *keys = target.split(".")
        return functools.reduce(getattr, keys, self.module if root == ROOT else self.trace.constants[root])

    def _name(self, target: str) -> str:
        path = ".".join(filter(None, [self.path, target.partition(".")[2]]))
        return layer_name(path, self._attribute(target))

    def _execute(self, node: fx.Node, batch: int) -> Any:
        """Let torch run the node, with tensors that have only a shape in place of values."""

        def operand(source: fx.Node) -> Any:
            result = self.results[source]
            if isinstance(result, Value):
                return torch.empty(batch, *result.shape, device="meta")
            return result.values[batch] if isinstance(result, _ByBatch) else result

        args: Any = fx.map_arg(node.args, operand)
        kwargs: Any = fx.map_arg(node.kwargs, operand)
        if callable(node.target):
            return node.target(*args, **kwargs)
        if node.op == "call_module":
            return self._attribute(node.target)(*args, **kwargs)
        return operator.methodcaller(node.target, *args[1:], **kwargs)(args[0])

    def _call(self, chain: Chain, value: Value, node: fx.Node, name: str) -> Value:
        kind = _base(_kind(node))
        in_place = kind != _kind(node)
        if kind in VIEWS:
            if in_place or any(isinstance(argument, torch.dtype) for argument in node.args):
                raise CumulantNetError("this form of the call is not supported")
            return reshape(value, lambda batch: self._execute(node, len(batch)))
        if any(isinstance(self.results[source], _ByBatch) for source in node.all_input_nodes):
            raise CumulantNetError("its result depends on the size of the batch")
        args: Any = fx.map_arg(node.args, self.results.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, self.results.__getitem__)
        if kind in ACTIVATIONS:
            return activation(kind, in_place, chain, name, *args, **kwargs)
        result = HANDLERS[kind](chain, name, *args, **kwargs)
        return args[0].overwrite(result) if in_place and isinstance(args[0], Value) else result


def _kind(node: fx.Node) -> str:
    """The name of a tensor method, or of a function of torch or operator; empty for any other function."""
    if isinstance(node.target, str):
        return node.target
    home = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return node.target.__name__ if home in ("torch", "_operator") else ""


def _base(kind: str) -> str:
    """The name of the form that does not work in place."""
    return _AUGMENTED.get(kind, kind.removesuffix("_"))
