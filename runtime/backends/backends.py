"""A backend runs the stages of kernels on tensors, inside autograd. Both have the same stages and storage."""

import os
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._support.interface import Stage
from cumulantnet.runtime.backends.kernels import compiled_twin
from cumulantnet.runtime.base.modes import is_transformed

_IS_JIT_OFF = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")


@cache
def _compiled() -> ModuleType:
    from cumulantnet.runtime.backends import compiled  # loads numba, which the torch backend does without

    return compiled


class UncapturableError(Exception):
    """The work has to run call by call."""


class Backend(Protocol):
    name: str

    def call(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]: ...


class TorchBackend:
    name = "torch"

    def call(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return stage.function(*inputs)


class NumbaBackend:
    name = "numba"

    def call(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _compiled().call_compiled(compiled_twin(stage), stage.function, inputs)  # type: ignore[no-any-return]

    def obstacle(self, like: Tensor) -> str | None:
        """Why it cannot work on such tensors."""
        if not like.is_cpu or like.dtype not in (torch.float32, torch.float64):
            return f"needs float32 or float64 on the CPU, not {like.dtype} on {like.device}"
        if is_transformed():
            return 'does not support torch.func or forward mode: use backend="torch"'
        return "needs compilation, which NUMBA_DISABLE_JIT turns off" if _IS_JIT_OFF else None


TORCH, NUMBA = TorchBackend(), NumbaBackend()
_NAMES = ("auto", TORCH.name, NUMBA.name)


def check_backend(name: str) -> None:
    if name not in _NAMES:
        raise CumulantNetError(f"backend must be one of {', '.join(_NAMES)}, not {name!r}")
