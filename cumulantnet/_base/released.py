"""Pickles name a class by its module. This is where the names in released pickles live now."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The released module -> its present one -> the names that went there. All are below `cumulantnet`.
MOVED: dict[str, dict[str, str]] = {
    "_errors": {"_base.errors": "CumulantNetError CumulantNetWarning DivergenceError ValidityError"},
    "_family": {"_base.family": "Family"},
    "_sweep_results": {"sweeps.results": "Run Sweep"},
    "_sweeps": {"sweeps.sweeps": "sweep"},
    "runtime.accumulator": {"runtime.estimation.accumulator": "Accumulator"},
    "runtime.activations": {"runtime.networks.activations": "Elementwise Polynomial Quadratic relu_polynomial"},
    "runtime.closed_forms": {"runtime.analysis.closed_forms": "generating_function loss_variance mean_field_loss"},
    "runtime.comparison": {"runtime.analysis.comparison": "Comparison LayerComparison compare"},
    "runtime.costs": {"runtime.propagation.program.costs": "Plan Step"},
    "runtime.cumulants": {"runtime.statistics.cumulants": "Cumulants Subspace _stored_form"},
    "runtime.densities": {
        "runtime.analysis.densities": "Density _Hill edgeworth gaussian mixture predicted_accuracy relative_kl"
    },
    "runtime.estimation": {"runtime.estimation.estimation": "estimate"},
    "runtime.mixtures": {"runtime.statistics.mixtures": "mixture_cumulants", "runtime.statistics.sampling": "sample"},
    "runtime.model_files": {"runtime.storage.model_files": "load_model save_model"},
    "runtime.models": {"runtime.networks.models": "mlp"},
    "runtime.power_sums": {"runtime.estimation.power_sums": "PowerSums"},
    "runtime.propagation": {"runtime.propagation.propagation": "Layer loss plan propagate propagate_layers"},
    "runtime.schedule": {"runtime.propagation.schedule": "required_orders"},
    "runtime.statistics": {"runtime.statistics.statistics": "Statistics"},
    "runtime.statistics_files": {"runtime.storage.statistics_files": "load"},
    "runtime.training": {"runtime.training.training": "History fit fit_samples"},
    "runtime.truncation": {"runtime.propagation.truncation": "Truncation"},
}
_PREFIX = "cumulantnet."


def former_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a released module, or of the package that has taken its name."""

    def find(name: str) -> Any:
        for home, names in MOVED[module.removeprefix(_PREFIX)].items():
            if name in names.split():
                return getattr(importlib.import_module(_PREFIX + home), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _FormerModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_former = fullname.startswith(_PREFIX) and fullname.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(fullname, self) if is_former else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = former_names(module.__name__)


def install() -> None:
    """Last in line, so that it answers only for modules that no longer exist."""
    sys.meta_path.append(_FormerModules())
