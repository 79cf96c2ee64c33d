"""From output cumulants to densities, accuracies and error bars."""

from cumulantnet.runtime.analysis.closed_forms import generating_function, loss_variance, mean_field_loss
from cumulantnet.runtime.analysis.densities import (
    Density,
    edgeworth,
    gaussian,
    mixture,
    predicted_accuracy,
    relative_kl,
)

__all__ = [
    "Density",
    "edgeworth",
    "gaussian",
    "generating_function",
    "loss_variance",
    "mean_field_loss",
    "mixture",
    "predicted_accuracy",
    "relative_kl",
]
