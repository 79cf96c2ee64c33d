"""The model and its input for sampling, in a precision that keeps the noise."""

import contextlib
import copy
from collections.abc import Sequence

import torch
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.sampling.forward import Forward, tensors_of
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.statistics.cumulants import Cumulants

_PROBES, _ENTRIES_AT_ONCE = 4, 2**20
_LEAST_STEPS = 1024  # of rounding, in a standard deviation


def sampled_model(model: nn.Module, shape: Sequence[int], x: Cumulants, seed: int) -> tuple[Forward, Inputs]:
    """A float64 copy of the model serves where rounding would swallow the noise of an input or of the output."""
    like = next((t for t in tensors_of(model).values() if t.is_floating_point()), x.mean).new_empty(0)
    inputs = Inputs.of(x, like)
    forward = Forward(model, shape, like, inputs, seed)
    if like.dtype != torch.float64 and _loses_noise(forward, inputs):
        # A model may refuse to be copied, cast to its own dtype, or lie on a device without float64.
        with contextlib.suppress(CumulantNetError, RuntimeError, TypeError):
            precise = Inputs.of(x, like.double())
            return Forward(copy.deepcopy(model).double(), shape, like.double(), precise, seed), precise
    return forward, inputs


@torch.no_grad()
def _loses_noise(forward: Forward, inputs: Inputs) -> bool:
    least = _LEAST_STEPS * torch.finfo(forward.like.dtype).eps
    normals = torch.randn(_PROBES, inputs.dimensions, generator=torch.Generator().manual_seed(0), device="cpu")
    step = max(1, _ENTRIES_AT_ONCE // normals.numel())
    for start in range(0, len(inputs), step):
        part = inputs[start : start + step]
        rows = part.rows(normals.expand(len(part), -1, -1))
        outputs = forward(rows[:, None])[:, 0]
        std = part.spread if part.spread.ndim == 2 else part.spread.diagonal(dim1=1, dim2=2).sqrt()
        at_input = ((std > 0) & (std < least * part.mean.abs())).any(1)
        at_output = outputs.std(1).norm(dim=1) < least * outputs.mean(1).norm(dim=1)
        if ((at_input | at_output) & ~part.is_point).any():
            return True
    return False
