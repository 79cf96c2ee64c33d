"""Writes statistics files. docs/formats.md describes the format."""

from typing import Any

import torch
from torch import Tensor

from cumulantnet.runtime.base.container import FilePath, write_container
from cumulantnet.runtime.statistics.cumulants import Cumulants

KIND = "statistics"
VERSION = 1


def save(path: FilePath, cumulants: Cumulants, weights: Tensor, targets: Tensor, names: dict[str, Any]) -> None:
    subspace = cumulants._reduced
    held = subspace.cumulants if subspace else cumulants
    with torch.no_grad():
        tensors = {f"cumulant.{order}": held._packed(order) for order in range(1, held.order + 1)}
        tensors |= {"weights": weights, "targets": targets}
    if subspace:
        tensors |= {"centre": subspace.centre, "basis": subspace.basis, "residual": subspace.residual}
    write_container(path, KIND, VERSION, tensors, {"order": held.order, **names})
