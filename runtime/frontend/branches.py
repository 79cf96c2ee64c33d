"""Branches of convolutions on one image, joined into a single convolution. A local covariance can follow that."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet.runtime.frontend.graph import Concatenation, GatherNode, Index, MappedNode, Node
from cumulantnet.runtime.frontend.maps import Convolution, Image, Part, Rearrangement


def joined_branches(nodes: Sequence[Node], start: Node, like: Tensor, shape: Image | None) -> Convolution | None:
    """The last node as a convolution of `start`, if it is one. Without a shape, a convolution in it gives that."""
    if shape is None:
        parts = (node.part for node in nodes if isinstance(node, MappedNode) and node.inputs[0] is start)
        shape = next((part.shape for part in parts if isinstance(part, Convolution)), None)
    if shape is None or not any(start in node.inputs for node in nodes):
        return None
    found = {start: Convolution(torch.eye(shape[0], dtype=like.dtype, device=like.device)[..., None, None], shape)}
    for node in nodes:
        operands = [found[source] for source in node.inputs if source in found]
        if isinstance(node, GatherNode):
            result = _channels(operands[0], node.index)
        elif isinstance(node, MappedNode):
            result = _then(operands[0], node.part)
        elif not isinstance(node, Concatenation) or len(operands) == len(node.inputs):
            result = _together(operands, stacked=isinstance(node, Concatenation))
        else:
            result = None
        if result is None:
            return None
        found[node] = result
    return found[nodes[-1]]


def _positions(step: Convolution) -> int:
    return step.outputs // len(step.weight)


def _channels(step: Convolution, index: Index) -> Convolution | None:
    """Where the index takes whole channels."""
    positions = _positions(step)
    channels = index[::positions] // positions
    if not np.array_equal(index, (channels[:, None] * positions + np.arange(positions)).ravel()):
        return None
    return replace(step, weight=step.weight[torch.from_numpy(channels)])


def _is_pointwise(step: Convolution) -> bool:
    return (step.weight.shape[2:], step.stride, step.padding) == ((1, 1), (1, 1), (0, 0))


def _then(step: Convolution, part: Part) -> Convolution | None:
    if isinstance(part, Rearrangement) and part.scale is not None and part.run % _positions(step) == 0:
        return replace(step, weight=step.weight * part.scale[:: _positions(step), None, None, None].to(step.weight))
    if not isinstance(part, Convolution) or part.shape != step.output_shape:
        return None
    weight = part.ungrouped().to(step.weight)
    if _is_pointwise(step):
        weight = torch.einsum("ocyx,ci->oiyx", weight, step.weight[..., 0, 0])
        return replace(part, weight=weight, shape=step.shape, groups=1)
    if _is_pointwise(part):
        return replace(step, weight=torch.einsum("oc,ciyx->oiyx", weight[..., 0, 0], step.weight))
    return None


def _together(steps: Sequence[Convolution], stacked: bool) -> Convolution | None:
    """The sum, or the channels of all. Smaller filters are filled out with zeros."""
    first = steps[0]
    if len(steps) == 1:
        return first
    sides = first.output_shape[1:]
    if any((step.stride, step.dilation, step.output_shape[1:]) != (first.stride, (1, 1), sides) for step in steps):
        return None
    top, left = (max(step.padding[axis] for step in steps) for axis in (0, 1))
    bottom, right = (max(step.weight.shape[2 + axis] - step.padding[axis] for step in steps) for axis in (0, 1))
    weights = []
    for step in steps:
        (y, x), (height, width) = step.padding, step.weight.shape[2:]
        weights.append(functional.pad(step.weight, (left - x, right + x - width, top - y, bottom + y - height)))
    weight = torch.cat(weights) if stacked else torch.stack(weights).sum(0)
    result = replace(first, weight=weight, padding=(top, left))
    return result if result.output_shape[1:] == sides else None
