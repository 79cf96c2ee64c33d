"""What enters an affine map: the user's input, or the result of an activation. Both give slices on demand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from cumulantnet._base.spec import KernelSpec
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import as_operand
from cumulantnet.runtime.kernels.backends import call
from cumulantnet.runtime.kernels.kernels import LINEAR
from cumulantnet.runtime.propagation.factored import FactoredThird, Factors, factors_of
from cumulantnet.runtime.propagation.supports import Supports
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.packing import packed_size

Value = TypeVar("Value")
# The order and the indices of each slice, such as (3, "rrs").
Demand = Sequence[tuple[int, str]]


def is_whole(indices: str) -> bool:
    """Whether the slice is the whole cumulant. The others are mapped from an arrangement of it."""
    return len(set(indices)) == len(indices)


@dataclass(frozen=True)
class Mapped:
    """The demanded slices of z = W x + b, and the factors of its third cumulant where it has them."""

    slices: dict[str, Tensor]
    factors: tuple[Factors, ...] = ()


@dataclass(frozen=True)
class Hidden:
    """Cumulants after an activation, with one axis of groups, packed from order 3 on."""

    cumulants: tuple[Tensor, ...]
    third: FactoredThird | None = None
    # Order 4, known only by its trace, is taken as this multiple of the three pairings of the covariance.
    level: Tensor | None = None

    def mapped(self, backend: str, spec: KernelSpec, demand: Demand, weight: Tensor, bias: Tensor) -> Mapped:
        factors, slices, fourth = tuple[Factors, ...](), dict[str, Tensor](), dict[str, Tensor]()
        for order, indices in demand:
            if order == 3 and self.third:
                factors, rrs = self.third.mapped(backend, weight)
                slices[indices] = rrs if indices == "rrs" else rrs.diagonal(dim1=1, dim2=2)
            elif order == 4 and self.level is not None:
                if not fourth:
                    found = call(backend, LINEAR, "trace_slices", slices["rs"], self.level)
                    fourth = dict(zip(("rrss", "rrrs"), found, strict=True))
                slices[indices] = fourth[indices] if indices in fourth else fourth["rrss"].diagonal(dim1=1, dim2=2)
            elif order > len(self.cumulants):
                slices[indices] = _zero_slice(slices["r"], indices)
            else:
                x = self.cumulants[order - 1]
                x = x if is_whole(indices) else call(backend, spec, f"arrange_{indices}", self.cumulants[0], x)[0]
                slices[indices] = _slice(backend, spec, indices, weight, x, bias)
        return Mapped(slices, factors)


def _zero_slice(mean: Tensor, indices: str) -> Tensor:
    """An order that is not held counts as zero, and is never made in the coordinates of the inputs."""
    (groups, width), order = mean.shape, len(indices)
    shape = [packed_size(width, order)] if is_whole(indices) and order > 2 else [width] * len(set(indices))
    require_memory(groups * math.prod(shape) * mean.element_size(), f"the cumulant of order {order} of {width} units")
    return mean.new_zeros(groups, *shape)


def _slice(backend: str, spec: KernelSpec, indices: str, weight: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    return call(backend, spec, f"slice_{indices}", weight, x, *([bias] if indices == "r" else []))[0]


class Source:
    """The user's cumulants, in the model's dtype. What is constant is prepared once and kept with them."""

    def __init__(
        self, cumulants: Cumulants, like: Tensor, shares: Tensor | None = None, pooled: Sequence[int] = ()
    ) -> None:
        """The `pooled` orders are replaced by their average over the groups, weighted by `shares`."""
        self.subspace = cumulants._reduced
        self.held = self.subspace.cumulants if self.subspace else cumulants
        self.groups = math.prod(self.held.batch_shape)
        self._like, self._shares = like, shares
        self.pooled = tuple(pooled) if shares is not None and self.groups > 1 else ()
        origins: list[Any] = [*(self.held._given or self.held._forms)]
        origins += [self.subspace.centre, self.subspace.basis, self.subspace.residual] if self.subspace else []
        self.is_constant = all(isinstance(origin, Tensor) and not origin.requires_grad for origin in origins)
        self._memo: dict[Any, Any] = {}
        if self.is_constant and not any(origin.is_inference() for origin in origins):
            state = (
                like.dtype,
                like.device,
                torch.is_inference_mode_enabled(),
                *(o._version for o in origins),
            )
            if cumulants._memo.get("state") != state:
                cumulants._memo.update(state=state, prepared={})
            self._memo = cumulants._memo["prepared"]

    def _kept(self, key: Any, make: Callable[[], Value]) -> Value:
        if key not in self._memo:
            self._memo[key] = make()
        value: Value = self._memo[key]
        return value

    def _stored(self, order: int) -> Tensor:
        x = self.held._packed(order)
        return as_operand(x.reshape(self.groups, *x.shape[len(self.held.batch_shape) :]), self._like)

    def operand(self, backend: str, spec: KernelSpec, order: int, indices: str) -> Tensor:
        """The cumulant as the stage of this slice takes it."""

        def arranged(x: Tensor) -> Tensor:
            if is_whole(indices):
                return x.contiguous()
            return call(backend, spec, f"arrange_{indices}", self._stored(1)[: len(x)].detach(), x)[0]

        shares = self._shares
        if shares is None or order not in self.pooled:
            return self._kept(indices, lambda: arranged(self._stored(order)))

        def average() -> Tensor:
            return arranged(torch.tensordot(shares, self._stored(order), 1)[None])

        if shares.requires_grad:
            return average()
        # Off the CPU the average is taken anew: comparing the shares would wait for the device.
        earlier, _ = self._memo.get((indices, "pooled"), (None, None))
        if earlier is None or not (shares.is_cpu and torch.equal(earlier, shares)):
            self._memo[indices, "pooled"] = shares.clone(), average()
        pooled: Tensor = self._memo[indices, "pooled"][1]
        return pooled

    def mapped(self, backend: str, spec: KernelSpec, demand: Demand, weight: Tensor, bias: Tensor) -> Mapped:
        noise = None
        if subspace := self.subspace:
            parts = (subspace.centre, subspace.basis, subspace.residual[None])
            centre, basis, residual = self._kept("subspace", lambda: [as_operand(part, self._like) for part in parts])
            if self.held.order > 1 and any(order == 2 for order, _ in demand):
                noise = self._covariance(backend, LINEAR, "residual", weight, residual)
            weight, bias = weight @ basis, bias + weight @ centre
        slices: dict[str, Tensor] = {}
        for order, indices in demand:
            if order > self.held.order:
                slices[indices] = _zero_slice(slices["r"], indices)
                continue
            x = self.operand(backend, spec, order, indices)
            if indices == "rs":
                z = self._covariance(backend, spec, "cov", weight, x)
            else:
                z = _slice(backend, spec, indices, weight, x, bias)
            if order == 2 and noise is not None:
                z = z + (noise if indices == "rs" else noise.diagonal(dim1=1, dim2=2))
            slices[indices] = z.expand(self.groups, *z.shape[1:]) if order in self.pooled else z
        has_third = spec.factored and self.held.order >= 3
        return Mapped(slices, (factors_of(self._stored(3), weight),) if has_third else ())

    def _covariance(self, backend: str, spec: KernelSpec, key: str, weight: Tensor, cov: Tensor) -> Tensor:
        supports = (
            self._kept((key, "supports"), lambda: Supports.of(cov)) if backend == "numba" and self.is_constant else None
        )
        return supports.mapped(weight) if supports else call(backend, spec, "slice_rs", weight, cov)[0]
