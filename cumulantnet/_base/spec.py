"""The key of a kernel, shared by the runtime and the compiler. It holds no sizes."""

import hashlib
from dataclasses import dataclass

from cumulantnet._base.family import GENERAL, QUADRATIC, Family


@dataclass(frozen=True)
class KernelSpec:
    """One affine map and activation, from cumulants up to `input_order` to cumulants up to `order`."""

    family: Family | None  # None: the affine map alone, with the readout of the loss at order 2
    input_order: int
    order: int
    alpha_order: int | None = None
    budget: int | None = None  # general activations: the largest cost of a diagram on one or two units
    trace: bool = False  # also give the full trace of order 4
    factored: bool = False  # give order 3 as factors
    per_unit: bool = False  # each unit has its own couplings
    mask: tuple[str, ...] = ()  # ids of the diagrams that are switched off

    @property
    def name(self) -> str:
        """A module name that no other spec has."""
        if self.family is None:
            return f"linear_{self.order}"
        words = [self.family.name if self.family.name.isidentifier() else "polynomial"]
        words += [str(self.input_order), "to", str(self.order)]
        words += [f"alpha{self.alpha_order}"] if self.alpha_order is not None else []
        words += [f"budget{self.budget}"] if self.budget is not None else []
        words += [flag for flag in ("trace", "factored", "per_unit") if getattr(self, flag)]
        if self.mask or self.family not in (QUADRATIC, GENERAL):
            words.append(hashlib.sha256(repr((self.family, self.mask)).encode()).hexdigest()[:12])
        return "_".join(words)


def linear_spec(order: int) -> KernelSpec:
    return KernelSpec(None, order, order)


def general_spec(input_order: int, order: int, mask: tuple[str, ...] = ()) -> KernelSpec:
    """The kernel of any activation, with the least budget that lets every order through."""
    return KernelSpec(GENERAL, input_order, order, budget=max(input_order, order, 2) - 1, mask=mask)
