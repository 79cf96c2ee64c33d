"""`cumulantnet generate`: write a kernel as a module that works on its own."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cumulantnet._base.activation_text import parse_activation
from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import write_atomically
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.named_activations import activation_source
from cumulantnet._base.progress import progress
from cumulantnet._base.spec import KernelSpec, general_spec
from cumulantnet.cli import options

_MOST_ENSEMBLE_ORDER = 4


class ModuleBackend(StrEnum):
    torch = "torch"
    numba = "numba"


def generate(
    truncation: Annotated[int, typer.Option(min=1, metavar="N", help="The highest order of the result.")],
    backend: Annotated[ModuleBackend, typer.Option(help="What the module is written in.")],
    out: Annotated[Path, typer.Option(metavar="FILE.py", help="Where to write it.")],
    input_order: Annotated[
        int | None, typer.Option(min=1, metavar="M", help="The highest order of the input. Default: N.")
    ] = None,
    alpha_order: options.AlphaOrder = None,
    activation: options.Activation = "quadratic",
    ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Averages over weights, through 1/width^N, in torch.")
    ] = False,
) -> None:
    """Write one layer's kernel as a self-contained Python module."""
    from cumulantnet.codegen.compiler import standalone_ensemble_source, standalone_source

    if ensemble:
        options.refuse_options(
            {"--input-order": input_order, "--alpha-order": alpha_order}, "has no place in --ensemble"
        )
        require_at_most(truncation, _MOST_ENSEMBLE_ORDER, "--truncation of --ensemble")
        source = partial(standalone_ensemble_source, truncation, _ensemble_activation(activation, backend))
    else:
        spec, function = _layer(activation, backend, truncation, input_order, alpha_order)
        source = partial(standalone_source, spec, backend.value, function)
    with progress("Deriving the kernel"):
        write_atomically(out, source())
    typer.echo(f"Wrote {out}")


def _layer(
    activation: str, backend: ModuleBackend, truncation: int, input_order: int | None, alpha_order: int | None
) -> tuple[KernelSpec, str | None]:
    """With the source of an activation that is no polynomial."""
    parsed, taken = parse_activation(activation), input_order or truncation
    if parsed.family.is_polynomial:
        if parsed.parameters and parsed.family.couplings:
            raise CumulantNetError(f"a kernel takes its couplings at each call: use --activation {parsed.name}")
        return KernelSpec(parsed.family, taken, truncation, alpha_order), None
    if alpha_order is not None:
        raise CumulantNetError(f"--alpha-order needs a polynomial activation, and {parsed.name} is none")
    if input_order == 1:
        raise CumulantNetError(f"the vertices of {parsed.name} need a covariance: use --input-order 2 or more")
    spec = general_spec(max(taken, 2), truncation)
    return spec, None if parsed.name == "general" else activation_source(parsed.name, parsed.parameters, backend.value)


def _ensemble_activation(activation: str, backend: ModuleBackend) -> str:
    if backend is not ModuleBackend.torch:
        raise CumulantNetError("the contractions of --ensemble run in torch: use --backend torch")
    parsed = parse_activation(activation)
    if parsed.name == "general" or (parsed.family.couplings and not parsed.parameters):
        raise CumulantNetError("--ensemble needs a particular --activation, such as tanh or quadratic(0.5)")
    if not parsed.family.is_polynomial:
        return activation_source(parsed.name, parsed.parameters, "torch")
    numbers = tuple(map(float, parsed.numeric_coefficients()))
    return f"Integrand(torch, lambda z: sum(c * z**k for k, c in enumerate({numbers})), coefficients={numbers})"
