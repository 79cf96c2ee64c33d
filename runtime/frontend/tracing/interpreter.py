"""From a tape to a graph, with the parameters as they are now."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.aten import RULES, AtenCall
from cumulantnet.runtime.frontend.graph import Node, SourceNode, Symbolic, constant, joined
from cumulantnet.runtime.frontend.tracing.tape import (
    INPUT,
    Known,
    Tape,
    TapeStep,
    Traced,
    items_in,
    substituted,
    tensors_in,
)

# A register, and whether it is computed from detached weights. The joint cumulants of a value and its detached copy
# have the right gradient only if the copy has units of its own.
Key = tuple[int, bool]


def build_graph(tape: Tape, given: Mapping[int, Tensor]) -> Symbolic:
    """The model's output for one sample."""
    return _Interpreter(tape, given).output()


class _Interpreter:
    def __init__(self, tape: Tape, given: Mapping[int, Tensor]) -> None:
        self._tape = tape
        self._tensors = {
            register: tensor.clone() if register in tape.written else tensor for register, tensor in given.items()
        }
        self._views: dict[tuple[Node | bytes, ...], Node] = {}
        copies, size = len(tape.probe), tape.probe[0].numel()
        sample = Symbolic(SourceNode((), size, name="input"), (1, *tape.shape))
        self._values: dict[Key, Symbolic | CumulantNetError] = {(INPUT, False): sample.expand((copies, *tape.shape))}

    def output(self) -> Symbolic:
        tape = self._tape
        assert tape.output is not None
        wanted = self._wanted(tape.output)
        for step in tape.steps:
            if step.place is None:
                self._compute(step)
                continue
            for is_frozen in (False, True):
                if any((register, is_frozen) in wanted for register in step.results):
                    self._follow(step, is_frozen)
        output = self._value(tape.output, False).reshape([-1])
        return output[: output.size // len(tape.probe)]

    def _keys(self, operand: Traced, is_frozen: bool) -> list[Key]:
        is_frozen |= operand.is_detached
        return [(register, is_frozen and register in self._tape.trainable) for register in operand.registers]

    def _is_frozen(self, step: TapeStep, is_frozen: bool) -> bool:
        return is_frozen or self._tape.trainable.isdisjoint(step.results) or not step.has_gradients

    def _wanted(self, output: Traced) -> set[Key]:
        """What the output depends on. A model may compute anything else, such as figures for a log."""
        wanted = set(self._keys(output, False))
        for step in reversed(self._tape.steps):
            for is_frozen in (False, True):
                if step.place and any((register, is_frozen) in wanted for register in step.results):
                    for item in items_in((step.arguments, step.options), Traced):
                        wanted.update(self._keys(item, self._is_frozen(step, is_frozen)))
        return wanted

    def _compute(self, step: TapeStep) -> None:
        arguments, options = substituted(
            (step.arguments, step.options), Known, lambda known: self._tensors[known.register]
        )
        with torch.set_grad_enabled(step.has_gradients and torch.is_grad_enabled()):
            result = step.operation(*arguments, **options)
        results = tensors_in(arguments[0] if result is None and step.results else result)
        self._tensors.update(zip(step.results, results, strict=False))

    def _follow(self, step: TapeStep, is_frozen: bool) -> None:
        assert step.place is not None
        freezes = self._is_frozen(step, is_frozen)

        def operand(item: Known | Traced) -> Any:
            return self._tensor(item.register, freezes) if isinstance(item, Known) else self._value(item, freezes)

        options = {key: item for key, item in step.options.items() if key != "out"}
        arguments, options = substituted((step.arguments, options), (Known, Traced), operand)
        call = AtenCall(step.kind, step.place.name, tuple(step.results.values()), step.operation)
        try:
            if any(result.is_complex() for result in call.results):
                raise CumulantNetError("complex numbers are not followed")
            results = _by_rule(call, arguments, options)
        except CumulantNetError as error:
            raise step.place.refusal(error) from None
        for position, register in enumerate(step.results):
            result = results[position] if position < len(results) else None
            if result is None:
                reason = f"the model reads result {position} of {step.kind}, for which there is no rule"
                self._values[register, is_frozen] = step.place.refusal(reason)
            else:
                value = result if isinstance(result, Symbolic) else constant(result)
                value.node.name = value.node.name or call.name
                self._values[register, is_frozen] = value.expand(step.results[register].shape)

    def _tensor(self, register: int, is_frozen: bool) -> Tensor:
        tensor = self._tensors[register]
        tensor = tensor.detach() if is_frozen and tensor.requires_grad else tensor
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        return tensor.clone() if register in self._tape.written else tensor

    def _value(self, operand: Traced, is_frozen: bool) -> Symbolic:
        parts = []
        for key in self._keys(operand, is_frozen):
            part = constant(self._tensor(*key)) if key[0] in self._tensors else self._values[key]
            if isinstance(part, CumulantNetError):
                raise part
            parts.append(part)
        if operand.index is None:
            return Symbolic(parts[0].node, operand.shape)
        # Two reads of one view give one node, so that rules can tell that they are the same value.
        view: tuple[Node | bytes, ...] = *(part.node for part in parts), operand.index.tobytes()
        if view not in self._views:
            self._views[view] = joined(parts).take(operand.index).node
        return Symbolic(self._views[view], operand.shape)


def _by_rule(call: AtenCall, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    for rule in RULES.get(call.kind, ()):
        result = rule(call, *arguments, **options)
        if result is not NotImplemented:
            return tuple(result) if isinstance(result, tuple | list) else (result,)
    how = " with these operands" if call.kind in RULES else ""
    raise CumulantNetError(
        f"there is no rule for aten.{call.kind}{how}. "
        f"If it is part of a function that acts on each entry alone, wrap that in cumulantnet.Elementwise"
    )
