"""torch's global modes, as far as kernels must know of them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_functorch_active() -> bool:
    """Under torch.func a tensor's values cannot be looked at."""
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is on. Compiled loops would see only the plain values."""
    return is_functorch_active() or forward_ad._current_level >= 0


def is_batched(cotangent: Tensor) -> bool:
    """Whether this stands for many cotangents, as in a vectorised Jacobian."""
    return is_functorch_active() or torch._C._functorch.is_legacy_batchedtensor(cotangent)


def is_last_backward() -> bool:
    """Whether autograd frees the graph after the backward pass that is running."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def as_operand(tensor: Tensor, like: Tensor) -> Tensor:
    """In the dtype and on the device of `like`. What was made in inference mode is copied, for autograd to keep."""
    tensor = tensor.to(like)
    return tensor.clone() if tensor.is_inference() and torch.is_grad_enabled() else tensor


def without_autocast(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cumulants are small differences of large terms, so they keep the model's precision."""

    @functools.wraps(function)
    def precise(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not torch._C._is_any_autocast_enabled():
            return function(*arguments, **options)
        with torch._C._DisableAutocast():
            return function(*arguments, **options)

    return precise
