"""A compiler and runtime for the statistics of neural networks.

The names in `__all__`, and the modules `densities`, `machines`, `plots` and `tasks`, are the public interface.
Everything else is private. Names load on first use, so that `derive` and `--help` need no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cumulantnet._errors import CumulantNetError, CumulantNetWarning, DivergenceError, ValidityError

if TYPE_CHECKING:
    from cumulantnet._sweeps import sweep
    from cumulantnet.diagrams.expansion import derive
    from cumulantnet.report.explanation import explain
    from cumulantnet.runtime.accumulator import Accumulator
    from cumulantnet.runtime.activations import Elementwise, Polynomial, Quadratic, relu_polynomial
    from cumulantnet.runtime.comparison import compare
    from cumulantnet.runtime.cumulants import Cumulants
    from cumulantnet.runtime.estimation import estimate
    from cumulantnet.runtime.mixtures import mixture_cumulants, sample
    from cumulantnet.runtime.model_files import load_model, save_model
    from cumulantnet.runtime.models import mlp
    from cumulantnet.runtime.propagation import loss, plan, propagate, propagate_layers
    from cumulantnet.runtime.schedule import required_orders
    from cumulantnet.runtime.statistics import Statistics
    from cumulantnet.runtime.statistics_files import load
    from cumulantnet.runtime.training import fit, fit_samples
    from cumulantnet.runtime.truncation import Truncation

__all__ = [
    "Accumulator",
    "CumulantNetError",
    "CumulantNetWarning",
    "Cumulants",
    "DivergenceError",
    "Elementwise",
    "Polynomial",
    "Quadratic",
    "Statistics",
    "Truncation",
    "ValidityError",
    "compare",
    "derive",
    "estimate",
    "explain",
    "fit",
    "fit_samples",
    "load",
    "load_model",
    "loss",
    "mixture_cumulants",
    "mlp",
    "plan",
    "propagate",
    "propagate_layers",
    "relu_polynomial",
    "required_orders",
    "sample",
    "save_model",
    "sweep",
]

_MODULES = ("densities", "machines", "plots", "tasks")
_HOMES = {
    "_sweeps": ["sweep"],
    "diagrams.expansion": ["derive"],
    "report.explanation": ["explain"],
    "runtime.accumulator": ["Accumulator"],
    "runtime.activations": ["Elementwise", "Polynomial", "Quadratic", "relu_polynomial"],
    "runtime.comparison": ["compare"],
    "runtime.cumulants": ["Cumulants"],
    "runtime.estimation": ["estimate"],
    "runtime.mixtures": ["mixture_cumulants", "sample"],
    "runtime.model_files": ["load_model", "save_model"],
    "runtime.models": ["mlp"],
    "runtime.propagation": ["loss", "plan", "propagate", "propagate_layers"],
    "runtime.schedule": ["required_orders"],
    "runtime.statistics": ["Statistics"],
    "runtime.statistics_files": ["load"],
    "runtime.training": ["fit", "fit_samples"],
    "runtime.truncation": ["Truncation"],
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
