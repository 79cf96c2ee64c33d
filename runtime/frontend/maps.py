"""Linear maps of the flat state: a matrix, or a chain of parts that is applied without forming one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input

from cumulantnet.runtime.base.memory import require_memory

Image = tuple[int, int, int]  # channels, height, width
_SMALL_MATRIX = 2**16  # entries


def widest_float(like: Tensor) -> torch.dtype:
    """float64, unless the tensor's device lacks it, as Apple's does."""
    try:
        return like.new_empty(0, dtype=torch.float64).dtype
    except TypeError:
        return torch.float32


def is_small(inputs: int, outputs: int) -> bool:
    """Whether a map's matrix is quick to form, and one product with it beats a chain of parts."""
    return inputs * max(inputs, outputs) <= _SMALL_MATRIX


@dataclass(slots=True, eq=False)
class Affine:
    """x -> weight x + bias, with weight (m, n) and bias (m,). None is the identity, or no bias."""

    weight: Tensor | None
    bias: Tensor | None
    name: str

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.weight is None else x @ self.weight.to(x).T
        return x if self.bias is None else x + self.bias.to(x)


@dataclass(frozen=True, eq=False)
class Convolution:
    """The state, seen as one image of `shape` (channels, height, width), through a convolution with zero padding."""

    weight: Tensor
    shape: Image
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    @property
    def output_shape(self) -> Image:
        sides = zip(self.shape[1:], self.weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        height, width = ((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides)
        return len(self.weight), height, width

    @property
    def outputs(self) -> int:
        channels, height, width = self.output_shape
        return channels * height * width

    @property
    def operations(self) -> int:
        return 2 * self.outputs * self.weight[0].numel()

    def ungrouped(self) -> Tensor:
        """The weight of the same convolution with one group."""
        if self.groups == 1:
            return self.weight
        blocks: Tensor = self.weight.unflatten(0, (self.groups, -1))
        choice = torch.eye(self.groups, dtype=blocks.dtype, device=blocks.device)
        return (blocks[:, :, None] * choice[:, None, :, None, None, None]).flatten(2, 3).flatten(0, 1)

    def __call__(self, rows: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return functional.conv2d(rows.reshape(-1, *self.shape), self.weight.to(rows), None, *settings).flatten(1)

    def transposed(self, rows: Tensor) -> Tensor:
        settings, images = (self.stride, self.padding, self.dilation, self.groups), rows.reshape(-1, *self.output_shape)
        found: Tensor = conv2d_input((len(rows), *self.shape), self.weight.to(rows), images, *settings)
        return found.flatten(1)


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """Output i is `scale[i]` times input `sources[i]`, and no input is read twice. None is the identity, or 1."""

    outputs: int
    sources: Tensor | None = None
    scale: Tensor | None = None
    run: int = 1  # so many consecutive outputs share their scale, as those of one channel may

    @property
    def operations(self) -> int:
        return self.outputs

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows if self.sources is None else rows[:, self.sources.to(rows.device)]
        return rows if self.scale is None else rows * self.scale.to(rows)


@dataclass(frozen=True, eq=False)
class RowMap:
    """Any other linear function of rows (count, inputs), and its operations on one row."""

    function: Callable[[Tensor], Tensor]
    outputs: int
    operations: int
    matrix: Tensor | None = None  # where the function applies it to each run of consecutive inputs
    # The same map as one convolution of an image of the given shape, where it is one.
    as_convolution: Callable[[Image | None], Convolution | None] = lambda shape: None

    @classmethod
    def of_matrix(cls, matrix: Tensor, runs: int = 1) -> "RowMap":
        outputs, inputs = matrix.shape

        def multiply(rows: Tensor) -> Tensor:
            return (rows.reshape(len(rows) * runs, inputs) @ matrix.to(rows).T).view(len(rows), runs * outputs)

        return cls(multiply, runs * outputs, 2 * runs * matrix.numel(), matrix)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.function(rows)


Part = Convolution | Rearrangement | RowMap


@dataclass(frozen=True, eq=False)
class Operator:
    """x -> its parts in turn, plus `bias`. Each part is linear and differentiable, and maps rows to rows."""

    inputs: int
    parts: tuple[Part, ...]
    bias: Tensor
    name: str

    @property
    def outputs(self) -> int:
        return len(self.bias)

    @property
    def operations(self) -> int:
        return sum(part.operations for part in self.parts)

    def linear(self, rows: Tensor) -> Tensor:
        for part in self.parts:
            rows = part(rows)
        return rows

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x) + self.bias.to(x)

    def as_matrix(self) -> Affine:
        what = f"{self.name}, as a dense matrix of {self.outputs} x {self.inputs},"
        require_memory(self.inputs * (self.inputs + 3 * self.outputs) * self.bias.element_size(), what)
        identity = torch.eye(self.inputs, dtype=self.bias.dtype, device=self.bias.device)
        return Affine(self.linear(identity).T.contiguous(), self.bias, self.name)


LinearMap = Affine | Operator
