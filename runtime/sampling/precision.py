"""The model and its input for sampling, in a precision that keeps the noise."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.sampling.forward import Forward, require_finite_parameters, tensors_of
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.statistics.cumulants import Cumulants

_PROBES, _ENTRIES_AT_ONCE = 4, 2**20
_LEAST_STEPS = 1024  # of rounding, in a standard deviation


def weight_type(model: nn.Module, x: Cumulants) -> Tensor:
    """An empty tensor with the dtype and device that the model runs in."""
    tensors = tensors_of(model).values()
    if any(map(nn.parameter.is_lazy, tensors)):
        require_finite_parameters(model)
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), x.mean)
    if like.is_meta:
        raise CumulantNetError("the model is on the meta device, and has no weights to run")
    return like.new_empty(0)


@torch.no_grad()
def sampled_model(
    model: nn.Module, shape: Sequence[int], x: Cumulants, seed: int, tolerance: float | None = None
) -> tuple[Forward, Inputs]:
    """A float64 copy of the model serves where rounding would swallow the noise of an input or of the output.

    With a `tolerance`, in output standard deviations, the copy is always tried: noise may be lost in a hidden layer.
    """
    like = weight_type(model, x)
    inputs = Inputs.of(x, like)
    own = Forward(model, shape, like, inputs, seed), inputs
    if like.dtype == torch.float64:
        return own
    is_lost = _loses_noise(*own, max(_LEAST_STEPS, 16 / (tolerance or 1)))
    if not is_lost and (tolerance is None or own[0].is_random):
        return own
    try:
        inputs = Inputs.of(x, like.double())
        precise = Forward(copy.deepcopy(model).double(), shape, like.double(), inputs, seed), inputs
    except (CumulantNetError, RuntimeError, TypeError):  # it cannot be copied, casts, or its device has no float64
        return own
    return precise if is_lost or _differ(own, precise, (tolerance or 1) / 4) else own


def _probes(forward: Forward, inputs: Inputs) -> Iterator[tuple[Inputs, Tensor]]:
    """Some groups at a time, with their outputs on the same few normal numbers."""
    normals = torch.randn(_PROBES, inputs.dimensions, generator=torch.Generator().manual_seed(0), device="cpu")
    step = max(1, _ENTRIES_AT_ONCE // normals.numel())
    for start in range(0, len(inputs), step):
        part = inputs[start : start + step]
        yield part, forward(part.rows(normals.expand(len(part), -1, -1))[:, None])[:, 0]


def _loses_noise(forward: Forward, inputs: Inputs, steps: float) -> bool:
    least = steps * torch.finfo(forward.like.dtype).eps
    for part, outputs in _probes(forward, inputs):
        at_input = ((part.std > 0) & (part.std < least * part.centres.abs())).any(1)
        at_output = outputs.std(1).norm(dim=1) < least * outputs.mean(1).norm(dim=1)
        if ((at_input | at_output) & ~part.is_point).any():
            return True
    return False


def _differ(own: tuple[Forward, Inputs], precise: tuple[Forward, Inputs], accuracy: float) -> bool:
    for (part, outputs), (_, truth) in zip(_probes(*own), _probes(*precise), strict=True):
        gap = (outputs - truth).norm(dim=2).mean(1)
        if ((gap > accuracy * truth.std(1).norm(dim=1)) & ~part.is_point).any():
            return True
    return False
