"""Correlations of internal representations: A. Engel's theory of tree machines, and the same for any network.

The names in `__all__` are public. The theory loads neither torch nor numba.
"""

from cumulantnet.machines._bridge import measure_signs, predict_signs
from cumulantnet.machines._gamma import gamma_form, large_k_limit
from cumulantnet.machines._simulation import simulate
from cumulantnet.machines._theory import capacity, correlations, distribution, distribution_by_count

__all__ = [
    "capacity",
    "correlations",
    "distribution",
    "distribution_by_count",
    "gamma_form",
    "large_k_limit",
    "measure_signs",
    "predict_signs",
    "simulate",
]
