"""Which slot's entry lies where in the memory of traced tensors. Views and writes in place need nothing more."""

import numpy as np
from torch import Tensor

from cumulantnet.runtime.frontend.graph import Index
from cumulantnet.runtime.frontend.tracing.tape import Traced

_SLOT = 32  # a code holds an entry's slot above this bit, and its position below


class Contents:
    """One block of memory, at first filled by one tensor."""

    def __init__(self, slot: int, tensor: Tensor) -> None:
        self._sizes = {slot: tensor.numel()}
        self._length = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._codes: Index | None = None  # None while the memory is the slot, in order
        if not self._is_all(tensor):
            self._codes = np.full(self._length, slot << _SLOT)
            self.write(slot, tensor)

    def write(self, slot: int, view: Tensor) -> None:
        if self._is_all(view):
            self._sizes, self._codes = {}, None
        else:
            self._window(view)[...] = ((slot << _SLOT) + np.arange(view.numel())).reshape(view.shape)
        self._sizes[slot] = view.numel()

    def read(self, view: Tensor, is_detached: bool) -> Traced:
        if self._codes is None and self._is_all(view):
            return Traced(tuple(self._sizes), None, tuple(view.shape), is_detached)
        codes = self._window(view).flatten()
        slots, owners = np.unique(codes >> _SLOT, return_inverse=True)
        starts = np.cumsum([0, *(self._sizes[slot] for slot in slots)])
        return Traced(tuple(slots.tolist()), starts[owners] + codes % 2**_SLOT, tuple(view.shape), is_detached)

    def _is_all(self, view: Tensor) -> bool:
        return view.numel() == self._length and view.is_contiguous()

    def _window(self, view: Tensor) -> Index:
        if self._codes is None:
            self._codes = (next(iter(self._sizes)) << _SLOT) + np.arange(self._length)
        strides = [self._codes.itemsize * stride for stride in view.stride()]
        return np.lib.stride_tricks.as_strided(self._codes[view.storage_offset() :], view.shape, strides)
