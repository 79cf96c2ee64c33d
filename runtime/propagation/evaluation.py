"""One pass of cumulants through a network: the backend is chosen, the memory checked, and the blocks chained."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import format_bytes, require_memory
from cumulantnet.runtime.base.modes import as_operand, is_transformed
from cumulantnet.runtime.kernels.backends import call
from cumulantnet.runtime.kernels.kernels import LINEAR, load_kernel
from cumulantnet.runtime.networks.network import Affine
from cumulantnet.runtime.propagation.costs import Problem, estimate_plan, statement_count, whole_cumulants
from cumulantnet.runtime.propagation.factored import FactoredThird
from cumulantnet.runtime.propagation.schedule import Block, Mask, schedule
from cumulantnet.runtime.propagation.states import Hidden, Mapped, Source
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.propagation.validity import margin, nearest_valid, tolerance
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics

BACKENDS = ("auto", "torch", "numba")
# numba is faster on the CPU once compiled. A long kernel takes many seconds to compile, so it needs work to pay.
_QUICK_TO_COMPILE, _WORTH_COMPILING, _OPERATIONS_PER_TORCH_CALL = 400, 2e9, 5e6
_IS_JIT_OFF = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
_HALF_A_MINUTE_TO_COMPILE = 2000


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise CumulantNetError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")


@dataclass(frozen=True)
class Loss:
    value: Tensor
    # Where a variance was checked, and a number that is negative if it is.
    margins: dict[str, Tensor]


class Evaluation:
    """A model and an input, ready to run. `repeats` is how often the same kernels are expected to run."""

    def __init__(
        self,
        model: nn.Module,
        given: Cumulants | Statistics,
        truncation: TruncationLike,
        backend: str,
        input_shape: Sequence[int] | None,
        mask: Mask,
        repeats: int = 1,
    ) -> None:
        check_backend(backend)
        self.stats = given if isinstance(given, Statistics) else None
        self.cumulants = cumulants = given.cumulants if isinstance(given, Statistics) else given
        self.plan = schedule(model, cumulants, truncation, input_shape, mask, for_loss=self.stats is not None)
        affines = [*(block.affine for block in self.plan.blocks), self.plan.readout]
        tensors = [tensor for affine in affines for tensor in (affine.weight, affine.bias) if tensor is not None]
        self.like = tensors[0] if tensors else cumulants.mean
        _check_parameters(affines, self.like)
        self.shares = None if self.stats is None else as_operand(self.stats.weights, self.like)
        pooled = load_kernel(self.plan.specs[0], "torch").POOLED if len(self.plan.blocks) == 1 else ()
        self.source = Source(cumulants, self.like, self.shares, pooled)
        self.problem = Problem(
            self.plan.specs,
            self.plan.widths,
            self.source.groups,
            self.like.element_size(),
            self.plan.order,
            for_loss=self.stats is not None,
            gradient=torch.is_grad_enabled() and (not self.source.is_constant or any(t.requires_grad for t in tensors)),
            input_order=cumulants.order,
            rank=self.source.subspace.rank if self.source.subspace else None,
            pooled=self.source.pooled,
        )
        self.backend = self._choose(backend, repeats)
        self.costs = estimate_plan(self.problem, self.backend)
        if self.stats is not None and self.stats.targets.shape[1] != self.plan.widths[-1]:
            wanted = self.stats.targets.shape[1]
            raise CumulantNetError(f"the model has {self.plan.widths[-1]} outputs, but the targets have {wanted}")

    def _choose(self, backend: str, repeats: int) -> str:
        obstacle = _obstacle_to_numba(self.like)
        if backend == "numba":
            if obstacle:
                raise CumulantNetError(f"the numba backend {obstacle}")
            for block in self.plan.blocks:
                if block.activation.function.torch_only:
                    raise CumulantNetError(f'{block.activation.name} needs backend="torch" or "auto"')
        if backend != "auto":
            return backend
        if obstacle:
            return "torch"
        if all(not spec.mask and statement_count(spec) <= _QUICK_TO_COMPILE for spec in self.plan.specs):
            return "numba"
        work = repeats * (estimate_plan(self.problem, "numba").operations + _OPERATIONS_PER_TORCH_CALL)
        length = max(1.0, max(map(statement_count, self.plan.specs)) / _HALF_A_MINUTE_TO_COMPILE)
        return "numba" if work >= _WORTH_COMPILING * length**2 else "torch"

    def require_memory(self) -> None:
        order, width = (
            max((spec.order for spec in self.plan.specs), default=self.plan.order),
            max(self.plan.widths[1:]),
        )
        what, needed = f"carrying order {order} through {width} units", self.costs.peak_bytes
        is_dense = any(spec.order > 2 and not spec.factored for spec in self.plan.specs)
        advice = "Use fewer units or groups, or a lower rank."
        advice += " Order 2 and Truncation(3, wide=True) need far less." if is_dense else ""
        if self.like.is_cpu:
            require_memory(needed, what, advice)
        elif self.like.is_cuda and needed > torch.cuda.get_device_properties(self.like.device).total_memory:
            raise CumulantNetError(f"{what} needs {format_bytes(needed)}, more than the GPU has. {advice}")

    def require_memory_to_map(self, state: Source | Hidden, width: int, units: int, order: int) -> None:
        """For a whole cumulant that is read on request, and so is no part of the plan."""
        rank, held = (
            (self.problem.rank, state.held.order) if isinstance(state, Source) else (None, len(state.cumulants))
        )
        alone = replace(self.problem, specs=(), widths=(width, units), order=min(order, held), input_order=held)
        needed = estimate_plan(replace(alone, rank=rank), self.backend).peak_bytes if self.like.is_cpu else 0
        require_memory(needed, f"the cumulant of order {order} of {units} units", "Read only the lower orders.")

    def parameters(self, affine: Affine, width: int) -> tuple[Tensor, Tensor]:
        like = self.like
        if affine.weight is None and like.is_cpu:
            require_memory(width**2 * like.element_size(), f"the identity on {width} units, as a matrix,")
        weight = torch.eye(width, dtype=like.dtype, device=like.device) if affine.weight is None else affine.weight
        return weight, like.new_zeros(len(weight)) if affine.bias is None else affine.bias

    def walk(self, project: bool = False) -> Iterator[tuple[Block, Mapped, Hidden]]:
        """Each block, with what entered its activation and what left it."""
        self.require_memory()
        state: Source | Hidden = self.source
        for block, width in zip(self.plan.blocks, self.plan.widths, strict=False):
            demand = load_kernel(block.spec, self.backend).SLICES
            mapped = state.mapped(self.backend, block.spec, demand, *self.parameters(block.affine, width))
            state = self._activate(block, mapped, project)
            yield block, mapped, state

    def _activate(self, block: Block, mapped: Mapped, project: bool) -> Hidden:
        spec, kept, mean = block.spec, block.activation.kept, mapped.slices["r"]
        if counts := load_kernel(spec, self.backend).VERTEX_COUNTS:
            from cumulantnet.runtime.vertices.vertices import gaussian_vertices  # polynomials need not load numba

            powers, legs, series_powers = counts
            found = gaussian_vertices(
                block.activation.function,
                mean,
                mapped.slices["rs"],
                kept=kept,
                powers=powers,
                legs=legs,
                series_powers=series_powers,
            )
            extra = [found.shift, found.values, found.hermite, found.inverse_std]
        elif spec.per_unit:
            active = mean.shape[1] - kept
            extra = [
                torch.cat([mean.new_full((active,), on), mean.new_full((kept,), off)]) for on, off in block.couplings
            ]
        else:
            extra = [mean.new_full((), value) for value, _ in block.couplings]
        outputs = list(call(self.backend, spec, "activate", *mapped.slices.values(), *extra))
        level = None
        if spec.trace:
            *outputs, trace, pairings = outputs
            level = trace / pairings.clamp(min=torch.finfo(trace.dtype).tiny ** 0.75)
        if project and spec.order > 1:
            outputs[1] = nearest_valid(outputs[1])
        if spec.factored:
            return Hidden(tuple(outputs[:2]), FactoredThird(mapped.factors, *outputs[2:]), level)
        return Hidden(tuple(outputs), None, level)

    def whole(self, state: Source | Hidden, affine: Affine, width: int, order: int) -> list[Tensor]:
        """Every cumulant up to `order` after an affine map."""
        if isinstance(state, Hidden) and affine.weight is None and affine.bias is None:
            return list(state.cumulants[:order])
        return list(
            state.mapped(self.backend, *whole_cumulants(order), *self.parameters(affine, width)).slices.values()
        )

    def loss(self, checked: bool) -> Loss:
        """Eq. 55. With `checked`, the variances along the way are noted too."""
        assert self.stats is not None and self.shares is not None
        plan, margins, state = self.plan, {}, None
        checked = checked and not plan.is_safe
        for block, mapped, state in self.walk():
            if checked and "rs" in mapped.slices:
                margins[f"before {block.activation.name}"] = margin(mapped.slices["rs"])
            if checked and len(state.cumulants) > 1:
                pooling = self.shares if self.source.pooled else None
                margins[f"after {block.activation.name}"] = margin(state.cumulants[1], pooling)
        readout, width = plan.readout, plan.widths[-2]
        if state is None:
            state = Hidden(tuple(self.whole(self.source, readout, width, plan.order)))
            readout, width = Affine(None, None, readout.name), plan.widths[-1]
        (weight, bias), targets = self.parameters(readout, width), as_operand(self.stats.targets, self.like)
        backend = "torch" if self.shares.requires_grad or targets.requires_grad else self.backend
        (value,) = call(backend, LINEAR, "mean_loss", weight, state.cumulants[0], bias, self.shares, targets)
        if len(state.cumulants) > 1:
            (variance,) = call(backend, LINEAR, "variance_loss", weight, state.cumulants[1], self.shares)
            if checked:
                scale = value + self.shares @ targets.square().sum(1)
                margins[output_place(plan.readout)] = (variance + tolerance(value.dtype) * scale).detach()
            value = value + variance
        return Loss(value, margins)


def _obstacle_to_numba(like: Tensor) -> str | None:
    if not like.is_cpu or like.dtype not in (torch.float32, torch.float64):
        return f"needs float32 or float64 on the CPU, not {like.dtype} on {like.device}"
    if is_transformed():
        return 'does not support torch.func or forward mode: use backend="torch"'
    return "needs compilation, which NUMBA_DISABLE_JIT turns off" if _IS_JIT_OFF else None


def output_place(readout: Affine) -> str:
    return f"of the output, after {readout.name},"


def _check_parameters(affines: Sequence[Affine], like: Tensor) -> None:
    """Compiled loops trust their arguments."""
    if not like.is_floating_point():
        raise CumulantNetError(f"the model must hold real floating-point numbers, not {like.dtype}")
    for affine in affines:
        for tensor in (affine.weight, affine.bias):
            if tensor is not None and (tensor.dtype != like.dtype or tensor.device != like.device):
                found, expected = (f"{t.dtype} on {t.device}" for t in (tensor, like))
                raise CumulantNetError(f"{affine.name} holds {found}, but the first layer holds {expected}")
            if tensor is not None and not tensor.numel():
                raise CumulantNetError(f"{affine.name} has no units")
        if affine.weight is not None and affine.bias is not None and affine.bias.shape != affine.weight.shape[:1]:
            raise CumulantNetError(
                f"{affine.name} has {len(affine.weight)} units, but a bias of shape {tuple(affine.bias.shape)}"
            )


def require_finite_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise CumulantNetError(f"the model's parameter {name} has no values yet: run the model once")
        if parameter.numel() and not parameter.is_meta and not math.isfinite(parameter.detach().abs().max()):
            raise CumulantNetError(f"the model's parameter {name} holds NaN or infinity")
