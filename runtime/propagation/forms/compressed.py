"""Order 3 of a deep network: the factors of earlier layers are compressed, and only a run knows their sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cumulantnet._support.interface import Cost, Footprint, Shape, Slice
from cumulantnet.runtime.kernels.backends import Backend
from cumulantnet.runtime.propagation.compression.families import inherited
from cumulantnet.runtime.propagation.compression.store import Store
from cumulantnet.runtime.propagation.forms.factored import FactoredThird, packed_third
from cumulantnet.runtime.propagation.forms.state import Mapped, Through
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.statistics.packing import packed_size


@dataclass(frozen=True)
class CompressedThird(FactoredThird):
    """What entered the activation is in `store`, or at the first layer that compresses in `older`."""

    variance: Slot  # before the activation
    store: Slot | None
    compression: float

    def slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        made = (self.gain, self.spoke, self.repeated, self.hub, self.variance)
        entered = [self.store] if self.store else [slot for family in self.older for slot in family]
        mapped.store, found = through.builder.run(
            _Carry(self.compression, wanted.indices), through.weight, *made, *entered
        )
        return found


@dataclass(frozen=True)
class _Carry:
    """Gives the store after the linear map, and one slice of it."""

    compression: float
    indices: str
    name = "compress factors"

    def footprint(self, *shapes: Shape) -> Footprint:
        (m, n), (groups, _) = shapes[:2]
        sizes = {"rrr": (m,), "rrs": (m, m), "rst": (packed_size(m, 3),)}
        return Footprint([(groups, 10, m, n), (groups, *sizes[self.indices])], [Cost("contract", 1)], [])

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        made, entered = values[:6], values[6:]
        if len(entered) == 1:
            (store,) = entered
        else:
            families = [inherited(*entered[start : start + 4]) for start in range(0, len(entered), 4)]
            store = Store(families, made[1][:, None][:, :0])
        store = store.carried(backend, self.compression, *made)
        if self.indices == "rst":
            return store, packed_third(*store.factors(backend))
        return store, store.repeated(backend) if self.indices == "rrs" else store.diagonal(backend)
