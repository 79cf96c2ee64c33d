"""The driver: a kernel's spec -> its listing -> the text of a module."""

from collections.abc import Sequence
from functools import lru_cache

from cumulantnet import generated
from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.spec import SHARED_LINEAR, KernelSpec
from cumulantnet.codegen.affine import Repeats, slice_stages
from cumulantnet.codegen.factors import factor_stages
from cumulantnet.codegen.general import general_listing
from cumulantnet.codegen.listing import Listing
from cumulantnet.codegen.polynomial import polynomial_listing
from cumulantnet.codegen.printers import numba_printer, torch_printer
from cumulantnet.codegen.printers.bundle import bundled, importing
from cumulantnet.codegen.printers.description import description, slice_names
from cumulantnet.codegen.readout import readout_stages
from cumulantnet.diagrams.enumeration import integer_partitions
from cumulantnet.diagrams.selection import check_mask

__all__ = ["check_mask", "make_listing", "runtime_source", "standalone_source"]

MAX_POLYNOMIAL_ORDER, MAX_GENERAL_ORDER, MAX_INPUT_ORDER = 6, 4, 10


@lru_cache(maxsize=32)
def make_listing(spec: KernelSpec) -> Listing:
    if spec.family is None:
        _check_order("a linear map carries", spec.order, MAX_INPUT_ORDER)
        slices = tuple((1,) * order for order in range(1, spec.order + 1))
        return Listing(spec, (*readout_stages(), *factor_stages()), slices)
    if spec.family.is_polynomial:
        _check_order("a polynomial's kernel gives", spec.order, MAX_POLYNOMIAL_ORDER)
        _check_order("one vertex takes", min(spec.input_order, spec.family.degree or 1), MAX_INPUT_ORDER)
        return polynomial_listing(spec)
    _check_order("the kernel of a general activation gives", spec.order, MAX_GENERAL_ORDER)
    _check_order("the kernel of a general activation takes", spec.input_order, MAX_POLYNOMIAL_ORDER)
    return general_listing(spec)


def _check_order(subject: str, order: int, most: int) -> None:
    if not 1 <= order <= most:
        raise CumulantNetError(f"{subject} cumulants of orders 1 to {most}, not {order}")


def runtime_source(spec: KernelSpec, backend: str) -> str:
    """A module as the runtime loads it. Costs are alike for both backends, so the torch module describes the two."""
    listing, shared = make_listing(spec), _shared_slices()
    own = shared if spec == SHARED_LINEAR else [repeats for repeats in listing.slices if repeats not in shared]
    home = f"{generated.__name__}.{SHARED_LINEAR.name}_{backend}"
    elsewhere = {name: home for repeats in shared for name in slice_names(repeats)}
    described = description(listing, own) if backend == "torch" else []
    return importing(backend, _header(spec, backend), [*_definitions(listing, own, backend), *described], elsewhere)


def _shared_slices() -> list[Repeats]:
    """A higher cumulant of one unit alone is left out: only a kernel that gives no covariance asks for it."""
    orders = range(1, SHARED_LINEAR.order + 1)
    return [repeats for order in orders for repeats in integer_partitions(order, max(order - 1, 2))]


def standalone_source(spec: KernelSpec, backend: str, function: str | None = None) -> str:
    """A module that needs nothing but its backend. `function`, an expression in z, fixes a general activation."""
    listing = make_listing(spec)
    return bundled(backend, _header(spec, backend), _definitions(listing, listing.slices, backend, function))


def _definitions(
    listing: Listing, slices: Sequence[Repeats], backend: str, function: str | None = None
) -> list[list[str]]:
    spec, printer = listing.spec, {"torch": torch_printer, "numba": numba_printer}[backend]
    has_layer = spec.family is not None and not spec.variant
    entry_points = printer.entry_points(listing, _layer_summary(spec, function), function) if has_layer else []
    maps = (stage for repeats in slices for stage in slice_stages(repeats))
    return [*entry_points, *printer.definitions([*listing.stages, *maps])]


def _formula(spec: KernelSpec) -> str:
    assert spec.family is not None
    terms = []
    for power, coefficient in enumerate(spec.family.coefficients):
        variable = [] if power == 0 else ["z"] if power == 1 else [f"z^{power}"]
        for number, couplings in coefficient:
            words = [*([str(abs(number))] if abs(number) != 1 else []), *couplings, *variable]
            terms += ["-" if number < 0 else "+", " ".join(words) or "1"]
    return " ".join(terms).removeprefix("+ ")


def _header(spec: KernelSpec, backend: str) -> list[str]:
    if spec.family is None:
        subject = f"Affine maps of cumulants up to order {spec.order}, and the loss"
    else:
        activation = f"phi(z) = {_formula(spec)}" if spec.family.is_polynomial else "an activation phi"
        subject = (
            f"Cumulants of phi(W x + b) up to order {spec.order}, from input order {spec.input_order}, for {activation}"
        )
    cut = (
        [f"Terms with a higher cumulant are cut after {spec.alpha_order} nonlinear vertices."]
        if spec.alpha_order is not None
        else []
    )
    return [
        f'"""{subject}.',
        "",
        *cut,
        "In the stages, arrays have one leading axis of groups, n counts inputs and m units. A size such as m_3 is",
        "that of a packed axis, which holds each entry r >= s >= t of a symmetric tensor once.",
        "",
        f"Generated by cumulantnet for {backend}. Do not edit.",
        '"""',
    ]


def _layer_summary(spec: KernelSpec, function: str | None) -> list[str]:
    assert spec.family is not None
    listed = ", ".join(spec.family.couplings) + "," * (len(spec.family.couplings) == 1)
    is_open = not spec.family.is_polynomial and function is None
    couplings = "(phi,) or (phi, kinks), where phi acts on each element" if is_open else f"({listed})"
    return [
        f'"""One affine map and activation: cumulants of orders 1 to {spec.input_order} -> orders 1 to {spec.order}.',
        "",
        "`weight` is (m, n) and `bias` (m,). The cumulant of order k is dense: any batch axes, then k axes of size n.",
        f"`couplings` is {couplings}.",
        '"""',
    ]
