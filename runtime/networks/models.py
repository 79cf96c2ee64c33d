"""Fully connected networks with the thesis's initialisation."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from numbers import Integral

import torch
from torch import nn

from cumulantnet._base.activation_text import parse_activation
from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.named_activations import NAMED_ACTIVATIONS
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.networks.activations import NamedActivation, Polynomial, Quadratic, finite_number

_THESIS_ACTIVATION = Quadratic(0.5)
_MOST_WIDTHS = 20_000
_MODULES: dict[str, Callable[..., nn.Module]] = {
    **{
        name: getattr(nn, row.module) if row.module else functools.partial(NamedActivation, name)
        for name, row in NAMED_ACTIVATIONS.items()
    },
    "quadratic": lambda alpha=0.5: Quadratic(alpha),
    "cubic": lambda alpha=0.5, beta=0.1: Polynomial([0, 1, alpha, beta]),
}


def named_activation(text: str) -> nn.Module:
    """From a name such as "relu", or a polynomial in z."""
    parsed = parse_activation(text)
    if parsed.name in _MODULES:
        return _MODULES[parsed.name](*parsed.parameters)
    if not parsed.family.is_polynomial:
        raise CumulantNetError(f"the activation {text} is no particular function; name one, such as relu")
    coefficients = parsed.numeric_coefficients()
    is_quadratic = len(coefficients) == 3 and coefficients[:2] == (0, 1)
    return Quadratic(coefficients[2]) if is_quadratic else Polynomial(coefficients)


def private_generator(seed: int | None) -> torch.Generator:
    """A random generator that leaves torch's global one alone; fresh entropy where `seed` is None."""
    generator = torch.Generator()
    if seed is None:
        generator.seed()
    elif isinstance(seed, Integral) and 0 <= int(seed) < 2**64:
        generator.manual_seed(int(seed))
    else:
        raise CumulantNetError(f"the seed must be a whole number from 0 to 2^64 - 1, not {seed!r}")
    return generator


def checked_dtype(dtype: torch.dtype | None) -> torch.dtype:
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if dtype not in (torch.float32, torch.float64):
        raise CumulantNetError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
    return dtype


def mlp(
    widths: Iterable[int],
    activation: nn.Module | str = _THESIS_ACTIVATION,
    seed: int | None = None,
    *,
    weight_std: float = 0.75,
    bias_std: float = 0.75,
    dtype: torch.dtype | None = None,
) -> nn.Sequential:
    """Linear layers of the given widths, from input to output, with `activation` after all but the last.

    `activation` is a module, or text such as "erf". Weights are drawn from N(0, weight_std^2 / inputs) and biases
    from N(0, bias_std^2). One seed gives the same network, up to rounding, in every dtype.
    """
    sizes = list(itertools.islice(widths, _MOST_WIDTHS + 1)) if isinstance(widths, Iterable) else []
    if len(sizes) > _MOST_WIDTHS:
        raise CumulantNetError(f"the length of widths is above the limit of {_MOST_WIDTHS:,}")
    if len(sizes) < 2 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise CumulantNetError(f"widths must be two or more positive whole numbers, not {widths!r}")
    if isinstance(activation, str):
        activation = named_activation(activation)
    if not isinstance(activation, nn.Module):
        raise CumulantNetError(
            f"the activation must be a module such as nn.ReLU() or Elementwise(function), or a name, not {activation!r}"
        )
    if min(finite_number(weight_std, "weight_std"), finite_number(bias_std, "bias_std")) < 0:
        raise CumulantNetError("weight_std and bias_std must not be negative")
    dtype, shapes = checked_dtype(dtype), list(itertools.pairwise(map(int, sizes)))
    entries = [inputs * outputs for inputs, outputs in shapes]
    require_memory(dtype.itemsize * sum(entries) + 16 * max(entries), "holding the weights", "Use narrower layers.")

    generator = private_generator(seed)

    def draw(std: float, *shape: int) -> nn.Parameter:
        normal = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        return nn.Parameter((std * normal).to(dtype))

    layers: list[nn.Module] = []
    for inputs, outputs in shapes:
        linear = nn.Linear(inputs, outputs, device="meta")  # draws nothing from the global generator
        linear.weight = draw(weight_std / math.sqrt(inputs), outputs, inputs)
        linear.bias = draw(bias_std, outputs)
        layers += [linear, copy.deepcopy(activation)]
    return nn.Sequential(*layers[:-1])
