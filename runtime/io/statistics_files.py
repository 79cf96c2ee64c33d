"""Reads statistics files. docs/formats.md describes the format; every version must stay readable."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.base.checks import finite_tensor, require_semidefinite, require_symmetric, whole_number
from cumulantnet.runtime.base.container import Container, FilePath, interpreting, read_container
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.names import checked_names
from cumulantnet.runtime.statistics.cumulants import Cumulants, PackedStorage, Subspace
from cumulantnet.runtime.statistics.disclosure import Provenance
from cumulantnet.runtime.statistics.packing import packed_size
from cumulantnet.runtime.statistics.saving import KIND, TRIANGLE, VERSION
from cumulantnet.runtime.statistics.statistics import Statistics


def load(path: FilePath) -> Statistics:
    """Read a file that `Statistics.save` or `cumulantnet estimate` wrote."""
    stored = read_container(path, KIND, VERSION)
    tensors, header = stored.tensors, stored.header
    if stored.version > 1:
        with interpreting(path):
            shapes = _covariance_shapes(tensors, header["order"])
        require_memory(sum(24 * count * width**2 for count, width in shapes.values()), f"reading {os.fspath(path)}")
        with interpreting(path):
            tensors = _expanded(tensors, shapes)
    with interpreting(path):
        cumulants = _cumulants(tensors, whole_number(header["order"], "the order"))
        if "basis" in tensors:
            cumulants = _subspace(tensors, cumulants).lifted()
        about = {"input_names": header["input_names"], "count": header.get("count")}
        if regression := header.get("regression"):
            stats = _regression(cumulants, tensors["weights"], regression, about)
        else:
            targets, labels = tensors.get("targets") if stored.version > 1 else tensors["targets"], header["labels"]
            about["class_names"] = header["class_names"]
            stats = Statistics(cumulants, tensors["weights"], targets, np.array(labels), **about)
        stats.provenance = _provenance(stored)
    return stats


def _provenance(stored: Container) -> Provenance:
    """A file that names no sources is its own, so that its copies are known."""
    header, own = stored.header, (stored.checksum[:16],)
    if stored.version < 3:
        return Provenance(own, bool(header.get("unbiased")))
    sources = checked_names(header["sources"], "sources") or own
    shares_scale = None if header["shares_scale"] is None else bool(header["shares_scale"])
    is_confidential = bool(header["confidential"])
    shape = header["sample_shape"] and tuple(whole_number(size, "an axis") for size in header["sample_shape"])
    return Provenance(sources, bool(header["unbiased"]), shares_scale, shape, is_confidential, not is_confidential)


def _covariance_shapes(tensors: dict[str, Tensor], order: int) -> dict[str, tuple[int, int]]:
    """For each stack of covariances, their number and their width."""
    groups, width = tensors["cumulant.1"].shape
    shapes = {"cumulant.2": (groups, width)} if order > 1 else {}
    return shapes | ({"residual": (1, len(tensors["centre"]))} if "basis" in tensors else {})


def _expanded(tensors: dict[str, Tensor], shapes: dict[str, tuple[int, int]]) -> dict[str, Tensor]:
    """The tensors as version 1 holds them: dense covariances, and all in the type of the means."""
    dtype = tensors["cumulant.1"].dtype
    large = [name for name in tensors if name.startswith(("cumulant.", "basis", "residual"))]
    dense = {name: tensors[name].to(dtype) for name in large if tensors[name].is_floating_point()}
    for name, (count, width) in shapes.items():
        ranks = tensors[f"{name}.ranks"].tolist()
        if len(ranks) != count or not all(TRIANGLE <= rank <= width for rank in ranks):
            raise ValueError(f"{name}.ranks does not hold {count} ranks of at most {width}")
        parts = dense[name].split([packed_size(width, 2) if r == TRIANGLE else r * width for r in ranks])
        matrices = torch.empty(count, width, width, dtype=dtype)
        lower = torch.ones(width, width, dtype=torch.bool).tril()
        for matrix, part, rank in zip(matrices, parts, ranks, strict=True):
            factor = None if rank == TRIANGLE else part.view(rank, width)
            matrix[lower] = matrix.T[lower] = part if factor is None else (factor.T @ factor)[lower]
        dense[name] = matrices[0] if name == "residual" else matrices
    return tensors | dense


def _regression(joint: Cumulants, weights: Tensor, regression: dict[str, Any], about: dict[str, Any]) -> Statistics:
    outputs, reduced = whole_number(regression["targets"], "the number of targets"), joint.subspace
    if outputs >= min(joint.width, reduced.rank if reduced else joint.width):
        raise ValueError(f"its {outputs} targets leave no inputs")
    if reduced and (reduced.basis[:-outputs, -outputs:].any() or reduced.basis[-outputs:, :-outputs].any()):
        raise ValueError("its basis mixes inputs and targets")
    return Statistics.for_regression(joint, weights, outputs, regression["target_names"], **about)


def _cumulants(tensors: dict[str, Tensor], highest: int) -> Cumulants:
    groups, width = tensors["cumulant.1"].shape
    whole_number(groups * width, "the size of the mean")
    forms = []
    for order in range(1, highest + 1):
        shape = (width,) * order if order <= 2 else (packed_size(width, order),)
        forms.append(_checked(tensors, f"cumulant.{order}", (groups, *shape)))
    if highest > 1:
        _require_covariance(forms[1], "cumulant.2")
    return Cumulants.stored(PackedStorage(tuple(forms), is_private=True))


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
