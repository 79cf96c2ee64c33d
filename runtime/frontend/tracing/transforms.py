"""Recording inside torch.func, whose transforms would hide the parameters and change the operations."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from cumulantnet.runtime.frontend.tracing.sandbox import restored


@contextlib.contextmanager
def untransformed(model: nn.Module) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
    """Suspend the transforms, and give the model plain tensors. Yields by id each of them, and what it stands for."""
    stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
    if not torch._C._are_functorch_transforms_active():
        yield stand_ins
        return
    with restored(model), temporarily_clear_interpreter_stack():
        for home in (home for module in model.modules() for home in (module._parameters, module._buffers)):
            for name, tensor in home.items():
                if tensor is not None and _functorch.is_functorch_wrapped_tensor(tensor):
                    home[name] = plain = _plain(tensor)  # type: ignore[assignment]
                    stand_ins[id(plain)] = plain, tensor
        yield stand_ins


def _plain(tensor: Tensor) -> Tensor:
    """Of a batch of tensors, the first."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.detach().requires_grad_(tensor.is_floating_point())
    inner = _plain(_functorch.get_unwrapped(tensor))
    return inner.select(_functorch.maybe_get_bdim(tensor), 0) if _functorch.is_batchedtensor(tensor) else inner
