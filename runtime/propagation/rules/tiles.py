"""An activation on a diagonal or local covariance.

Order 2 after an activation ties two units only through their own covariance. So each position, and each pair of
neighbours, is a small dense problem: a tile. All tiles go through the ordinary kernel as one batch of groups.
"""

import itertools
import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cumulantnet._support.interface import Shape
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.frontend.operations import segments_of
from cumulantnet.runtime.networks.activations import side_by_side
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.rules.activation import pass_activation
from cumulantnet.runtime.propagation.rules.passage import Passed
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage import bands
from cumulantnet.runtime.propagation.storage.local import Diagonal, Local, Sparse, carried
from cumulantnet.runtime.propagation.storage.state import Mapped, State, Through, for_all_groups
from cumulantnet.runtime.propagation.storage.whole import Whole, whole_state

# Cutting tiles out and putting them back costs about as much as their kernel.
_TILE_OVERHEAD = 2
# The vertices of a unit are tabulated anew in each of its tiles, so tiles go in batches of about this many units.
_BATCH_UNITS = 2**16
ALL = bands.ALL
Neighbour = tuple[tuple[int, int], bands.Window, bands.Window]


def pass_any_activation(block: Block, state: State, through: Through) -> Passed:
    """In tiles while they are cheaper than the dense covariance."""
    form = state.forms[1] if state.order == 2 and block.order <= 2 else None
    if isinstance(form, Diagonal | Local) and (through.operator or through.is_shift):
        form, rest = carried(form, through)
        local = form.as_image(through.builder)
        positions = local.band.shape[3] * local.band.shape[4]
        is_cheaper = _TILE_OVERHEAD * (positions + 4 * _pair_count(local.band.shape)) < positions**2
        sizes = [block.vertex.kept, *(units for _, units in block.vertex.function.segments)]
        if not rest and is_cheaper and not any(size % positions for size in sizes):
            mean = state.forms[0].slice(through, linear_kernel().slices[0], Mapped())
            return Passed(_in_tiles(through.builder, block, mean, local, isinstance(form, Diagonal)))
    return pass_activation(block, state, through)


def _in_tiles(builder: Builder, block: Block, mean: Value, local: Local, is_diagonal: bool) -> State:
    groups, units = mean.shape
    band = for_all_groups(builder, local.band, groups)
    channels, height, width = bands.image_shape(band.shape)
    kept = block.vertex.kept // (height * width)
    segments = [(f, n // (height * width)) for f, n in segments_of(block.vertex.function, units - block.vertex.kept)]
    runs = [*(count for _, count in segments), *[kept] * bool(kept)]

    def activated(name: str, cut: partial[tuple[Tensor, Tensor]], count: int, positions: int) -> list[Value]:
        size, identity = positions * channels, Through(builder, positions * channels)
        shapes = [(groups * count, size), (groups * count, size, size)]
        tiles = builder.compute_many(name, cut, mean, band, shapes=shapes, scratch=math.prod(shapes[1]))
        function = side_by_side((function, positions * count) for function, count in segments)
        vertex = replace(block.vertex, function=function, kept=positions * kept)
        passed = pass_activation(replace(block, vertex=vertex), whole_state(tiles), identity)
        return passed.state.whole(identity, block.order)

    means, *covs = activated("cut positions", partial(_positions), height * width, 1)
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
    form: Sparse = Local(joined, groups)
    if is_diagonal:
        form = Diagonal(builder.compute("variances", bands.variances, joined, shape=mean.shape), groups)
    return State((Whole(means, means), form), groups, units)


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
