"""Tells whether cumulants have changed in place. A tensor's version misses writes through `.data` and NumPy."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from cumulantnet.runtime.base.modes import storage_holders
from cumulantnet.runtime.statistics.cumulants import Cumulants, Form

# Reading more than this at every step would slow training, so it is avoided where nobody can have written.
_ALWAYS_READ_BYTES = 2**20


def origins(cumulants: Cumulants) -> Sequence[Form]:
    """Everything that the cumulants are made from."""
    if subspace := cumulants._reduced:
        return (*origins(subspace.cumulants), subspace.centre, subspace.basis, subspace.residual)
    if cumulants._noise is not None:
        return cumulants._forms[0], cumulants._noise
    return cumulants._given or cumulants._forms


def fingerprint(cumulants: Cumulants) -> Hashable | None:
    """Equal as long as the numbers are. None where they cannot be read without waiting for a device."""
    if not all(isinstance(part, Tensor) and part.is_cpu for part in origins(cumulants)):
        return None
    if subspace := cumulants._reduced:
        return fingerprint(subspace.cumulants), *map(_digest, (subspace.centre, subspace.basis, subspace.residual))
    if cumulants._given or cumulants._noise is not None:
        return tuple(map(_digest, origins(cumulants)))
    return tuple(_own_digest(cumulants, position) for position in range(cumulants.order))


def _digest(tensor: Any) -> Hashable:
    # One entry counts as contiguous whatever its stride.
    content = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, xxhash.xxh3_64_intdigest(content)


def _own_digest(cumulants: Cumulants, position: int) -> Hashable:
    """A tensor that the library made cannot change while nobody else holds it. Handing it out forgets its digest."""
    forms: Any = cumulants._forms
    if forms[position].nbytes <= _ALWAYS_READ_BYTES:
        return _digest(forms[position])
    if position in cumulants._sealed:
        return cumulants._sealed[position]
    digest = _digest(forms[position])
    if _holders(forms, position) == _holders((torch.empty(1),), 0):
        cumulants._sealed[position] = digest
    return digest


def _holders(tensors: Sequence[Tensor], position: int) -> tuple[int, int]:
    return sys.getrefcount(tensors[position]), storage_holders(tensors[position])
