"""Hold the operations that were read against the model itself, on a batch that tracing has not seen."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cumulantnet.runtime.frontend.layers import has_hooks, layer_name
from cumulantnet.runtime.frontend.tracing.sandbox import Sandbox
from cumulantnet.runtime.frontend.tracing.tape import Place, Tape
from cumulantnet.runtime.frontend.tracing.tracer import trace_batch
from cumulantnet.runtime.networks.models import private_generator

_SCALES = (1.0, 0.3, 3.0, 0.1, 1.0)  # of the samples; the last is made positive, for roots and logarithms


def check(model: nn.Module, tape: Tape, operations: Sequence[Callable[[Tensor], Tensor]], tracks_input: bool) -> None:
    """With `tracks_input`, a gradient by the input's cumulants is wanted."""
    if tape.like.is_meta:
        return
    noise = torch.randn(len(_SCALES), tape.probe[0].numel(), generator=private_generator(1), device="cpu")
    noise[-1].abs_()
    samples = (noise * noise.new_tensor(_SCALES)[:, None]).to(tape.probe)
    run: Callable[[Tensor], Any] = Sandbox(model).run
    if hasattr(type(model), "takes_samples_alone") and not tape.has_draws and not any(map(has_hooks, model.modules())):
        run, samples = model, samples[:1]  # it can neither mix samples nor change
    leaves: dict[str, Tensor] = {}
    if torch.is_grad_enabled() and tape.has_own_gradients:
        leaves |= {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if torch.is_grad_enabled() and tracks_input and (tape.has_own_gradients or tape.stops_gradients):
        leaves["the input"] = samples = samples.detach().requires_grad_()
    with torch.set_grad_enabled(bool(leaves)):
        expected = run(samples.reshape(-1, *tape.shape).clone())
        ours = samples
        for operation in operations:
            ours = operation(ours)
    whole = Place(layer_name("", model), "")
    if not isinstance(expected, Tensor) or expected.numel() != ours.numel():
        raise whole.refusal("it does not give one output for each sample")
    expected, tolerance = expected.reshape(ours.shape), _tolerance(tape)
    if _differ(ours, expected, tolerance):
        raise (_first_difference(model, tape, samples.detach(), tolerance) or whole).refusal(
            "on a batch it does not do what it did on one sample. It mixes the samples, depends on the size of "
            "the batch, or draws random numbers outside torch"
        )
    if leaves and (leaf := _other_gradient(ours, expected, leaves, tolerance)):
        raise whole.refusal(
            f"its gradient by {leaf} is not the derivative of its forward, as with a custom backward, a backward hook "
            f"or a detached input. Cumulants cannot follow that. For their values alone use torch.no_grad(), and to "
            f'train use fit(method="draws")'
        )


def _first_difference(model: nn.Module, tape: Tape, samples: Tensor, tolerance: float) -> Place | None:
    """The first step that gave a number on the probe which it does not give when the probe stands among others."""
    batch = torch.cat([samples[:2].reshape(-1, *tape.shape), tape.probe[:1]])
    among_others: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    for step in trace_batch(model, tape, batch).steps:
        if step.place:
            among_others[step.kind, step.place.line] += [result.flatten().cpu() for result in step.results.values()]
    for step in tape.steps:
        if step.place and (found := among_others[step.kind, step.place.line]):
            own, pool = next(iter(step.results.values())).detach().flatten().cpu(), torch.cat(found)
            own, pool = own.double(), pool.double().sort().values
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


def _other_gradient(ours: Tensor, expected: Tensor, leaves: dict[str, Tensor], tolerance: float) -> str | None:
    """A leaf by which the gradients differ. A large cotangent shows a backward that clips."""
    rows = ours.isfinite().all(1) & expected.isfinite().all(1)
    cotangent = torch.randn(ours.shape, generator=private_generator(2), device="cpu").to(ours) * rows[:, None]
    for scale in (1.0, torch.finfo(ours.dtype).max ** 0.25):
        try:
            found, wanted = (_gradients(side, [*leaves.values()], scale * cotangent) for side in (ours, expected))
        except RuntimeError:  # its backward is missing, or cannot run alone
            return next(iter(leaves))
        rounding = 100 * tolerance**2 * torch.cat(wanted).abs().max()
        for name, one, other in zip(leaves, found, wanted, strict=True):
            if one.numel() and (one - other).abs().max() > tolerance * other.abs().max() + rounding:
                return name
    return None


def _gradients(rows: Tensor, leaves: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    if not rows.requires_grad:
        return [leaf.new_zeros(leaf.numel()) for leaf in leaves]
    parts = torch.autograd.grad(rows, leaves, cotangent, retain_graph=True, materialize_grads=True)
    return [part.flatten().nan_to_num(0, 0, 0) for part in parts]
