"""Hold the operations that were read against the model itself, on a batch that the recording has not seen."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.frontend.layers import has_hooks, layer_name
from cumulantnet.runtime.frontend.tracing.recorder import record_batch
from cumulantnet.runtime.frontend.tracing.sandbox import Sandbox
from cumulantnet.runtime.frontend.tracing.tape import Place, Tape
from cumulantnet.runtime.networks.models import private_generator

_SCALES = (1.0, 0.3, 3.0, 0.1, 1.0)  # of the samples; the last is made positive, for roots and logarithms


def check(model: nn.Module, tape: Tape, operations: Sequence[Callable[[Tensor], Tensor]]) -> None:
    if tape.like.is_meta:
        return
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with_gradients = tape.has_own_gradients and torch.is_grad_enabled() and bool(parameters)
    noise = torch.randn(len(_SCALES), tape.probe[0].numel(), generator=private_generator(1), device="cpu")
    noise[-1].abs_()
    samples = (noise * noise.new_tensor(_SCALES)[:, None]).to(tape.probe)
    run: Callable[[Tensor], Any] = Sandbox(model).run
    if hasattr(type(model), "takes_samples_alone") and not tape.has_draws and not any(map(has_hooks, model.modules())):
        run, samples = model, samples[:1]  # it can neither mix samples nor change
    with torch.set_grad_enabled(with_gradients):
        expected = run(samples.reshape(-1, *tape.shape).clone())
        ours = samples
        for operation in operations:
            ours = operation(ours)
    name = layer_name("", model)
    if not isinstance(expected, Tensor) or expected.numel() != ours.numel():
        raise CumulantNetError(f"cannot propagate through {name}: it does not give one output for each sample")
    expected, tolerance = expected.reshape(ours.shape), _tolerance(tape)
    if _differ(ours, expected, tolerance):
        place = _first_difference(model, tape, samples, tolerance) or Place(name, "")
        raise place.refusal(
            "on a batch it does not do what it did on one sample. It mixes the samples, depends on the size of "
            "the batch, or draws random numbers outside torch"
        )
    if with_gradients and _differ(_gradient(ours, parameters), _gradient(expected, parameters), tolerance):
        warnings.warn(
            f"{name} defines gradients of its own, as an autograd.Function or a backward hook does. The cumulants "
            f"are right, but their gradients are those of the operations in forward, which differ",
            CumulantNetWarning,
            stacklevel=2,
        )


def _first_difference(model: nn.Module, tape: Tape, samples: Tensor, tolerance: float) -> Place | None:
    """The first step that gave a number on the probe which it does not give when the probe stands among others."""
    batch = torch.cat([samples[:2].reshape(-1, *tape.shape), tape.probe[:1]])
    among_others: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    for step in record_batch(model, tape, batch).steps:
        if step.place:
            among_others[step.kind, step.place.line] += [result.flatten().double() for result in step.results.values()]
    for step in tape.steps:
        if step.place and (found := among_others[step.kind, step.place.line]):
            own, pool = next(iter(step.results.values())).detach().flatten().double(), torch.cat(found).sort().values
            above = torch.searchsorted(pool, own).clamp(max=len(pool) - 1)
            distance = torch.minimum((pool[above] - own).abs(), (pool[above - 1] - own).abs())
            if own.numel() and distance.max() > tolerance * own.abs().max():
                return step.place
    return None


def _tolerance(tape: Tape) -> float:
    """Half the digits of the coarsest type in the model. A GPU may multiply float32 with the digits of float16."""
    dtypes = {tape.probe.dtype, *(result.dtype for step in tape.steps for result in step.results.values())}
    if torch.float32 in dtypes and not tape.like.is_cpu:
        dtypes.add(torch.float16)
    return float(max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point) ** 0.5)


def _differ(ours: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Rows that are not finite on either side are left out: overflow spreads differently through a matrix."""
    rows = ours.isfinite().all(1) & expected.isfinite().all(1)
    if not rows.any() or not ours.numel():
        return False
    ours, expected = ours.detach()[rows], expected.detach()[rows]
    return bool((ours - expected).abs().max() > tolerance * expected.abs().max().clamp(min=0.01))


def _gradient(rows: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    if not rows.requires_grad:
        return rows.new_zeros(1, sum(parameter.numel() for parameter in parameters))
    weights = torch.randn(rows.shape, generator=private_generator(2), device="cpu").to(rows)
    parts = torch.autograd.grad(rows, parameters, weights, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])[None]
