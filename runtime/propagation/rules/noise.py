"""Independent noise that is added to the units, at every order."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.frontend.vertices import AddedNoise
from cumulantnet.runtime.propagation.rules.rule import (
    RuleResult,
    VertexCost,
    on_whole_cumulants,
    whole_shapes,
)
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State
from cumulantnet.runtime.statistics.packing import offsets, packed_size


def added_noise_rule(block: Block, state: State, linear: LoweredMap) -> RuleResult:
    def added(*cumulants: Tensor) -> Sequence[Tensor]:
        return added_noise_cumulants(block.vertex, cumulants, block.order)

    cost = VertexCost(operations=sum(map(math.prod, whole_shapes(block, 1))))
    return on_whole_cumulants(block, linear, "added noise", added, state.whole(linear, block.held), cost)


def added_noise_cumulants(vertex: AddedNoise, cumulants: Sequence[Tensor], order: int) -> tuple[Tensor, ...]:
    """Cumulants of independent values add."""
    like, results = cumulants[0], []
    groups, width = like.shape
    for n, x, added in itertools.zip_longest(range(1, order + 1), cumulants[:order], vertex.noise.cumulants(order)):
        if x is None:
            x = like.new_zeros((groups, width, width) if n == 2 else (groups, packed_size(width, n)))
        if added is not None:
            # Of the packed tuples that start with r, (r, ..., r) is the last.
            diagonal = np.arange(width) * (width + 1) if n == 2 else offsets(width, n)[1:] - 1
            places = torch.as_tensor(diagonal[: vertex.inputs], device=like.device)
            x = x.flatten(1).index_add(1, places, added.to(like).expand(groups, -1)).view(x.shape)
        results.append(x)
    return tuple(results)
