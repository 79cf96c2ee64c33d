"""Order 3 of a deep network: the factors of earlier layers are compressed, and only a run knows their sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape, Slice, StageCost
from cumulantnet.runtime.backends.backends import Backend
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.propagation.compression.chain import Chain
from cumulantnet.runtime.propagation.compression.store import Activated, Store
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.storage.factored import FactoredThird
from cumulantnet.runtime.propagation.storage.state import Mapped, Through, diagonal
from cumulantnet.runtime.statistics.packing import packed_size

# For a plan, measured: how the size follows the share, how often an entry is copied, and the other operations on it.
_SIZE, _SIZE_EXPONENT, _LEAST_SHARE = 0.55, -0.3, 1e-12
_COPIES, _NEWBORN_COPIES, _PASSES = 16, 8, 100


@dataclass(frozen=True)
class CompressedThird(FactoredThird):
    """What entered the activation is in a store, or at the first layer that compresses in `older`."""

    cov: Slot
    entering: Mapped
    chain: Chain

    def slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        builder, store, slices = through.builder, self.entering.store, self.entering.slices
        third = slices.get("rrs") or builder.full(self.cov.shape, 0.0)
        made = (self.gain, self.spoke, self.repeated, self.hub, self.cov, diagonal(builder, slices["rs"]), third)
        entered = [store] if store else [slot for family in self.older for slot in family]
        routine = _Carry(self.chain, is_whole=wanted.indices == "rst")
        mapped.store, found = builder.run(routine, through.weight, mapped.slices["rs"], *made, *entered)
        if not routine.is_whole:
            mapped.spare["rrs"] = found
        return diagonal(builder, found) if wanted.indices == "rrr" else found


def _working_entries(groups: int, outputs: int, inputs: int, rank: int) -> int:
    return groups * max(outputs, inputs) * (_COPIES * rank + _NEWBORN_COPIES * inputs)


@dataclass(frozen=True)
class _Carry:
    """Gives the store after the linear map, and G[r, r, s] or the whole cumulant."""

    chain: Chain
    is_whole: bool
    name = "compress factors"

    def cost(self, *shapes: Shape) -> StageCost:
        """With the sizes that random ReLU networks reach, counted in families that are not compressed."""
        (m, n), groups = shapes[0], shapes[1][0]
        families = min(self.chain.place + 1, max(1, _SIZE * (self.chain.share(n) or _LEAST_SHARE) ** _SIZE_EXPONENT))
        rank = round(families * n)
        products = groups * m * (7 * (m + n) * rank - 4 * n * n)
        store, found = (groups, m, 3 * rank), (groups, packed_size(m, 3)) if self.is_whole else (groups, m, m)
        entries = _working_entries(groups, m, n, rank)
        if self.is_whole:
            products, entries = products + 8 * groups * m**3 * rank, entries + (4 * groups + 2) * m**3
        forward = Cost("contract", products, entries, operands=((0,), tuple(range(1, len(shapes)))))
        passes = Cost("elementwise", _PASSES * groups * m * rank)
        backward = Cost("contract backward", 2 * products, entries // 2)
        return StageCost([store, found], [forward, passes], [backward])

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        """Each group has a store of its own, since what is pruned depends on its numbers."""
        weight, cov, *others = values
        made, entered = others[: len(Activated._fields)], others[len(Activated._fields) :]
        activated = [Activated(*parts) for parts in _by_group(made)]
        if len(entered) == 1:
            (stores,) = entered
        else:
            older = _by_group(entered) if entered else [()] * len(cov)
            stores = [Store.of(factors, own.gain) for factors, own in zip(older, activated, strict=True)]
        if weight.is_cpu:  # the plan could only guess the sizes
            m, n = weight.shape
            needed = sum(_working_entries(1, m, n, store.entries // (3 * n)) for store in stores) * weight.itemsize
            require_memory(needed, "carrying factors that do not shrink", "Raise compression, or use fewer groups.")
        stores = [store.carried(backend, own, weight, self.chain) for store, own in zip(stores, activated, strict=True)]
        read = Store.whole if self.is_whole else Store.repeated
        found = [read(store, backend, own) for store, (own,) in zip(stores, _by_group([cov]), strict=True)]
        return stores, torch.cat(found) if found[1:] else found[0]


def _by_group(tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(1) if len(tensor) > 1 else [tensor] for tensor in tensors), strict=True))
