"""The cumulants of a random vector, and the four ways to store them: dense, packed, low-rank and diagonal."""

from __future__ import annotations

import functools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.pickling import public
from cumulantnet.runtime.base.checks import finite_tensor, require_semidefinite, require_symmetric, whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.names import Names, checked_names, entry_names, matched
from cumulantnet.runtime.statistics.packing import pack, packed_size, selected_positions, unpack
from cumulantnet.runtime.statistics.realisability import impossibility

# A tensor, or a function that computes it when it is read.
Lazy = Tensor | Callable[[], Tensor]
Conversion = Callable[[Tensor], Tensor]

_USE_THE_SUBSPACE = "The reduced form is in stats.subspace.cumulants."


class OutputPart(NamedTuple):
    """One item of a model's tuple or dict of outputs, among their flattened entries."""

    name: Hashable | None
    span: range
    sample_shape: tuple[int, ...] | None


class Cumulants:
    """The cumulants of orders 1 to `order` of a random vector of `width` entries.

    `Cumulants(mean, cov, third, ...)` takes arrays, tensors or lists. Order n has the shape
    `batch_shape + (width,) * n`, and `cumulants[n]` returns it. Tensors are kept, not copied: gradients reach
    them, and a change in place shows in later results.

    `gaussian` states that the orders above 2 are zero, and not merely unknown. `names` names the entries; a series
    or data frame as the mean brings its own.
    """

    storage: Storage
    names: Names | None = None
    is_gaussian: bool = False
    sample_shape: tuple[int, ...] | None = None
    """The axes of one sample, where it has several."""
    truncation: Any = None
    """Of a result of `propagate`: the `Truncation` that was used."""
    error: Tensor | None = None
    """Of a result of `propagate`: for each group, the mean's estimated error. None where it was not checked."""
    cross: Tensor | None = None
    """Of a result of `propagate` with `cross=True`: Cov(x, y), as (..., noisy inputs, outputs)."""
    parts: Sequence[OutputPart] = ()

    def __init__(
        self,
        mean: Tensor | ArrayLike,
        cov: Tensor | ArrayLike | None = None,
        *higher: Tensor | ArrayLike,
        gaussian: bool = False,
        names: Iterable[str] | None = None,
    ) -> None:
        if gaussian and higher:
            raise CumulantNetError("a Gaussian has only a mean and a covariance: leave out the higher orders")
        self.storage = DenseStorage(_validated((mean,) if cov is None and not higher else (mean, cov, *higher)))
        self.is_gaussian = bool(gaussian)
        self.names = checked_names(entry_names(mean) if names is None else names, "names", self.width, "entries")
        if matched(self.names, entry_names(cov), "column", ("the mean", "the covariance")):
            raise CumulantNetError("the mean and the covariance have their columns in different orders")

    @classmethod
    def stored(cls, storage: Storage) -> Cumulants:
        """Without validation."""
        cumulants = cls.__new__(cls)
        cumulants.storage = storage
        return cumulants

    @classmethod
    def from_packed(cls, tensors: Iterable[Lazy]) -> Cumulants:
        """Without validation, from orders 1 and up in the layout of `packed`."""
        return cls.stored(PackedStorage(tuple(tensors)))

    @property
    def order(self) -> int:
        """The highest order held."""
        return self.storage.order

    @property
    def width(self) -> int:
        return self.storage.shape[-1]

    @property
    def batch_shape(self) -> torch.Size:
        return self.storage.shape[:-1]

    @property
    def mean(self) -> Tensor:
        return self.storage.packed(1)

    @property
    def cov(self) -> Tensor:
        return self[2]

    @property
    def subspace(self) -> Subspace | None:
        """The storage, if it is low-rank."""
        return self.storage if isinstance(self.storage, Subspace) else None

    @property
    def noise_std(self) -> Tensor | None:
        """If the storage is diagonal, the standard deviations: (groups, width), or (1, width) for all groups."""
        return self.storage.std if isinstance(self.storage, DiagonalStorage) else None

    def packed(self, order: int) -> Tensor:
        """Orders 1 and 2 dense, higher ones with each distinct entry once. Only for reading."""
        return self.storage.packed(order)

    def replace(self, **attributes: Any) -> Cumulants:
        """A copy with other attributes, such as `truncation` and `error`. It shares the tensors."""
        other = Cumulants.stored(self.storage)
        vars(other).update(vars(self), **attributes)
        return other

    def truncated(self, order: int) -> Cumulants:
        """Without the orders above `order`."""
        if whole_number(order, "order") >= self.order:
            return self
        return self.replace(storage=self.storage.truncated(order), is_gaussian=False)

    def to(self, *arguments: Any, **options: Any) -> Cumulants:
        """In another dtype or on another device, as `Tensor.to` takes them."""
        storage = self.storage.converted(lambda tensor: tensor.to(*arguments, **options))
        extras = {name: getattr(self, name) for name in ("error", "cross") if getattr(self, name) is not None}
        return self.replace(storage=storage, **{name: x.to(*arguments, **options) for name, x in extras.items()})

    def selected(self, columns: Sequence[int]) -> Cumulants:
        """Those of x[columns]."""
        names = None if self.names is None else tuple(self.names[column] for column in columns)
        storage, cross = self.storage.selected(list(columns)), None if self.cross is None else self.cross[..., columns]
        return self.replace(storage=storage, names=names, sample_shape=None, cross=cross, parts=())

    def part(self, key: Hashable) -> Cumulants:
        """Those of one of a model's outputs, by its place or its name."""
        parts = self.parts or [OutputPart(None, range(self.width), self.sample_shape)]
        found = [part for part in parts if key is not None and part.name == key]
        if not found and isinstance(key, int) and -len(parts) <= key < len(parts):
            found = [parts[key]]
        if not found:
            known = ", ".join(repr(place if part.name is None else part.name) for place, part in enumerate(parts))
            raise CumulantNetError(f"there is no output {key!r}: the outputs are {known}")
        if not found[0].span:
            raise CumulantNetError(f"the output {key!r} holds no tensor")
        return self.selected(found[0].span).replace(sample_shape=found[0].sample_shape)

    def aligned(self, input_names: Sequence[str] | None) -> Cumulants:
        """With the entries in the order of a model's inputs, where both have names. Other names are refused."""
        columns = matched(input_names, self.names)
        return self if columns is None else self.selected(columns)

    def __getitem__(self, order: int) -> Tensor:
        """The dense cumulant of this order, counted from 1."""
        if not isinstance(order, numbers.Integral) or not 1 <= order <= self.order:
            raise CumulantNetError(f"there is no order {order!r}: these cumulants hold orders 1 to {self.order}")
        return self.storage.dense(int(order))

    def __iter__(self) -> Iterator[Tensor]:
        """The dense cumulants in order, so `mean, cov = cumulants` works."""
        return (self[order] for order in range(1, self.order + 1))

    def __len__(self) -> int:
        return self.order

    def __repr__(self) -> str:
        batch = f", batch_shape={tuple(self.batch_shape)}" if self.batch_shape else ""
        rank = f", rank={self.subspace.rank}" if self.subspace else ""
        return f"Cumulants(order={self.order}, width={self.width}{batch}{rank}, dtype={self.mean.dtype})"


class Storage(ABC):
    """What is derived from the stored tensors is computed at each use: it follows changes, and holds no graph."""

    @property
    @abstractmethod
    def order(self) -> int: ...

    @property
    @abstractmethod
    def sources(self) -> tuple[Lazy, ...]:
        """Everything that is stored. Only for reading."""

    @abstractmethod
    def packed(self, order: int) -> Tensor: ...

    @abstractmethod
    def converted(self, convert: Conversion) -> Storage: ...

    @property
    def shape(self) -> torch.Size:
        """That of the mean."""
        return self.packed(1).shape

    @property
    def computed_order(self) -> int:
        """The highest order that is held as a tensor, with all below it."""
        return self.order

    def dense(self, order: int) -> Tensor:
        if order <= 2:
            return self.packed(order)
        *batch, width = self.shape
        # Unpacking also needs a table of 8-byte positions, and the smaller one that it is made from.
        require_memory(
            width**order * (math.prod(batch) * self.packed(1).element_size() + 12),
            f"the dense cumulant of order {order} on {width} inputs",
            _USE_THE_SUBSPACE if isinstance(self, Subspace) else "Use a lower order or fewer units.",
        )
        return unpack(self.packed(order), width, order)

    def truncated(self, order: int) -> Storage:
        return PackedStorage(tuple(map(self.packed, range(1, order + 1))))

    def selected(self, columns: list[int]) -> Storage:
        tensors = enumerate(map(self.packed, range(1, self.order + 1)), 1)
        return PackedStorage(
            tuple(
                x[..., columns, :][..., columns] if order == 2 else x[..., selected_positions(columns, order)]
                for order, x in tensors
            )
        )

    def fingerprint(self) -> Hashable | None:
        """Equal as long as the numbers are. None where reading them would compute or wait for a device."""
        return _digests(self.sources)


@dataclass(eq=False)
class DenseStorage(Storage):
    """The user's own tensors, which may differ in dtype."""

    tensors: tuple[Tensor, ...]

    @property
    def order(self) -> int:
        return len(self.tensors)

    @property
    def shape(self) -> torch.Size:
        return self.tensors[0].shape

    @property
    def sources(self) -> tuple[Lazy, ...]:
        return self.tensors

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, (tensor.dtype for tensor in self.tensors), torch.float32)

    def dense(self, order: int) -> Tensor:
        return self.tensors[order - 1].to(self.dtype)

    def packed(self, order: int) -> Tensor:
        dense = self.dense(order)
        if order > 2:
            return pack(dense, order)
        # As in `pack`: a symmetric gradient keeps a trained covariance symmetric.
        return (dense + dense.mT) / 2 if order == 2 and dense.requires_grad else dense

    def truncated(self, order: int) -> Storage:
        return DenseStorage(self.tensors[:order])

    def converted(self, convert: Conversion) -> Storage:
        return DenseStorage(tuple(map(convert, self.tensors)))


@dataclass(eq=False)
class PackedStorage(Storage):
    """Estimates and results: a dense mean and covariance, and each distinct entry of the higher orders once."""

    tensors: tuple[Lazy, ...]
    is_private: bool = False
    """Only the mean has ever left this object, so the rest cannot have changed and needs no fingerprint."""

    @property
    def order(self) -> int:
        return len(self.tensors)

    @property
    def computed_order(self) -> int:
        return next((order for order, x in enumerate(self.tensors) if not isinstance(x, Tensor)), self.order)

    @property
    def sources(self) -> tuple[Lazy, ...]:
        return self.tensors

    def packed(self, order: int) -> Tensor:
        tensor = self.tensors[order - 1]
        return tensor if isinstance(tensor, Tensor) else tensor()

    def dense(self, order: int) -> Tensor:
        self.is_private &= order != 2  # higher orders leave as copies
        return super().dense(order)

    def truncated(self, order: int) -> Storage:
        self.is_private &= order < 2
        return PackedStorage(self.tensors[:order])

    def converted(self, convert: Conversion) -> Storage:
        self.is_private = False
        return PackedStorage(tuple(convert(self.packed(order)) for order in range(1, self.order + 1)))

    def fingerprint(self) -> Hashable | None:
        return _digests(self.tensors[:1] if self.is_private else self.tensors)

    def __getstate__(self) -> dict[str, Any]:
        # The functions are closures, which do not pickle.
        return {"tensors": tuple(map(self.packed, range(1, self.order + 1))), "is_private": False}


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Storage):
    """Low-rank storage: x = centre + basis s + eps, where eps is a zero-mean Gaussian independent of s."""

    centre: Tensor
    """(width,): the mean of all the data."""
    basis: Tensor
    """(width, rank): principal directions, the strongest first; orthonormal in the units that they were found in."""
    cumulants: Cumulants
    """Those of s, with the batch axes."""
    residual: Tensor
    """(width, width): the covariance of eps, the same for every group."""

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def order(self) -> int:
        return self.cumulants.order

    @property
    def computed_order(self) -> int:
        return 1

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.cumulants.batch_shape, len(self.centre)))

    @property
    def sources(self) -> tuple[Lazy, ...]:
        return *self.cumulants.storage.sources, self.centre, self.basis, self.residual

    def lifted(self, cumulants: Cumulants | None = None) -> Cumulants:
        """The cumulants of x; with `cumulants`, for another s."""
        other = self if cumulants is None else Subspace(self.centre, self.basis, cumulants, self.residual)
        return Cumulants.stored(other)

    def packed(self, order: int) -> Tensor:
        if order == 1:
            return self.centre + self.cumulants.mean @ self.basis.T
        width, groups = len(self.centre), math.prod(self.cumulants.batch_shape)
        entries = groups * width**order * (3 if order == 2 else 2) + (order + 1) * packed_size(width, order)
        what = f"the cumulant of order {order} in the coordinates of all {width} inputs"
        require_memory(8 * entries, what, _USE_THE_SUBSPACE)
        dense = self.cumulants.packed(2) if order == 2 else self.cumulants[order]
        for _ in range(order):
            dense = dense.movedim(-order, -1) @ self.basis.T
        return (dense + dense.mT).mul_(0.5).add_(self.residual) if order == 2 else pack(dense, order)

    def truncated(self, order: int) -> Storage:
        return Subspace(self.centre, self.basis, self.cumulants.truncated(order), self.residual)

    def converted(self, convert: Conversion) -> Storage:
        held = Cumulants.stored(self.cumulants.storage.converted(convert))
        return Subspace(convert(self.centre), convert(self.basis), held, convert(self.residual))

    def selected(self, columns: list[int]) -> Storage:
        return Subspace(self.centre[columns], self.basis[columns], self.cumulants, self.residual[columns][:, columns])

    def fingerprint(self) -> Hashable | None:
        parts = self.cumulants.storage.fingerprint(), _digests((self.centre, self.basis, self.residual))
        return None if None in parts else parts

    def __repr__(self) -> str:
        return f"Subspace(width={len(self.centre)}, rank={self.rank}, cumulants={self.cumulants})"


@dataclass(eq=False)
class DiagonalStorage(Storage):
    """Independent Gaussian noise. `mean` is (groups, width), and `std` the same or (1, width)."""

    mean: Tensor
    std: Tensor

    @property
    def order(self) -> int:
        return 2

    @property
    def computed_order(self) -> int:
        return 1

    @property
    def sources(self) -> tuple[Lazy, ...]:
        return self.mean, self.std

    def packed(self, order: int) -> Tensor:
        if order == 1:
            return self.mean
        count, width = self.std.shape
        require_memory(count * width**2 * self.std.element_size(), f"the dense covariance of {width} noisy inputs")
        return self.std.square().diag_embed().expand(len(self.mean), width, width)

    def converted(self, convert: Conversion) -> Storage:
        return DiagonalStorage(convert(self.mean), convert(self.std))

    def selected(self, columns: list[int]) -> Storage:
        return DiagonalStorage(self.mean[:, columns], self.std[:, columns])


public(OutputPart, DenseStorage, PackedStorage, Subspace, DiagonalStorage)(Cumulants)


def _digests(tensors: Sequence[Lazy]) -> Hashable | None:
    """The content is hashed, since a tensor's version misses writes through `.data` and NumPy."""
    digests = []
    for tensor in tensors:
        if not (isinstance(tensor, Tensor) and tensor.is_cpu):
            return None
        readable = tensor if tensor.element_size() >= 4 else tensor.float()  # NumPy lacks the narrow types
        content: Any = np.ascontiguousarray(readable.numpy(force=True))
        digests.append((tensor.dtype, tensor.shape, xxhash.xxh3_64_intdigest(content)))
    return tuple(digests)


def _validated(orders: Sequence[Any]) -> tuple[Tensor, ...]:
    names = ["the mean", "the covariance", *(f"the cumulant of order {n}" for n in range(3, len(orders) + 1))]
    tensors = [finite_tensor(values, name) for values, name in zip(orders, names, strict=False)]
    devices = {values.device for values in orders if isinstance(values, Tensor)}
    if len(devices) > 1:
        raise CumulantNetError(f"the cumulants are on different devices: {', '.join(sorted(map(str, devices)))}")
    if devices:
        tensors = [tensor.to(next(iter(devices))) for tensor in tensors]
    shape = tuple(tensors[0].shape)
    if not shape or 0 in shape:
        raise CumulantNetError(f"the mean must have the shape (..., width) and not be empty, but has {shape}")
    for order, tensor in enumerate(tensors[1:], 2):
        expected = shape + shape[-1:] * (order - 1)
        if tensor.shape != expected:
            raise CumulantNetError(
                f"{names[order - 1]} has the shape {tuple(tensor.shape)}, but a mean of shape {shape} needs {expected}"
            )
        require_symmetric(tensor, order, tensors[1], names[order - 1])
    if len(tensors) > 1:
        require_semidefinite(tensors[1])
    if len(tensors) > 3:
        units: list[Any] = [torch.arange(shape[-1], device=tensors[0].device)]
        dtype = DenseStorage(tuple(tensors)).dtype
        if finding := impossibility([x[(..., *units * order)].to(dtype) for order, x in enumerate(tensors[1:], 2)]):
            raise CumulantNetError(f"no distribution has these cumulants: {finding}")
    return tuple(tensors)
