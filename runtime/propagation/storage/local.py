"""Covariances that are diagonal, or local in an image. Both are exact, and are kept while they are cheaper."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from torch import Tensor

from cumulantnet._support.interface import Shape, Slice
from cumulantnet.runtime.frontend.maps import Convolution, Image, Part, Rearrangement, RowMap
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.storage import bands
from cumulantnet.runtime.propagation.storage.state import LoweredMap, Mapped, diagonal, for_all_groups

# Rows of a dense covariance that are written out at once, on their way through a map that is not local.
_ROW_ENTRIES = 2**22


@dataclass(frozen=True)
class Diagonal:
    variance: Value  # (groups, width), or (1, width) where all groups share it
    groups: int

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        if linear.operator or linear.is_shift:
            return _slice(self, linear, wanted)
        builder, weight, (count, n), m = linear.builder, linear.weight, self.variance.shape, linear.outputs
        if wanted.indices == "rr":
            work = 2 * count * m * n
            found = builder.compute("map variance", _variances, weight, self.variance, shape=(count, m), products=work)
        else:
            found = builder.compute(
                "map variance",
                _covariance,
                weight,
                self.variance,
                shape=(count, m, m),
                products=2 * count * m * m * n,
                scratch=count * m * n,
                sides=((0, 1), (0,)),
            )
        return for_all_groups(builder, found, self.groups)

    def after(self, builder: Builder, part: Part) -> Sparse | None:
        if isinstance(part, Rearrangement):
            shape, tracked = (self.variance.shape[0], part.outputs), _is_trained(part)
            variance = builder.compute(
                "rearrange", partial(_rearranged, part), self.variance, shape=shape, tracked=tracked
            )
            return Diagonal(variance, self.groups)
        step = part.as_convolution(None) if isinstance(part, RowMap) else part
        return self.as_image(builder, step.shape).after(builder, step) if step else None

    def as_image(self, builder: Builder, shape: Image | None = None) -> Local:
        """Without a shape, as a column of single units."""
        channels, height, width = shape = shape or (1, self.variance.shape[1], 1)
        size = (self.variance.shape[0], 1, 1, height, width, channels, channels)
        return Local(
            builder.compute("band", partial(bands.from_variances, shape), self.variance, shape=size), self.groups
        )


@dataclass(frozen=True)
class Local:
    band: Value  # as `bands` describes; one band may serve all groups
    groups: int

    @property
    def units(self) -> int:
        return math.prod(bands.image_shape(self.band.shape))

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        if linear.operator or linear.is_shift:
            return _slice(self, linear, wanted)
        builder, shape, m = linear.builder, self.band.shape, linear.outputs
        pairs = sum(_size((bands.ALL, *own), (shape[0], *shape[3:])) for _, own, _ in bands.neighbours(shape))
        cov = builder.compute(
            "map band",
            bands.through_matrix,
            linear.weight,
            self.band,
            shape=(shape[0], m, m),
            products=2 * m * (pairs + shape[0] * self.units * m),
            scratch=(1 + shape[0] * (2 + shape[1] * shape[2] * self.band.tracked)) * self.units * m,
        )
        return for_all_groups(builder, cov if wanted.indices == "rs" else diagonal(builder, cov), self.groups)

    def after(self, builder: Builder, part: Part) -> Sparse | None:
        shape, tracked = self.band.shape, _is_trained(part)
        if isinstance(part, Rearrangement) and part.sources is None:
            if part.scale is None:
                return self
            function, size = partial(bands.scaled, scale=part.scale), math.prod(shape)
            band = builder.compute(
                "scale", function, self.band, shape=shape, operations=2 * size, scratch=size, tracked=tracked
            )
            return Local(band, self.groups)
        dense_products = shape[0] * (self.units + part.outputs) * part.operations
        step = part.as_convolution(bands.image_shape(shape)) if isinstance(part, RowMap) else part
        if not isinstance(step, Convolution) or step.shape != bands.image_shape(shape):
            return None
        part, tracked = step, _is_trained(step)
        half, result = bands.half_shape(shape, part), bands.convolved_shape(shape, part)
        reads = sum(_size(source, shape) for *_, source in bands.taps(shape, part))
        lines = sum(map(len, bands.lines_of_taps(shape, part)))
        products = 2 * result[5] * (reads + math.prod(half) // half[1] * lines * result[2])
        if products > dense_products * part.groups:
            return None
        scratch = 2 * math.prod(half) + 2 * math.prod(result) + (reads if tracked or self.band.tracked else 0)
        function = partial(bands.convolved, part)
        band = builder.compute(
            "convolve band", function, self.band, shape=result, products=products, scratch=scratch, tracked=tracked
        )
        return Local(band, self.groups)

    def as_image(self, builder: Builder) -> Local:
        return self


Sparse = Diagonal | Local


def carried(stored: Sparse, linear: LoweredMap) -> tuple[Sparse, Sequence[Part]]:
    """The form after as many parts of an operator as keep it sparse, and the parts that are left."""
    parts = linear.operator.parts if linear.operator else ()
    for position, part in enumerate(parts):
        if (following := stored.after(linear.builder, part)) is None:
            return stored, parts[position:]
        stored = following
    return stored, ()


def _slice(stored: Sparse, linear: LoweredMap, wanted: Slice) -> Value:
    builder, m = linear.builder, linear.outputs
    stored, rest = carried(stored, linear)
    local = stored.as_image(builder)
    band, n = local.band, local.units
    count, height = band.shape[0], band.shape[3]
    if not rest and wanted.indices == "rr":
        return for_all_groups(
            builder, builder.compute("variances", bands.variances, band, shape=(count, m)), stored.groups
        )
    if rest:
        lines = max(1, min(height, _ROW_ENTRIES * height // (count * n * n)))
        tracked = any(map(_is_trained, rest))
        rows = count * n * lines // height
        widest = max(part.outputs for part in rest)
        cov = builder.compute(
            "map band",
            partial(bands.through_rows, partial(_applied, rest), lines),
            band,
            shape=(count, m, m),
            products=count * (n + m) * sum(part.operations for part in rest),
            scratch=rows * n + (rows + count * m) * widest + 3 * count * n * m,
            tracked=tracked,
        )
    else:
        cov = builder.compute("dense", bands.dense, band, shape=(count, m, m))
    return for_all_groups(builder, cov if wanted.indices == "rs" else diagonal(builder, cov), stored.groups)


def _is_trained(part: Part) -> bool:
    """A map of rows hides its tensors, and counts as trained."""
    if isinstance(part, Rearrangement):
        return part.scale is not None and part.scale.requires_grad
    return not isinstance(part, Convolution) or part.weight.requires_grad


def _size(index: Sequence[slice], shape: Shape) -> int:
    taken = (len(range(size)[part]) for part, size in zip(index, shape, strict=False))
    return math.prod(taken) * math.prod(shape[len(index) :])


def _applied(parts: Iterable[Part], rows: Tensor) -> Tensor:
    return reduce(lambda rows, part: part(rows), parts, rows)


def _rearranged(part: Rearrangement, variance: Tensor) -> Tensor:
    return part(variance) if part.scale is None else part(variance) * part.scale.to(variance)


def _variances(weight: Tensor, variance: Tensor) -> Tensor:
    return variance @ weight.square().T


def _covariance(weight: Tensor, variance: Tensor) -> Tensor:
    return (weight * variance[:, None]) @ weight.T
