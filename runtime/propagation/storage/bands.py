"""The covariance of an image whose units are correlated only within some distance.

A band has the shape (groups, 2 ry + 1, 2 rx + 1, height, width, channels, channels). Its entry
[g, dy, dx, y, x, a, b] is the covariance of channel a at (y + dy - ry, x + dx - rx) with channel b at (y, x),
and zero where the first lies outside the image.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cumulantnet._support.interface import Shape
from cumulantnet.runtime.frontend.maps import Convolution, Image
from cumulantnet.runtime.propagation.storage.matrix_free import on_columns, on_rows

Window = tuple[slice, slice]
ALL = slice(None)


def radii(band: Shape) -> tuple[int, int]:
    return band[1] // 2, band[2] // 2


def image_shape(band: Shape) -> Image:
    return band[5], band[3], band[4]


def neighbours(band: Shape) -> Iterator[tuple[tuple[int, int], Window, Window]]:
    """Each offset's place in the band, the positions that have a neighbour there, and those neighbours."""
    (ry, rx), (_, height, width) = radii(band), image_shape(band)
    for dy, dx in itertools.product(range(-ry, ry + 1), range(-rx, rx + 1)):
        own = slice(max(-dy, 0), height - max(dy, 0)), slice(max(-dx, 0), width - max(dx, 0))
        other = slice(max(dy, 0), height + min(dy, 0)), slice(max(dx, 0), width + min(dx, 0))
        yield (dy + ry, dx + rx), own, other


def channels_last(values: Tensor, shape: Image) -> Tensor:
    """(count, units) -> (count, height, width, channels)."""
    return values.reshape(-1, *shape).permute(0, 2, 3, 1)


def from_variances(shape: Image, variance: Tensor) -> Tensor:
    return channels_last(variance, shape).diag_embed()[:, None, None]


def variances(band: Tensor) -> Tensor:
    ry, rx = radii(band.shape)
    return band[:, ry, rx].diagonal(dim1=-2, dim2=-1).permute(0, 3, 1, 2).flatten(1)


def scaled(band: Tensor, scale: Tensor) -> Tensor:
    """Each unit times its entry of `scale`."""
    (ry, rx), shape = radii(band.shape), image_shape(band.shape)
    own = channels_last(scale.to(band), shape)[0]
    other = functional.pad(own, (0, 0, rx, rx, ry, ry)).unfold(0, shape[1], 1).unfold(1, shape[2], 1)
    return band * other.permute(0, 1, 3, 4, 2)[..., None] * own[:, :, None]


def convolved_shape(band: Shape, step: Convolution) -> Shape:
    channels, *sides = step.output_shape
    settings = zip(radii(band), step.weight.shape[2:], step.stride, step.dilation, sides, strict=True)
    ry, rx = (min((r + gap * (k - 1)) // stride, side - 1) for r, k, stride, gap, side in settings)
    return band[0], 2 * ry + 1, 2 * rx + 1, *sides, channels, channels


def half_shape(band: Shape, step: Convolution) -> Shape:
    """The covariance of the inputs near each window with its outputs."""
    (channels, *sides), (ky, kx) = step.output_shape, step.weight.shape[2:]
    reach = band[1] + step.dilation[0] * (ky - 1), band[2] + step.dilation[1] * (kx - 1)
    return band[0], *reach, *sides, band[5], channels


def _reads(first: int, stride: int, count: int, size: int) -> tuple[slice, slice]:
    """Those i below `count` for which first + stride i lies in range(size), and those places."""
    low, high = max(0, -(first // stride)), min(count, (size - 1 - first) // stride + 1)
    high = max(high, low)
    return slice(low, high), slice(first + stride * low, first + stride * high, stride) if high > low else slice(0, 0)


def taps(band: Shape, step: Convolution) -> Iterator[tuple[int, int, tuple[slice, ...], tuple[slice, ...]]]:
    """Each tap of the filter with the part of the half that it adds to, and the part of the band that it reads."""
    (_, *sides), (ky, kx) = step.output_shape, step.weight.shape[2:]
    for tap in itertools.product(range(ky), range(kx)):
        shifts = [gap * k for gap, k in zip(step.dilation, tap, strict=True)]
        (to_y, y), (to_x, x) = (
            _reads(shifts[i] - step.padding[i], step.stride[i], sides[i], band[3 + i]) for i in range(2)
        )
        offsets = (slice(shift, shift + span) for shift, span in zip(shifts, band[1:3], strict=True))
        yield *tap, (ALL, *offsets, to_y, to_x), (ALL, ALL, ALL, y, x)


def lines_of_taps(band: Shape, step: Convolution) -> Iterator[range]:
    """For the neighbours on each line from a position's own down, the lines of the half that the filter reads."""
    for line in range(radii(convolved_shape(band, step))[0] + 1):
        first, gap = step.stride[0] * line + radii(band)[0], step.dilation[0]
        yield range(first, min(first + gap * step.weight.shape[2], half_shape(band, step)[1]), gap)


def _sliding(band: Shape, step: Convolution, filters: Tensor) -> Tensor:
    """For each line of the filter, the matrix from a line of the half to a line of neighbours."""
    reach, span, (ky, kx, inputs, outputs) = half_shape(band, step)[2], convolved_shape(band, step)[2], filters.shape
    places = torch.arange(reach)[:, None] - step.stride[1] * (torch.arange(span) - span // 2) - radii(band)[1]
    reads = (places[..., None] == step.dilation[1] * torch.arange(kx)).to(filters)
    return torch.einsum("esx,yxco->yecso", reads, filters).reshape(ky, reach * inputs, span * outputs)


def convolved(step: Convolution, band: Tensor) -> Tensor:
    """The filter on the band's own index, and then on its neighbour's. Half of the neighbours mirror the others."""
    filters = step.ungrouped().to(band).permute(2, 3, 1, 0).contiguous()
    half = band.new_zeros(half_shape(band.shape, step))
    for ky, kx, target, source in taps(band.shape, step):
        half[target].add_(band[source].contiguous() @ filters[ky, kx])
    rows, sliding = half.permute(0, 3, 4, 6, 1, 2, 5).flatten(5).flatten(0, 3), _sliding(band.shape, step, filters)
    result = band.new_zeros(convolved_shape(band.shape, step))
    (ry, rx), (groups, _, span, height, width, channels, _) = radii(result.shape), result.shape
    lines = [
        rows[:, read.start : read.stop : read.step].flatten(1) @ sliding[: len(read)].flatten(0, 1)
        for read in lines_of_taps(band.shape, step)
    ]
    for (dy, dx), own, other in neighbours(result.shape):
        if (dy, dx) >= (ry, rx):
            block = lines[dy - ry].view(groups, height, width, channels, span, channels)[(ALL, *own, ALL, dx)]
            result[(ALL, 2 * ry - dy, 2 * rx - dx, *other)] = block
            result[(ALL, dy, dx, *own)] = block.mT
    return result


def dense_rows(band: Tensor, first: int, last: int) -> Tensor:
    """(groups, channels, last - first, width, units): the rows of the covariance for these lines of the image."""
    channels, height, width = image_shape(band.shape)
    rows = band.new_zeros(len(band), channels, last - first, width, channels, height, width)
    g, b, y, x, a, down, across = rows.stride()
    for place, (lines, columns), (other_lines, other_columns) in neighbours(band.shape):
        top, bottom = max(lines.start, first), min(lines.stop, last)
        if top < bottom:
            part = band[(ALL, *place, slice(top, bottom), columns)]
            start = (top - first) * y + columns.start * x
            start += (top - lines.start + other_lines.start) * down + other_columns.start * across
            # One step along the image moves both the row and its neighbour.
            rows.as_strided(part.shape, (g, y + down, x + across, a, b), start).copy_(part)
    return rows.flatten(4)


def dense(band: Tensor) -> Tensor:
    return dense_rows(band, 0, band.shape[3]).flatten(1, 3)


def through_rows(linear: Callable[[Tensor], Tensor], lines: int, band: Tensor) -> Tensor:
    """The dense covariance after any linear map of rows. No more than `lines` of the image are written out at once."""

    def mapped(band: Tensor, first: int) -> Tensor:
        rows = dense_rows(band, first, min(first + lines, band.shape[3]))
        return on_rows(linear, rows.flatten(1, 3)).view(*rows.shape[:4], -1)

    # The backward pass writes the rows out again, or autograd would keep them all.
    is_recomputed = lines < band.shape[3] and torch.is_grad_enabled()
    each = partial(checkpoint, mapped, use_reentrant=False, preserve_rng_state=False) if is_recomputed else mapped
    halves = [each(band, first) for first in range(0, band.shape[3], lines)]
    return on_columns(linear, (torch.cat(halves, 2) if halves[1:] else halves[0]).flatten(1, 3))


def through_matrix(weight: Tensor, band: Tensor) -> Tensor:
    """W S W^T."""
    shape = image_shape(band.shape)
    columns = weight.reshape(-1, *shape).permute(2, 3, 1, 0).contiguous()
    half = band.new_zeros(len(band), *columns.shape)
    for place, own, other in neighbours(band.shape):
        half[(ALL, *own)].add_(band[(ALL, *place, *own)].mT @ columns[other])
    return columns.flatten(0, 2).T @ half.flatten(1, 3)
