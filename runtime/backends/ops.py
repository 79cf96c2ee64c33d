"""The ops that a Program calls. One that is `Launchable` can be captured: it has loops beside its torch form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape, Stage, StageCost
from cumulantnet.runtime.backends.backends import TORCH, Backend
from cumulantnet.runtime.backends.kernels import numba_stage

if TYPE_CHECKING:  # these load numba, which the torch backend does without
    from cumulantnet._support.numba_executor import Array, Pointer
    from cumulantnet.runtime.backends.capture import Capturer


class Op(Protocol):
    @property
    def name(self) -> str:
        """For plans and cache keys."""

    def cost(self, *shapes: Shape) -> StageCost: ...

    def run(self, backend: Backend, inputs: Sequence[Any], /) -> Sequence[Any]: ...


@runtime_checkable
class Launchable(Protocol):
    def can_launch(self, *shapes: Shape) -> bool: ...

    def launch(self, run: Capturer, /, *inputs: Array) -> Sequence[Array]:
        """Launch the loops that give the op's results, and leave their adjoints with `run`."""


@dataclass(frozen=True)
class KernelStage:
    """A stage of a generated kernel. The adjoints of numba skip some inputs, so a gradient by those needs torch."""

    stage: Stage
    needs_torch: bool = False

    @property
    def name(self) -> str:
        return self.stage.function.__name__

    def cost(self, *shapes: Shape) -> StageCost:
        return self.stage.cost(*shapes)

    def run(self, backend: Backend, inputs: Sequence[Any]) -> Sequence[Any]:
        return (TORCH if self.needs_torch else backend).call(self.stage, inputs)

    def can_launch(self, *shapes: Shape) -> bool:
        return not self.needs_torch

    def launch(self, run: Capturer, *inputs: Array) -> Sequence[Array]:
        return numba_stage(self.stage)(run, *inputs)


@dataclass(frozen=True)
class TorchFunction:
    """A differentiable function that returns a tensor or a tuple of them. It is the same on both backends."""

    name: str
    function: Callable[..., Any]
    declared: StageCost
    is_trained: bool  # it holds parameters of its own

    def cost(self, *shapes: Shape) -> StageCost:
        return self.declared

    def run(self, backend: Backend, inputs: Sequence[Any]) -> Sequence[Any]:
        result = self.function(*inputs)
        return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class MakeConstant:
    """`make` gives the same tensor every time, so a capture calls it once."""

    make: Callable[[], Tensor]
    shape: Shape
    name = "constant"

    def cost(self, *shapes: Shape) -> StageCost:
        return StageCost([self.shape], [Cost("elementwise", entries=math.prod(self.shape))])

    def run(self, backend: Backend, inputs: Sequence[Any]) -> Sequence[Any]:
        return (self.make(),)


class Primitive:
    """A small op with one result. Outside a capture it runs in torch on both backends."""

    name: ClassVar[str]
    operations_an_entry: ClassVar[int] = 0

    def in_torch(self, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def cost(self, *shapes: Shape) -> StageCost:
        entries = math.prod(shape := self.shape(*shapes))
        adjoint = [Cost("", entries=math.prod(own), serves=(place,)) for place, own in enumerate(shapes)]
        return StageCost([shape], [Cost("elementwise", self.operations_an_entry * entries, entries)], adjoint)

    def run(self, backend: Backend, inputs: Sequence[Any]) -> Sequence[Any]:
        return (self.in_torch(*inputs),)

    def can_launch(self, *shapes: Shape) -> bool:
        return True


def _add_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    out, left, right = data[0], data[1], data[2]
    for i in range(sizes[0]):
        out[i] = left[i] + right[i]


def accumulate(run: Capturer, total: Array, part: Array) -> None:
    run.launch(_add_loop, [part.size], [total, total, part])


class Add(Primitive):
    """The second term is broadcast to the first."""

    name, operations_an_entry = "add", 1

    def in_torch(self, *inputs: Any) -> Tensor:
        return torch.add(*inputs)

    def can_launch(self, *shapes: Shape) -> bool:
        return shapes[0] == shapes[1]

    def launch(self, run: Capturer, *inputs: Array) -> Sequence[Array]:
        out = run.empty(*inputs[0].shape)
        run.launch(_add_loop, [out.size], [out, *inputs])

        def adjoint(_: object) -> None:
            for part in filter(run.wants, inputs):
                accumulate(run, run.cotangent(part), run.cotangent(out))

        run.remember(adjoint, inputs, (out,))
        return (out,)


class AddCorrection(Add):
    """A covariance plus its correction for closely correlated units, which is None where there are none."""

    name, operations_an_entry = "close pairs", 0

    def in_torch(self, *inputs: Any) -> Tensor:
        cov, correction = inputs
        return cov if correction is None else torch.add(cov, correction)


class _Selection(Primitive):
    """The result's entries are entries of the input."""

    def places(self, shape: Shape) -> Array:
        """Where they lie in one group of the input."""
        raise NotImplementedError

    def launch(self, run: Capturer, *inputs: Array) -> Sequence[Array]:
        from cumulantnet._support.numba_tables import gather, scatter

        (source,) = inputs
        out, table = run.empty(*self.shape(source.shape)), self.places(source.shape)
        gather(run, out, source, table)
        run.remember(lambda _: scatter(run, run.cotangent(source), run.cotangent(out), table), inputs, (out,))
        return (out,)


class TakeDiagonal(_Selection):
    """(groups, m, m) -> (groups, m)."""

    name = "diagonal"

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0][:2]

    def in_torch(self, *inputs: Any) -> Tensor:
        return torch.diagonal(inputs[0], dim1=1, dim2=2)

    def places(self, shape: Shape) -> Array:
        return np.arange(shape[1], dtype=np.intp) * (shape[1] + 1)


@dataclass(frozen=True)
class Expand(_Selection):
    """(1, ...) -> (groups, ...)."""

    groups: int
    name = "expand"

    def shape(self, *shapes: Shape) -> Shape:
        return self.groups, *shapes[0][1:]

    def in_torch(self, *inputs: Any) -> Tensor:
        return Tensor.expand(inputs[0], self.shape(inputs[0].shape))

    def places(self, shape: Shape) -> Array:
        return np.tile(np.arange(math.prod(shape), dtype=np.intp), self.groups)


def _divide_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    out, top, bottom, least = data[0], data[1], data[2], data[3][0]
    for i in range(sizes[0]):
        out[i] = top[i] / (least if bottom[i] < least else bottom[i])


def _divide_adjoint_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    d_top, d_bottom, d_out, out, bottom, least = data[0], data[1], data[2], data[3], data[4], data[5][0]
    for i in range(sizes[0]):
        slope = d_out[i] / (least if bottom[i] < least else bottom[i])
        d_top[i] += slope
        if bottom[i] >= least:
            d_bottom[i] -= slope * out[i]


class Divide(Primitive):
    """Entry by entry, by something that is not negative but may vanish."""

    name = "divide"

    def in_torch(self, *inputs: Any) -> Tensor:
        top, bottom = inputs
        return torch.div(top, bottom.clamp(min=torch.finfo(top.dtype).tiny ** 0.75))

    def launch(self, run: Capturer, *inputs: Array) -> Sequence[Array]:
        top, bottom = inputs
        out, least = run.empty(*top.shape), np.array([float(np.finfo(run.dtype).tiny) ** 0.75], run.dtype)
        run.launch(_divide_loop, [out.size], [out, top, bottom, least])

        def adjoint(_: object) -> None:
            run.launch(_divide_adjoint_loop, [out.size], [*map(run.cotangent, (top, bottom, out)), out, bottom, least])

        run.remember(adjoint, inputs, (out,))
        return (out,)


def _margin_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    rows, summed, m = sizes[0], sizes[1], sizes[2]
    out, cov, shares, tolerance = data[0], data[1], data[2], data[3][0]
    least, most, poison = np.inf, 0.0, 0.0
    for row in range(rows):
        for r in range(m):
            variance = 0.0
            for g in range(summed):
                variance += shares[g] * cov[((row + g) * m + r) * m + r]
            least, most, poison = min(least, variance), max(most, abs(variance)), poison + 0 * variance
    out[0] = least + tolerance * most + poison  # min and max may drop a NaN


@dataclass(frozen=True)
class VarianceMargin(Primitive):
    """Negative if a variance lies below zero by more than `tolerance` times the largest. It has no gradient.

    It takes covariances (groups, m, m). Given the groups' shares too, it averages over the groups first.
    """

    tolerance: float
    name = "check"

    def shape(self, *shapes: Shape) -> Shape:
        return ()

    def in_torch(self, *inputs: Any) -> Tensor:
        cov, *shares = inputs
        variances: Tensor = cov.detach().diagonal(dim1=-2, dim2=-1)
        variances = shares[0].detach() @ variances if shares else variances
        return variances.min() + self.tolerance * variances.abs().max()

    def launch(self, run: Capturer, *inputs: Array) -> Sequence[Array]:
        cov, *shares = inputs
        out, (groups, m, _) = run.empty(), cov.shape
        sizes, weights = ((1, groups, m), shares[0]) if shares else ((groups, 1, m), np.ones(1, run.dtype))
        run.launch(_margin_loop, sizes, [out, cov, weights, np.array([self.tolerance], run.dtype)])
        return (out,)
