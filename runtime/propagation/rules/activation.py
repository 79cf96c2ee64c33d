"""An elementwise activation: slices of z, then couplings or vertices, then the kernel's `activate`.

Order 2 after an activation ties two units only through their own covariance. So where that is diagonal or local, each
position and each pair of neighbours is a small dense problem: a tile. All tiles go through the kernel as one batch.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from cumulantnet._base.family import QUADRATIC
from cumulantnet._base.spec import Fourth
from cumulantnet._support.interface import Shape
from cumulantnet.runtime.backends.kernels import activation_kernel, linear_kernel
from cumulantnet.runtime.backends.ops import AddCorrection, Divide
from cumulantnet.runtime.frontend.vertices import segments_of
from cumulantnet.runtime.networks.activations import named_function, side_by_side
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.rules.dressing import DressedVertices
from cumulantnet.runtime.propagation.rules.rule import RuleResult
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage import bands
from cumulantnet.runtime.propagation.storage.compressed import CompressedThird
from cumulantnet.runtime.propagation.storage.factored import FactoredThird, TracedFourth, without_overshoot
from cumulantnet.runtime.propagation.storage.folding import folded
from cumulantnet.runtime.propagation.storage.local import Diagonal, Local, Sparse, carried
from cumulantnet.runtime.propagation.storage.state import LoweredMap, Mapped, State, StorageFormat, for_all_groups
from cumulantnet.runtime.propagation.storage.whole import Whole, whole_state

_SUMMED_EDGE = "g:rs"
_IDENTITY = named_function("polynomial", 0, 1)
# Cutting tiles out and putting them back costs about as much as their kernel.
_TILE_OVERHEAD = 2
# The vertices of a unit are tabulated anew in each of its tiles, so tiles go in batches of about this many units.
_BATCH_UNITS = 2**16
ALL = bands.ALL
Neighbour = tuple[tuple[int, int], bands.Window, bands.Window]


def activation_rule(block: Block, state: State, linear: LoweredMap) -> RuleResult:
    """In tiles while they are cheaper than the dense covariance."""
    stored = state.formats[1] if state.order == 2 and block.order <= 2 else None
    if isinstance(stored, Diagonal | Local) and (linear.operator or linear.is_shift):
        stored, rest = carried(stored, linear)
        local = stored.as_image(linear.builder)
        positions = local.band.shape[3] * local.band.shape[4]
        is_cheaper = _TILE_OVERHEAD * (positions + 4 * _pair_count(local.band.shape)) < positions**2
        sizes = [block.vertex.bypass, *(units for _, units in block.vertex.function.segments)]
        if not rest and is_cheaper and not any(size % positions for size in sizes):
            mean = state.formats[0].slice(linear, linear_kernel().slices[0], Mapped())
            return RuleResult(_in_tiles(linear.builder, block, mean, local, isinstance(stored, Diagonal)))
    return dense_activation(block, state, linear)


def dense_activation(block: Block, state: State, linear: LoweredMap) -> RuleResult:
    assert block.spec is not None
    builder, spec, kernel = linear.builder, block.spec, activation_kernel(block.spec)
    if kernel.vertices:
        vertex = block.vertex
        op = DressedVertices(vertex.function, vertex.bypass, kernel.vertices, builder.dtype.itemsize, block.tolerance)
        dressed = cache(partial(builder.run, op))
        linear.vertices = lambda mean, cov: dressed(mean, cov)[1]
        linear.tolerance = block.tolerance if block.position else 0  # a first layer stays exact
    mapped = state.mapped(linear, kernel.slices, spec.factored)
    slices = [mapped.slices[wanted.indices] for wanted in kernel.slices]
    if kernel.vertices:
        *constants, correction = dressed(mapped.slices["r"], mapped.slices["rs"])
    else:
        constants = _couplings(builder, block)
    outputs = list(builder.stage(kernel.activate, *slices, *constants))
    if kernel.vertices and spec.order > 1 and _SUMMED_EDGE not in spec.mask:
        outputs[1] = builder.apply(AddCorrection(), outputs[1], correction)
    chain = block.chain
    is_deep = chain is not None and chain.is_deep(linear.outputs)
    if is_deep and spec.order > 1 and not spec.mask:
        outputs[1] = without_overshoot(builder, outputs[1])
    higher: list[StorageFormat] = []
    if spec.fourth is Fourth.TRACE:
        *outputs, trace, pairings = outputs
        higher = [TracedFourth(builder.apply(Divide(), trace, pairings), is_deep)]
    if spec.factored:
        mean, cov, gain, cp_factor, repeated, cp_weight = outputs
        third = FactoredThird(mapped.factors, gain, cp_factor, repeated, cp_weight, cov)
        if chain and (is_deep or mapped.store or chain.share(linear.outputs)):
            fold = folded(builder, mapped, gain, constants[1]) if is_deep else None
            third = CompressedThird(**vars(third), entering=mapped, chain=chain, fold=fold)
        outputs, higher = [mean, cov], [third, *higher]
    formats = (*(Whole(cumulant, outputs[0]) for cumulant in outputs), *higher)
    return RuleResult(State(formats, state.groups, linear.outputs), mapped.slices.get("rs"))


def _couplings(builder: Builder, block: Block) -> list[Value]:
    """The couplings of a polynomial. Units that pass unchanged have those of the identity."""
    assert block.spec is not None and block.spec.family is not None
    family, bypass = block.spec.family, block.vertex.bypass
    segments = [*segments_of(block.vertex.function, block.vertex.units), *[(_IDENTITY, bypass)] * bool(bypass)]
    powers = [2] if family == QUADRATIC else family.powers
    polynomials = [(dict(enumerate(function.coefficients or ())), units) for function, units in segments]
    if len(polynomials) == 1:
        return [builder.full((), polynomials[0][0].get(power, 0.0)) for power in powers]
    return [builder.vector([c.get(power, 0.0) for c, units in polynomials for _ in range(units)]) for power in powers]


def _in_tiles(builder: Builder, block: Block, mean: Value, local: Local, is_diagonal: bool) -> State:
    groups, units = mean.shape
    band = for_all_groups(builder, local.band, groups)
    channels, height, width = bands.image_shape(band.shape)
    bypass = block.vertex.bypass // (height * width)
    segments = [(f, n // (height * width)) for f, n in segments_of(block.vertex.function, block.vertex.units)]
    runs = [*(count for _, count in segments), *[bypass] * bool(bypass)]

    def activated(name: str, cut: Callable[..., tuple[Tensor, Tensor]], count: int, positions: int) -> list[Value]:
        size, identity = positions * channels, LoweredMap(builder, positions * channels)
        shapes = [(groups * count, size), (groups * count, size, size)]
        tiles = builder.compute_many(name, cut, mean, band, shapes=shapes, scratch=math.prod(shapes[1]))
        function = side_by_side((function, positions * count) for function, count in segments)
        vertex = replace(block.vertex, function=function, units=size - positions * bypass, bypass=positions * bypass)
        passed = dense_activation(replace(block, vertex=vertex), whole_state(tiles), identity)
        return passed.state.whole(identity, block.order)

    means, *covs = activated("cut positions", _positions, height * width, 1)
    means = builder.compute("join means", partial(_joined_means, band.shape), means, shape=mean.shape)
    if not covs:
        return whole_state([means])
    for batch in _batches(band.shape):
        count = sum(_area(own) for _, own, _ in batch)
        pairs = activated("cut pairs", partial(_pairs, batch, runs), count, 2)[1]
        covs.append(
            builder.compute("across", partial(_across, runs), pairs, shape=(groups * count, channels, channels))
        )
    joined = builder.compute("join tiles", partial(_joined, band.shape), *covs, shape=band.shape)
    stored: Sparse = Local(joined, groups)
    if is_diagonal:
        stored = Diagonal(builder.compute("variances", bands.variances, joined, shape=mean.shape), groups)
    return State((Whole(means, means), stored), groups, units)


def _later_neighbours(band: Shape) -> list[Neighbour]:
    """Half of the offsets. The other half are the same pairs, seen from their other end."""
    return [neighbour for neighbour in bands.neighbours(band) if neighbour[0] > bands.radii(band)]


def _batches(band: Shape) -> list[list[Neighbour]]:
    groups, _, _, height, width, channels, _ = band
    neighbours, size = _later_neighbours(band), max(1, _BATCH_UNITS // (2 * groups * height * width * channels))
    return [neighbours[start : start + size] for start in range(0, len(neighbours), size)]


def _area(window: bands.Window) -> int:
    return math.prod(side.stop - side.start for side in window)


def _pair_count(band: Shape) -> int:
    return sum(_area(own) for _, own, _ in _later_neighbours(band))


def _positions(mean: Tensor, band: Tensor) -> tuple[Tensor, Tensor]:
    ry, rx = bands.radii(band.shape)
    return bands.channels_last(mean, bands.image_shape(band.shape)).flatten(0, 2), band[:, ry, rx].flatten(0, 2)


def _joined_means(band: Shape, means: Tensor) -> Tensor:
    return means.reshape(band[0], -1, band[5]).mT.flatten(1)


def _pairs(neighbours: list[Neighbour], runs: list[int], mean: Tensor, band: Tensor) -> tuple[Tensor, Tensor]:
    """A tile's units are each run of channels with one function: of a position, and then of its neighbour."""
    centre = band[(ALL, *bands.radii(band.shape))]
    mean = bands.channels_last(mean, bands.image_shape(band.shape))
    kinds = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(runs, initial=0))]
    means, covs = [], []
    for place, own, other in neighbours:
        across = band[(ALL, *place, *own)]
        blocks = [[centre[(ALL, *own)], across.mT], [across, centre[(ALL, *other)]]]
        ends = [mean[(ALL, *own)], mean[(ALL, *other)]]
        means.append(torch.cat([end[..., kind] for kind in kinds for end in ends], -1).flatten(0, 2))
        rows = [
            torch.cat([part[..., row, column] for column in kinds for part in parts], -1)
            for row in kinds
            for parts in blocks
        ]
        covs.append(torch.cat(rows, -2).flatten(0, 2))
    return torch.cat(means), torch.cat(covs)


def _across(runs: list[int], pairs: Tensor) -> Tensor:
    """The covariance of each neighbour with its position."""
    sizes = [run for run in runs for _ in range(2)]
    return torch.cat(torch.cat(pairs.split(sizes, 1)[1::2], 1).split(sizes, 2)[::2], 2)


def _joined(shape: Shape, centre: Tensor, *across: Tensor) -> Tensor:
    groups, _, _, height, width, channels, _ = shape
    band, (ry, rx) = centre.new_zeros(shape), bands.radii(shape)
    band[:, ry, rx] = centre.reshape(groups, height, width, channels, channels)
    neighbours, parts = _later_neighbours(shape), list[Tensor]()
    for batch, blocks in zip(_batches(shape), across, strict=True):
        parts += blocks.split([groups * _area(own) for _, own, _ in batch])
    for ((dy, dx), own, other), part in zip(neighbours, parts, strict=True):
        part = part.reshape(groups, own[0].stop - own[0].start, -1, channels, channels)
        band[(ALL, dy, dx, *own)] = part
        band[(ALL, 2 * ry - dy, 2 * rx - dx, *other)] = part.mT
    return band
