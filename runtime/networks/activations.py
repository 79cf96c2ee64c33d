"""Activations as torch modules, and the value that describes any activation to the runtime."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from cumulantnet._base.activation_text import relu_series
from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.named_activations import NAMED_ACTIVATIONS, kinks_and_slope, parameters_of
from cumulantnet._base.pickling import public


def finite_number(value: Any, what: str) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise CumulantNetError(f"{what} is a constant and cannot be trained: pass a float")
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise CumulantNetError(f"{what} must be a finite number, not {value!r}")
    return number


def _finite_numbers(values: Iterable[SupportsFloat], what: str) -> tuple[float, ...]:
    try:
        return tuple(finite_number(value, f"each of the {what}") for value in values)
    except TypeError:
        raise CumulantNetError(f"the {what} must be a list of numbers, not {values!r}") from None


def _horner(coefficients: tuple[float, ...], z: Tensor) -> Tensor:
    result = 0 * z + coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * z + coefficient
    return result


class _Listener(threading.local):
    """While a thread records a model, this runs the modules below, so that each is one step and not its arithmetic."""

    run: Callable[[nn.Module, Callable[[Tensor], Tensor], Tensor], Tensor] | None = None


listener = _Listener()


def _one_step(module: nn.Module, formula: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    return listener.run(module, formula, z) if listener.run else formula(z)


@public()
class Quadratic(nn.Module):
    """The activation z + alpha z^2."""

    def __init__(self, alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = finite_number(alpha, "alpha")

    def forward(self, z: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return _one_step(self, self._formula, z)
        return self._formula(z)

    def _formula(self, z: Tensor) -> Tensor:
        return z + self.alpha * z * z

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"


@public()
class Polynomial(nn.Module):
    """The activation c_0 + c_1 z + c_2 z^2 + ..., from `coefficients` = [c_0, c_1, ...]."""

    def __init__(self, coefficients: Iterable[SupportsFloat]) -> None:
        super().__init__()
        numbers = _finite_numbers(coefficients, "coefficients")
        if not numbers:
            raise CumulantNetError("a polynomial needs at least one coefficient")
        degree = max((power for power, number in enumerate(numbers) if number), default=0)
        self.coefficients = numbers[: degree + 1]

    def forward(self, z: Tensor) -> Tensor:
        return _one_step(self, functools.partial(_horner, self.coefficients), z)

    def extra_repr(self) -> str:
        return str(list(self.coefficients))


class NamedActivation(nn.Module):
    """An activation that torch has no module for, such as "erf" or "sin"."""

    def __init__(self, name: str) -> None:
        super().__init__()
        names = [known for known, row in NAMED_ACTIVATIONS.items() if not row.module]
        if name not in names:
            raise CumulantNetError(f"the name of this activation must be one of {', '.join(names)}, not {name!r}")
        self.name = name

    def forward(self, z: Tensor) -> Tensor:
        return _one_step(self, named_function(self.name), z)

    def extra_repr(self) -> str:
        return self.name


@public()
class Elementwise(nn.Module):
    """Any other activation: a torch function that acts on each entry alone and accepts float64.

    `kinks` are the points where it is not smooth. Integrals are split there, and an undeclared kink
    costs time. It runs on the torch backend only.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], kinks: Iterable[float] = ()) -> None:
        super().__init__()
        self.function = function
        self.kinks = tuple(sorted(set(_finite_numbers(kinks, "kinks"))))
        self._require_elementwise()

    def forward(self, z: Tensor) -> Tensor:
        return _one_step(self, self.function, z)

    def extra_repr(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name}, kinks={list(self.kinks)}"

    def _require_elementwise(self) -> None:
        probe = torch.linspace(-2.9, 3.3, 12, dtype=torch.float64, device="cpu").reshape(3, 4)
        try:
            whole = self.function(probe.clone())
            apart = torch.cat([self.function(entry.clone()) for entry in probe.reshape(-1, 1)])
            agree = whole.shape == probe.shape and whole.flatten().double().allclose(apart.double())
        except Exception as error:
            raise CumulantNetError(
                f"Elementwise needs a function of a float64 tensor, but {self.function!r} failed: {error}"
            ) from error
        if not agree:
            raise CumulantNetError(
                f"Elementwise needs a finite, deterministic function that acts on each entry alone, "
                f"and {self.function!r} is not one"
            )


def relu_polynomial(degree: int = 2, *, gamma: float = 1.0) -> Polynomial:
    """ReLU near zero: the Taylor polynomial of z / (1 + exp(-gamma z)) (thesis, appendix A.2).

    It starts z / 2 + gamma z^2 / 4 - gamma^3 z^4 / 48 and converges for |z| < pi / gamma.
    """
    if not isinstance(degree, Integral) or not 1 <= int(degree) <= 64:
        raise CumulantNetError(f"the degree must be a whole number from 1 to 64, not {degree!r}")
    if finite_number(gamma, "gamma") <= 0:
        raise CumulantNetError(f"gamma must be positive, not {gamma!r}")
    return Polynomial(relu_series(Fraction(float(gamma)), int(degree)))


_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    name: eval(f"lambda {', '.join(['z', *row.defaults])}: {row.in_torch}", {"torch": torch})
    for name, row in NAMED_ACTIVATIONS.items()
}


@dataclass(frozen=True)
class ActivationFunction:
    """An activation as a hashable value, apart from the module or call that it was read from."""

    name: str
    parameters: tuple[float, ...] = ()
    kinks: tuple[float, ...] = ()
    coefficients: tuple[float, ...] | None = None
    alpha: float | None = None
    wrapped: Elementwise | None = None
    expression: Callable[[Tensor], Tensor] | None = None  # several of torch's operations, as a hashable value
    slope: float | None = None  # below zero, of a ReLU or LeakyReLU
    segments: tuple[tuple["ActivationFunction", int], ...] = ()  # functions side by side, with their units

    @property
    def torch_only(self) -> bool:
        return self.wrapped is not None or any(function.torch_only for function, _ in self.segments)

    @property
    def rises(self) -> bool:
        """Whether it is known never to fall."""
        row = NAMED_ACTIVATIONS.get(self.name)
        return row is not None and row.rises and min(self.parameters, default=0) >= 0

    def __call__(self, z: Tensor) -> Tensor:
        if self.wrapped is not None:
            return self.wrapped.function(z.clone())  # the user's function may work in place
        if self.expression is not None:
            return self.expression(z)
        if self.coefficients is not None:
            return _horner(self.coefficients, z)
        if self.segments:
            parts = z.split([units for _, units in self.segments], -1)
            return torch.cat([function(part) for (function, _), part in zip(self.segments, parts, strict=True)], -1)
        return _IN_TORCH[self.name](z, *self.parameters)


def side_by_side(segments: Iterable[tuple[ActivationFunction, int]]) -> ActivationFunction:
    """The activation of a layer whose runs of units have these functions."""
    parts = (part for function, units in segments if units for part in function.segments or [(function, units)])
    runs = itertools.groupby(parts, key=lambda part: part[0])
    joined = tuple((function, sum(units for _, units in run)) for function, run in runs)
    return joined[0][0] if len(joined) == 1 else ActivationFunction("segments", segments=joined)


@functools.lru_cache(maxsize=256)
def named_function(name: str, *parameters: float) -> ActivationFunction:
    """The activation "quadratic", "polynomial", or one of the table with its parameters in torch's order."""
    numbers = _finite_numbers(parameters, f"parameters of {name}")
    if name == "quadratic":
        return ActivationFunction(name, numbers, coefficients=(0.0, 1.0, numbers[0]), alpha=numbers[0])
    if name == "polynomial":
        return ActivationFunction(name, numbers, coefficients=numbers)
    numbers = tuple(parameters_of(name, numbers).values())
    try:
        kinks, slope = kinks_and_slope(name, numbers)
    except ZeroDivisionError:
        zero = next(key for key, value in parameters_of(name, numbers).items() if not value)
        raise CumulantNetError(f"the {zero} of {name} must not be zero") from None
    return ActivationFunction(name, numbers, kinks, slope=slope)


def _wrapped(module: Elementwise) -> ActivationFunction:
    if any(parameter.requires_grad for parameter in module.parameters()):
        raise CumulantNetError("its function has trainable parameters: freeze them with requires_grad_(False)")
    return ActivationFunction("elementwise", kinks=module.kinks, wrapped=module)


def _of_torch(name: str, module: Any) -> ActivationFunction:
    if name == "gelu" and module.approximate == "tanh":
        return named_function("gelu_tanh")
    return named_function(name, *(getattr(module, attribute) for attribute in NAMED_ACTIVATIONS[name].defaults))


MODULE_FUNCTIONS: dict[type[nn.Module], Callable[[Any], ActivationFunction]] = {
    Quadratic: lambda module: named_function("quadratic", module.alpha),
    Polynomial: lambda module: named_function("polynomial", *module.coefficients),
    Elementwise: _wrapped,
    NamedActivation: lambda module: named_function(module.name),
    **{
        getattr(nn, row.module): functools.partial(_of_torch, name)
        for name, row in NAMED_ACTIVATIONS.items()
        if row.module
    },
}


def activation_function(module: nn.Module) -> ActivationFunction:
    """Describe one of the supported activation modules."""
    for kind, describe in MODULE_FUNCTIONS.items():
        if type(module).forward is kind.forward:
            return describe(module)
    raise CumulantNetError(f"{type(module).__name__} is not a known activation: wrap it in Elementwise")
