"""A compiler and runtime for the statistics of neural networks.

The names in `__all__`, and the modules `densities`, `estimators`, `machines`, `plots`, `symbols` and `tasks`, are
public. Everything else is private. Names load on first use, so that `derive` and `--help` need no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cumulantnet._base.errors import AccuracyError, CumulantNetError, CumulantNetWarning, DivergenceError, ValidityError

if TYPE_CHECKING:
    from cumulantnet.diagrams.ensembles import derive_ensemble
    from cumulantnet.diagrams.expansion import derive
    from cumulantnet.report.explanation import explain
    from cumulantnet.runtime.analysis.comparison import compare
    from cumulantnet.runtime.analysis.decomposition import decompose
    from cumulantnet.runtime.analysis.flows import Flow, flow
    from cumulantnet.runtime.ensembles.critical import critical
    from cumulantnet.runtime.ensembles.ensemble import ensemble
    from cumulantnet.runtime.io.model_files import load_model, save_model
    from cumulantnet.runtime.io.statistics_files import load
    from cumulantnet.runtime.networks.activations import Elementwise, Polynomial, Quadratic, relu_polynomial
    from cumulantnet.runtime.networks.models import mlp
    from cumulantnet.runtime.prediction.prediction import predict
    from cumulantnet.runtime.prediction.sensitivity.indices import sensitivity
    from cumulantnet.runtime.propagation.compilation import compile
    from cumulantnet.runtime.propagation.propagation import loss, plan, propagate, propagate_layers
    from cumulantnet.runtime.propagation.schedule import required_orders
    from cumulantnet.runtime.propagation.truncation import Truncation
    from cumulantnet.runtime.statistics.cumulants import Cumulants
    from cumulantnet.runtime.statistics.estimation.accumulator import Accumulator
    from cumulantnet.runtime.statistics.estimation.estimation import estimate
    from cumulantnet.runtime.statistics.estimation.merging import merge
    from cumulantnet.runtime.statistics.mixtures import mixture_cumulants
    from cumulantnet.runtime.statistics.noise import noisy
    from cumulantnet.runtime.statistics.sampling import sample
    from cumulantnet.runtime.statistics.statistics import Statistics
    from cumulantnet.runtime.training.training import fit, fit_samples
    from cumulantnet.sweeps.sweeps import sweep

__all__ = [
    "Accumulator",
    "AccuracyError",
    "CumulantNetError",
    "CumulantNetWarning",
    "Cumulants",
    "DivergenceError",
    "Elementwise",
    "Flow",
    "Polynomial",
    "Quadratic",
    "Statistics",
    "Truncation",
    "ValidityError",
    "compare",
    "compile",
    "critical",
    "decompose",
    "derive",
    "derive_ensemble",
    "ensemble",
    "estimate",
    "explain",
    "fit",
    "fit_samples",
    "flow",
    "load",
    "load_model",
    "loss",
    "merge",
    "mixture_cumulants",
    "mlp",
    "noisy",
    "plan",
    "predict",
    "propagate",
    "propagate_layers",
    "relu_polynomial",
    "required_orders",
    "sample",
    "save_model",
    "sensitivity",
    "sweep",
]

_MODULES = ("densities", "estimators", "machines", "plots", "symbols", "tasks")
_HOMES = {
    "runtime.analysis.flows": ["Flow", "flow"],
    "runtime.prediction.sensitivity.indices": ["sensitivity"],
    "runtime.ensembles.critical": ["critical"],
    "runtime.ensembles.ensemble": ["ensemble"],
    "diagrams.ensembles": ["derive_ensemble"],
    "sweeps.sweeps": ["sweep"],
    "diagrams.expansion": ["derive"],
    "report.explanation": ["explain"],
    "runtime.statistics.estimation.accumulator": ["Accumulator"],
    "runtime.networks.activations": ["Elementwise", "Polynomial", "Quadratic", "relu_polynomial"],
    "runtime.analysis.comparison": ["compare"],
    "runtime.analysis.decomposition": ["decompose"],
    "runtime.statistics.cumulants": ["Cumulants"],
    "runtime.statistics.estimation.estimation": ["estimate"],
    "runtime.statistics.estimation.merging": ["merge"],
    "runtime.statistics.mixtures": ["mixture_cumulants"],
    "runtime.statistics.noise": ["noisy"],
    "runtime.statistics.sampling": ["sample"],
    "runtime.io.model_files": ["load_model", "save_model"],
    "runtime.networks.models": ["mlp"],
    "runtime.prediction.prediction": ["predict"],
    "runtime.propagation.compilation": ["compile"],
    "runtime.propagation.propagation": ["loss", "plan", "propagate", "propagate_layers"],
    "runtime.propagation.schedule": ["required_orders"],
    "runtime.statistics.statistics": ["Statistics"],
    "runtime.io.statistics_files": ["load"],
    "runtime.training.training": ["fit", "fit_samples"],
    "runtime.propagation.truncation": ["Truncation"],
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
