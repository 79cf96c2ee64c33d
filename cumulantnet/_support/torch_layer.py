"""What `layer` needs around the stages: dense tensors with any batch axes."""

import math
from collections.abc import Sequence

from torch import Tensor

from cumulantnet._support.shapes import batch_shape, layouts
from cumulantnet._support.torch_tables import gather


def admit(
    weight: Tensor, bias: Tensor, cumulants: Sequence[Tensor], order: int
) -> tuple[tuple[int, ...], list[Tensor]]:
    """The batch shape, and the cumulants with one axis of groups, packed from order 3 on."""
    batch = batch_shape([tensor.shape for tensor in (weight, bias, *cumulants)], order)
    grouped = [x.reshape(math.prod(batch), *x.shape[len(batch) :]).to(weight.dtype) for x in cumulants]
    return batch, [x if n < 3 else gather(x, x.shape[-1], *layouts(n)[::-1]) for n, x in enumerate(grouped, 1)]


def release(batch: tuple[int, ...], cumulants: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Dense cumulants with the batch axes restored."""
    width = cumulants[0].shape[-1]
    dense = [y if n < 3 else gather(y, width, *layouts(n)) for n, y in enumerate(cumulants, 1)]
    return tuple(y.reshape(*batch, *y.shape[1:]) for y in dense)
