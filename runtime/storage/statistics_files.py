"""Reads statistics files. docs/formats.md describes the format; every version must stay readable."""

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.base.checks import finite_tensor, require_semidefinite, require_symmetric, whole_number
from cumulantnet.runtime.base.container import FilePath, interpreting, read_container
from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.packing import packed_size
from cumulantnet.runtime.statistics.saving import KIND, VERSION
from cumulantnet.runtime.statistics.statistics import Statistics


def load(path: FilePath) -> Statistics:
    """Read a file that `Statistics.save` or `cumulantnet estimate` wrote."""
    stored = read_container(path, KIND, VERSION)
    tensors, header = stored.tensors, stored.header
    with interpreting(path):
        cumulants = _cumulants(tensors, whole_number(header["order"], "the order"))
        if "basis" in tensors:
            cumulants = _subspace(tensors, cumulants)._lifted()
        return Statistics(
            cumulants,
            tensors["weights"],
            tensors["targets"],
            np.array(header["labels"]),
            class_names=header["class_names"],
            input_names=header["input_names"],
        )


def _cumulants(tensors: dict[str, Tensor], highest: int) -> Cumulants:
    groups, width = tensors["cumulant.1"].shape
    whole_number(groups * width, "the size of the mean")
    forms = []
    for order in range(1, highest + 1):
        shape = (width,) * order if order <= 2 else (packed_size(width, order),)
        forms.append(_checked(tensors, f"cumulant.{order}", (groups, *shape)))
    if highest > 1:
        _require_covariance(forms[1], "cumulant.2")
    return Cumulants._trusted(forms)


def _subspace(tensors: dict[str, Tensor], reduced: Cumulants) -> Subspace:
    width = len(tensors["centre"])
    residual = _checked(tensors, "residual", (width, width))
    _require_covariance(residual, "residual")
    centre, basis = _checked(tensors, "centre", (width,)), _checked(tensors, "basis", (width, reduced.width))
    return Subspace(centre, basis, reduced, residual)


def _checked(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    """The kernels check no bounds, so even a file with a good checksum is not taken on trust."""
    tensor = tensors[name]
    if tensor.shape != shape:
        raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, not {shape}")
    if tensor.dtype not in (torch.float32, torch.float64) or tensor.dtype != tensors["cumulant.1"].dtype:
        raise ValueError(f"{name} has the type {tensor.dtype}")
    return finite_tensor(tensor, name)


def _require_covariance(cov: Tensor, name: str) -> None:
    for matrix in cov.reshape(-1, *cov.shape[-2:]):  # one at a time, to need little more memory than the file
        require_symmetric(matrix, 2, matrix, name)
        require_semidefinite(matrix, name)
