"""The cumulants of a random vector, in the input's coordinates or reduced to a subspace."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.base.checks import finite_tensor, require_semidefinite, require_symmetric, whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.packing import pack, packed_size, unpack
from cumulantnet.runtime.statistics.realisability import impossibility

Form = Tensor | Callable[[], Tensor]

_USE_THE_SUBSPACE = "The reduced form is in stats.subspace.cumulants."


class Cumulants:
    """The cumulants of orders 1 to `order` of a random vector of `width` entries.

    `Cumulants(mean, cov, third, ...)` takes arrays, tensors or lists. Order n has the shape
    `batch_shape + (width,) * n`, and `cumulants[n]` returns it. Tensors are kept, not copied: gradients reach
    them, and a change in place shows in later results.

    `gaussian` states that the orders above 2 are zero, and not merely unknown.
    """

    _forms: tuple[Form, ...]
    _given: tuple[Tensor, ...] = ()  # the user's dense tensors, from which `_forms` are made at each use
    _reduced: Subspace | None = None
    _noise: Tensor | None = None  # of independent inputs: the deviations, (groups, width) or (1, width) for all
    _sample_shape: tuple[int, ...] | None = None
    _is_gaussian: bool = False
    _memo: dict[Any, Any]

    def __init__(
        self,
        mean: Tensor | ArrayLike,
        cov: Tensor | ArrayLike | None = None,
        *higher: Tensor | ArrayLike,
        gaussian: bool = False,
    ) -> None:
        if gaussian and higher:
            raise CumulantNetError("a Gaussian has only a mean and a covariance: leave out the higher orders")
        orders = (mean,) if cov is None and not higher else (mean, cov, *higher)
        self._given = _validated(orders)
        dtype = functools.reduce(torch.promote_types, (given.dtype for given in self._given), torch.float32)
        self._forms = tuple(
            given if order == 1 and given.dtype == dtype else functools.partial(_stored_form, given, order, dtype)
            for order, given in enumerate(self._given, 1)
        )
        self._memo, self._is_gaussian = {}, bool(gaussian)
        if len(orders) > 3 and not self._given[0].is_meta:
            units: list[Any] = [torch.arange(self.width, device=self._given[0].device)]
            own = [given[(..., *units * order)].to(dtype) for order, given in enumerate(self._given[1:], 2)]
            if finding := impossibility(own):
                warnings.warn(f"no distribution has these cumulants: {finding}", CumulantNetWarning, stacklevel=2)

    @classmethod
    def _trusted(cls, forms: Sequence[Form]) -> Cumulants:
        """No validation. Each form is in the layout of `_packed`, or is called for that at every use."""
        cumulants = cls.__new__(cls)
        cumulants._forms, cumulants._memo = tuple(forms), {}
        return cumulants

    @property
    def order(self) -> int:
        """The highest order held."""
        return len(self._forms)

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    @property
    def batch_shape(self) -> torch.Size:
        return self.mean.shape[:-1]

    @property
    def mean(self) -> Tensor:
        return self._packed(1)

    @property
    def cov(self) -> Tensor:
        return self[2]

    def __getitem__(self, order: int) -> Tensor:
        """The dense cumulant of this order, counted from 1."""
        if not isinstance(order, numbers.Integral) or not 1 <= order <= self.order:
            raise CumulantNetError(f"there is no order {order!r}: these cumulants hold orders 1 to {self.order}")
        order, mean = int(order), self.mean
        if self._given:
            return self._given[order - 1].to(mean.dtype)
        if order <= 2:
            return self._packed(order)
        # Unpacking also needs a table of 8-byte positions, and the smaller one that it is made from.
        entry_bytes = math.prod(self.batch_shape) * mean.element_size() + 12
        require_memory(
            self.width**order * entry_bytes,
            f"the dense cumulant of order {order} on {self.width} inputs",
            _USE_THE_SUBSPACE if self._reduced else "Use a lower order or fewer units.",
        )
        return unpack(self._packed(order), self.width, order)

    def __iter__(self) -> Iterator[Tensor]:
        """The dense cumulants in order, so `mean, cov = cumulants` works."""
        return (self[order] for order in range(1, self.order + 1))

    def __len__(self) -> int:
        return self.order

    def __repr__(self) -> str:
        batch = f", batch_shape={tuple(self.batch_shape)}" if self.batch_shape else ""
        rank = f", rank={self._reduced.rank}" if self._reduced else ""
        return f"Cumulants(order={self.order}, width={self.width}{batch}{rank}, dtype={self.mean.dtype})"

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "_memo": {}}
        state.pop("_sealed", None)
        self._sealed.clear()
        # Other lazy forms may be closures, which do not pickle.
        if not (self._given or self._reduced or self._noise is not None):
            state["_forms"] = tuple(self._packed(order) for order in range(1, self.order + 1))
        return state

    @functools.cached_property
    def _sealed(self) -> dict[int, Hashable]:
        """The digests of the forms that nobody else holds, by their position. See `changes`."""
        return {}

    def _variance(self) -> Tensor:
        assert self._noise is not None
        return self._noise.square()

    def _packed(self, order: int) -> Tensor:
        """Orders 1 and 2 dense, higher ones packed. Nothing is cached, so no graph outlives its backward."""
        form = self._forms[order - 1]
        self._sealed.pop(order - 1, None)
        return form if isinstance(form, Tensor) else form()

    def _truncated(self, order: int) -> Cumulants:
        if whole_number(order, "order") >= self.order:
            return self
        lower = Cumulants._trusted(self._forms[:order])
        lower._given, lower._sample_shape = self._given[:order], self._sample_shape
        self._sealed.clear()
        if self._reduced:
            lower._reduced = self._reduced._with(self._reduced.cumulants._truncated(order))
        return lower


@dataclass(frozen=True, eq=False, repr=False)
class Subspace:
    """The reduced form x = centre + basis s + eps, where eps is a zero-mean Gaussian independent of s."""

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

    def __repr__(self) -> str:
        return f"Subspace(width={len(self.centre)}, rank={self.rank}, cumulants={self.cumulants})"

    def _with(self, cumulants: Cumulants) -> Subspace:
        return Subspace(self.centre, self.basis, cumulants, self.residual)

    def _lifted(self) -> Cumulants:
        """The cumulants of x. Those above the mean are computed only when asked for."""
        mean = self.centre + self.cumulants.mean @ self.basis.T
        lazy = (functools.partial(self._lifted_form, order) for order in range(2, self.cumulants.order + 1))
        lifted = Cumulants._trusted([mean, *lazy])
        lifted._reduced = self
        return lifted

    def _lifted_form(self, order: int) -> Tensor:
        width, groups = len(self.centre), math.prod(self.cumulants.batch_shape)
        entries = groups * width**order * (3 if order == 2 else 2) + (order + 1) * packed_size(width, order)
        what = f"the cumulant of order {order} in the coordinates of all {width} inputs"
        require_memory(8 * entries, what, _USE_THE_SUBSPACE)
        dense = self.cumulants[order]
        for _ in range(order):
            dense = dense.movedim(-order, -1) @ self.basis.T
        return (dense + dense.mT).mul_(0.5).add_(self.residual) if order == 2 else pack(dense, order)


def _stored_form(dense: Tensor, order: int, dtype: torch.dtype) -> Tensor:
    dense = dense.to(dtype)
    if order > 2:
        return pack(dense, order)
    # As in `pack`: a symmetric gradient keeps a trained covariance symmetric.
    return (dense + dense.mT) / 2 if order == 2 and dense.requires_grad else dense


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
    return tuple(tensors)
