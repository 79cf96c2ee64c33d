"""The key of a kernel, shared by the runtime and the compiler. It holds no sizes."""

import hashlib
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from cumulantnet._base.family import GENERAL, QUADRATIC, Family


class Third(Enum):
    """How a kernel gives order 3. Here and below, a value is a word of the module's name."""

    WHOLE = ""
    FACTORS = "factored"


class Fourth(Enum):
    """How a kernel gives order 4: whole, if its order reaches that far, or only the trace, beside order 3."""

    WHOLE = ""
    TRACE = "trace"


class Couplings(Enum):
    SHARED = ""
    PER_UNIT = "per_unit"


class Budget(NamedTuple):
    """The largest cost of a diagram of a general activation. Those on one or two units take only width^2 work."""

    pairs: int
    larger: int

    @classmethod
    def least(cls, input_order: int, order: int) -> "Budget":
        """The one that lets every order through: a cumulant of order n costs at most n - 1."""
        return cls(max(input_order, order, 2) - 1, order - 1)

    def on(self, units: int) -> int:
        return self.pairs if units <= 2 else self.larger


@dataclass(frozen=True)
class KernelSpec:
    """One affine map and activation, from cumulants up to `input_order` to cumulants up to `order`."""

    family: Family | None  # None: the affine map alone, with the readout of the loss at order 2
    input_order: int
    order: int
    alpha_order: int | None = None
    budget: Budget | None = None  # of a general activation
    third: Third = Third.WHOLE
    fourth: Fourth = Fourth.WHOLE
    couplings: Couplings = Couplings.SHARED
    mask: tuple[str, ...] = ()  # ids of the diagrams that are switched off

    @property
    def factored(self) -> bool:
        return self.third is Third.FACTORS

    @property
    def variant(self) -> list[str]:
        """What sets it apart from a plain layer, which takes shared couplings and gives whole cumulants."""
        return [choice.value for choice in (self.fourth, self.third, self.couplings) if choice.value]

    @property
    def name(self) -> str:
        """A module name that no other spec has."""
        if self.family is None:
            return f"linear_{self.order}"
        words = [self.family.name if self.family.name.isidentifier() else "polynomial"]
        words += [str(self.input_order), "to", str(self.order)]
        words += [f"alpha{self.alpha_order}"] if self.alpha_order is not None else []
        if self.budget is not None:
            is_usual = self.budget.larger == Budget.least(self.input_order, self.order).larger
            words += [f"budget{self.budget.pairs}", *([] if is_usual else [f"and{self.budget.larger}"])]
        words += self.variant
        if self.mask or self.family not in (QUADRATIC, GENERAL):
            words.append(hashlib.sha256(repr((self.family, self.mask)).encode()).hexdigest()[:12])
        return "_".join(words)


@dataclass(frozen=True)
class ProductSpec:
    """A batch of matrix products a b, from cumulants up to `input_order` to cumulants up to `order`."""

    input_order: int
    order: int
    bypass: bool
    noise: int = 0  # where the entries of b are independent noise, the highest order of its cumulants

    @property
    def name(self) -> str:
        noise = f"_noise{self.noise}" if self.noise else ""
        return f"product_{self.input_order}_to_{self.order}{'_bypass' * self.bypass}{noise}"


@dataclass(frozen=True)
class GateSpec:
    """The cumulant of one or two outputs a^powers[i] phi(b), for Gaussian a and b. The power 0 is a bypass unit."""

    powers: tuple[int, ...]

    @property
    def name(self) -> str:
        return "gate_" + "".join(map(str, self.powers))


@dataclass(frozen=True)
class EnsembleSpec:
    """A layer's recursion for averages over weights, through 1/width^order, for the cumulants of these colours."""

    order: int
    wanted: tuple[tuple[str, ...], ...]

    @property
    def name(self) -> str:
        return "_".join([f"ensemble_{self.order}", *map("".join, self.wanted)])


Spec = KernelSpec | ProductSpec | GateSpec | EnsembleSpec


def linear_spec(order: int) -> KernelSpec:
    return KernelSpec(None, order, order)


# The shipped module with the slices of the affine map up to this order. Other kernels import theirs from it.
SHARED_LINEAR = linear_spec(4)


def general_spec(
    input_order: int, order: int, budget: int | None = None, third: Third = Third.WHOLE, fourth: Fourth = Fourth.WHOLE
) -> KernelSpec:
    """The kernel of any activation, with the least budget unless one is given."""
    chosen = least = Budget.least(input_order, order)
    if budget is not None:
        # Only the leading diagrams on three units are stars, which factors can hold.
        larger = min(budget, least.larger) if third is Third.FACTORS else budget
        chosen = Budget(budget, larger if order > 2 else least.larger)
    return KernelSpec(GENERAL, input_order, order, budget=chosen, third=third, fourth=fourth)
