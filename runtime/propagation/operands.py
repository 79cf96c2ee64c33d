"""The numbers that a Program runs on: a network's weights, and the input with what is prepared from it."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.modes import as_operand, is_transformed
from cumulantnet.runtime.frontend.maps import Affine, LinearMap, Operator
from cumulantnet.runtime.frontend.network import Activation
from cumulantnet.runtime.propagation.program import CacheKey, Content
from cumulantnet.runtime.statistics.cumulants import Cumulants, Storage
from cumulantnet.runtime.statistics.statistics import Statistics

_FEW_ENTRIES = 2**10  # these are converted sooner than the input's fingerprint is taken


class _Prepared(NamedTuple):
    """Values by their keys, and all that they were computed from."""

    state: Hashable
    apart: dict[CacheKey, Any]
    weights: list[float] | None
    pooled: dict[CacheKey, Any]


# It saves time and changes no number: an entry is used only while the input's fingerprint is the same.
_prepared: weakref.WeakKeyDictionary[Storage, _Prepared] = weakref.WeakKeyDictionary()


class InputSource:
    """The input of one call, or of one `fit`. It is looked at for changes once."""

    def __init__(self, given: Cumulants | Statistics, like: Tensor) -> None:
        self.stats = given if isinstance(given, Statistics) else None
        self.cumulants = cumulants = given.cumulants if isinstance(given, Statistics) else given
        self.like, self.subspace = like, cumulants.subspace
        self.held = self.subspace.cumulants if self.subspace else cumulants
        self.groups, self.width = math.prod(cumulants.batch_shape), cumulants.width
        self.is_constant = all(isinstance(x, Tensor) and not x.requires_grad for x in cumulants.storage.sources)
        self._prepared: _Prepared | None = None

    @property
    def signature(self) -> Hashable:
        held, stats, noise = self.held, self.stats, self.cumulants.noise_std
        sizes = self.groups, self.width, held.width, held.order, bool(self.subspace), noise is not None and len(noise)
        targets = stats and (stats.targets.shape, stats.targets.requires_grad, stats.given_weights.requires_grad)
        return sizes, targets, self.is_constant, self.like.dtype, self.like.device

    @property
    def shares(self) -> Tensor:
        stats = self.stats
        assert stats is not None
        if stats.given_weights.requires_grad:
            return as_operand(stats.weights, self.like)
        return self.cached(CacheKey("shares", is_pooled=True), lambda: as_operand(stats.weights, self.like))

    @property
    def targets(self) -> Tensor:
        assert self.stats is not None
        return as_operand(self.stats.targets, self.like)

    def stored(self, order: int) -> Tensor:
        """One axis of groups, and packed from order 3 on."""

        def convert() -> Tensor:
            x = self.held.packed(order)
            return as_operand(x.reshape(self.groups, *x.shape[len(self.held.batch_shape) :]), self.like).contiguous()

        is_quick = order <= 2 and self.groups * self.held.width**order <= _FEW_ENTRIES
        return convert() if is_quick else self.cached(CacheKey(order), convert)

    def cached(self, key: CacheKey, make: Callable[[], Content]) -> Content:
        if not self.is_constant:
            return make()
        prepared = self._prepared = self._prepared or self._still_valid()
        values: dict[CacheKey, Content] = prepared.pooled if key.is_pooled else prepared.apart
        if (found := values.get(key)) is None:
            found = values[key] = make()
        return found

    def _still_valid(self) -> _Prepared:
        storage = self.cumulants.storage
        if is_transformed() or (fingerprint := storage.fingerprint()) is None:
            return _Prepared(None, {}, None, {})
        state = fingerprint, self.like.dtype, self.like.device, torch.is_inference_mode_enabled()
        found = _prepared.get(storage)
        if found is None or found.state != state:
            found = _prepared[storage] = _Prepared(state, {}, None, {})
        if self.stats is None or not self.stats.given_weights.is_cpu:
            return _Prepared(state, found.apart, None, {})
        if found.weights != (weights := self.stats.given_weights.tolist()):
            found = _prepared[storage] = _Prepared(state, found.apart, weights, {})
        return found


@dataclass(frozen=True, eq=False)
class Operands:
    """There is one more map than there are vertices: the readout."""

    maps: Sequence[LinearMap]
    vertices: Sequence[Any]
    source: InputSource

    @cached_property
    def signature(self) -> Hashable | None:
        """All of the operands that their Program depends on, or None where it holds parts of the model itself."""
        parts: list[Hashable] = [self.source.signature, torch.is_grad_enabled()]
        for step in self.maps:
            if not isinstance(step, Affine):
                return None
            weight, bias = step.weight, step.bias
            parts.append((step.name, weight is not None and (weight.shape, weight.requires_grad)))
            parts.append(bias is not None and (bias.requires_grad,))
        for vertex in self.vertices:
            if type(vertex) is not Activation or vertex.function.torch_only:
                return None
            parts.append((vertex.function, vertex.bypass, vertex.name))
        return tuple(parts)


def tensors_of_map(step: LinearMap) -> list[Tensor]:
    return [step.bias] if isinstance(step, Operator) else [t for t in (step.weight, step.bias) if t is not None]


def checked_like(maps: Sequence[LinearMap], default: Tensor) -> Tensor:
    """A tensor with the dtype and device of all the maps. Compiled loops trust their arguments."""
    like = next((tensor for step in maps for tensor in tensors_of_map(step)), default)
    if not like.is_floating_point():
        raise CumulantNetError(f"the model must hold real floating-point numbers, not {like.dtype}")
    dtype, device = like.dtype, like.device
    for step in maps:
        tensors = tensors_of_map(step)
        for tensor in tensors:
            if tensor.dtype != dtype or tensor.device != device:
                found, expected = (f"{t.dtype} on {t.device}" for t in (tensor, like))
                raise CumulantNetError(f"{step.name} holds {found}, but the first layer holds {expected}")
            if not tensor.numel():
                raise CumulantNetError(f"{step.name} has no units")
        if len(tensors) == 2 and tensors[1].shape != tensors[0].shape[:1]:
            weight, bias = tensors
            raise CumulantNetError(f"{step.name} has {len(weight)} units, but a bias of shape {tuple(bias.shape)}")
    return like
