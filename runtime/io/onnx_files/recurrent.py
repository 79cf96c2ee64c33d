"""ONNX's recurrent operators, step by step. Sequences are (time, batch, features)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet.runtime.io.onnx_files.windows import numbers, require

# From the input's part of the gates, the recurrent weight and bias, and the states, to the next states.
Cell = Callable[..., tuple[Tensor, ...]]


def _scan(
    cell: Cell,
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    starts: Sequence[Tensor | None],
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    require(not layout, "the layout with the batch first")
    require(lengths is None or set(numbers(lengths)) == {len(x)}, "a sequence shorter than its tensor")
    blank = torch.zeros(x.shape[1], recurrent.shape[2], dtype=x.dtype, device=x.device)
    sequences, ends = [], []
    for side in range(len(weight)):
        order = -1 if side or direction == "reverse" else 1
        input_bias, own_bias = (None, None) if bias is None else bias[side].chunk(2)
        states, outputs = tuple(blank if start is None else start[side] for start in starts), []
        for step in x.unbind()[::order]:
            states = cell(functional.linear(step, weight[side], input_bias), recurrent[side], own_bias, *states)
            outputs.append(states[0])
        sequences.append(torch.stack(outputs[::order]))
        ends.append(states)
    return torch.stack(sequences, 1), *map(torch.stack, zip(*ends, strict=True))


def rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **settings: Any
) -> tuple[Tensor, ...]:
    names = set(settings.pop("activations", ["Tanh"]))
    require(names in ({"Tanh"}, {"Relu"}), "this choice of activations")
    activation = torch.tanh if "Tanh" in names else torch.relu

    def cell(given: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor) -> tuple[Tensor, ...]:
        return (activation(given + functional.linear(h, weight, bias)),)

    return _scan(cell, x, w, r, b, lengths, [h], **settings)


def gru(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **settings: Any
) -> tuple[Tensor, ...]:
    _require_usual(settings, ["Sigmoid", "Tanh"], len(w))
    resets_last = settings.pop("linear_before_reset", 0)

    def cell(given: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor) -> tuple[Tensor, ...]:
        biases = [None] * 3 if bias is None else bias.chunk(3)
        (update, reset, new), layers = given.chunk(3, -1), list(zip(weight.chunk(3), biases, strict=True))
        reset = torch.sigmoid(reset + functional.linear(h, *layers[1]))
        new = new + (
            reset * functional.linear(h, *layers[2]) if resets_last else functional.linear(reset * h, *layers[2])
        )
        new = torch.tanh(new)
        return (new + torch.sigmoid(update + functional.linear(h, *layers[0])) * (h - new),)

    return _scan(cell, x, w, r, b, lengths, [h], **settings)


def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    _require_usual(settings, ["Sigmoid", "Tanh", "Tanh"], len(w))
    require(peepholes is None and not settings.pop("input_forget", 0), "a peephole or a coupled gate")

    def cell(given: Tensor, weight: Tensor, bias: Tensor | None, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        write, show, keep, new = (given + functional.linear(h, weight, bias)).chunk(4, -1)
        c = torch.sigmoid(keep) * c + torch.sigmoid(write) * torch.tanh(new)
        return torch.sigmoid(show) * torch.tanh(c), c

    return _scan(cell, x, w, r, b, lengths, [h, c], **settings)


def _require_usual(settings: dict[str, Any], usual: list[str], sides: int) -> None:
    require(settings.pop("activations", usual * sides) == usual * sides, "this choice of activations")
