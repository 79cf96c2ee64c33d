"""Finds a kernel's module: shipped, in the user's cache, or generated now. Nothing else loads the compiler."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from cumulantnet import generated
from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import cache_folder, write_atomically
from cumulantnet._base.progress import logging_progress, progress
from cumulantnet._base.spec import SHARED_LINEAR, EnsembleSpec, GateSpec, KernelSpec, ProductSpec, Spec, linear_spec
from cumulantnet._support.interface import ActivationKernel, EnsembleKernel, LinearKernel, ProductKernel, Stage

# Of the torch modules that have been met, by their names. Any of them may hold stages of the shared one.
_specs = {f"{generated.__name__}.{SHARED_LINEAR.name}_torch": SHARED_LINEAR}
_loading = threading.Lock()


def _compiler() -> ModuleType:
    return importlib.import_module("cumulantnet.codegen.compiler")


@cache
def check_mask(ids: tuple[str, ...], specs: tuple[KernelSpec, ...]) -> None:
    _compiler().check_mask(ids, specs)


@cache
def product_kernel(spec: ProductSpec | GateSpec) -> ProductKernel:
    kernel: ProductKernel = kernel_module(spec, "torch").KERNEL
    return kernel


@cache
def ensemble_kernel(spec: EnsembleSpec) -> EnsembleKernel | None:
    """None where nothing that is wanted starts at so low an order."""
    if spec.order < max(len(spec.wanted[0]) - 1, 1):
        return None
    kernel: EnsembleKernel = kernel_module(spec, "torch").KERNEL
    return kernel


@cache
def activation_kernel(spec: KernelSpec) -> ActivationKernel:
    kernel: ActivationKernel = _described(spec)
    return kernel


@cache
def linear_kernel(order: int = 1) -> LinearKernel:
    """With the maps of whole cumulants up to this order at least."""
    kernel: LinearKernel = _described(linear_spec(max(order, SHARED_LINEAR.order)))
    return kernel


def _described(spec: KernelSpec) -> Any:
    module = kernel_module(spec, "torch")
    _specs[module.__name__] = spec
    return module.KERNEL


@cache
def numba_stage(stage: Stage) -> Callable[..., tuple[Any, ...]]:
    """The same stage in numba. It takes an executor first, and then arrays."""
    module = kernel_module(_specs[stage.function.__module__], "numba")
    function: Callable[..., tuple[Any, ...]] = getattr(module, stage.function.__name__)
    return function


@cache
def kernel_module(spec: Spec, backend: str) -> ModuleType:
    name = f"{spec.name}_{backend}"
    if importlib.util.find_spec(f"{generated.__name__}.{name}"):
        return importlib.import_module(f"{generated.__name__}.{name}")
    path = cache_folder() / "kernels" / compiler_digest() / f"{name}.py"
    with _loading, logging_progress(), progress("Deriving a kernel, which is then cached"):
        source, is_stored = _source(path, lambda: _compiler().runtime_source(spec, backend))
        module = ModuleType(f"_cumulantnet_{compiler_digest()}_{name}")
        # numba finds the globals of cached code by the module's name. With no file, it caches nothing.
        sys.modules[module.__name__] = module
        exec(compile(source, str(path) if is_stored else f"<{name}>", "exec"), vars(module))
    return module


@cache
def compiler_digest() -> str:
    """A kernel is valid for the compiler that wrote it, with all that the compiler imports or copies."""
    package, digest = Path(generated.__file__).parent.parent, hashlib.sha256()
    for folder in ("codegen", "diagrams", "_base", "_support"):
        for file in sorted((package / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _seal(name: str, source: str) -> str:
    return f"# sha256 {hashlib.sha256((name + source).encode()).hexdigest()}\n"


def _source(path: Path, generate: Callable[[], str]) -> tuple[str, bool]:
    """The text of a kernel, and whether the file holds it. A damaged file is never run."""
    with contextlib.suppress(OSError, UnicodeError):
        *lines, seal = path.read_text(encoding="utf-8").splitlines(keepends=True) or [""]
        if seal == _seal(path.name, "".join(lines)):
            return "".join(lines), True
    source = generate()
    try:
        write_atomically(path, source + _seal(path.name, source))
    except CumulantNetError:
        return source, False
    return source, True
