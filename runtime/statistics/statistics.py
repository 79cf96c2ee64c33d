"""A data set described by weighted groups, each with cumulants and a target."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import checked_weights, finite_tensor
from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.labels import checked_names, label_array
from cumulantnet.runtime.statistics.mixtures import mixed
from cumulantnet.runtime.statistics.saving import save


class Statistics:
    """Groups (classes, or the mixture components of classes) along the one batch axis of `cumulants`.

    `weights` is (groups,) and is scaled to sum to 1, so counts will do. `targets` is (groups, outputs).
    `labels` gives each group's class; without it, groups with equal targets form a class, numbered from 0.
    `class_names` names the classes in the sorted order of their labels, and `input_names` the inputs.
    """

    def __init__(
        self,
        cumulants: Cumulants,
        weights: Tensor | ArrayLike,
        targets: Tensor | ArrayLike,
        labels: Tensor | ArrayLike | None = None,
        *,
        class_names: Iterable[str] | None = None,
        input_names: Iterable[str] | None = None,
    ) -> None:
        groups = _group_count(cumulants)
        self._cumulants = cumulants
        self._weights = checked_weights(weights, groups)
        total = float(self._weights.detach().sum())
        self._sums_to_one = abs(total - 1) <= 8 * torch.finfo(self._weights.dtype).eps
        self._targets = _checked_targets(targets, groups)
        self._labels = _labels_of(self.targets) if labels is None else label_array(labels).copy()
        if len(self._labels) != groups:
            raise CumulantNetError(f"there are {len(self._labels)} labels for {groups} groups")
        classes = np.unique(self._labels)
        names = checked_names(class_names, "class_names")
        self._class_names = tuple(map(str, classes)) if names is None else names
        if len(self._class_names) != len(classes):
            raise CumulantNetError(f"there are {len(self._class_names)} class names for {len(classes)} classes")
        self._input_names = checked_names(input_names, "input_names")
        if self._input_names is not None and len(self._input_names) != cumulants.width:
            raise CumulantNetError(f"there are {len(self._input_names)} input names for {cumulants.width} inputs")

    @property
    def cumulants(self) -> Cumulants:
        return self._cumulants

    @property
    def weights(self) -> Tensor:
        if self._sums_to_one and not self._weights.requires_grad:
            return self._weights
        return self._weights / self._weights.sum()

    @property
    def targets(self) -> Tensor:
        return self._targets if self._targets.ndim == 2 else self._targets[:, None]

    @property
    def labels(self) -> NDArray[Any]:
        return self._labels

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._class_names

    @property
    def input_names(self) -> tuple[str, ...] | None:
        return self._input_names

    @property
    def subspace(self) -> Subspace | None:
        """The reduced form of statistics that were estimated with a `rank`."""
        return self._cumulants._reduced

    def truncated(self, order: int) -> Statistics:
        """The same groups without the cumulants above `order`."""
        return self._regrouped(self._cumulants._truncated(order), self._weights, self._targets, self._labels)

    def by_class(self, order: int = 2) -> Statistics:
        """One group a class, with the exact cumulants of the mixture of its groups up to `order`.

        Orders that the groups do not hold count as zero, so groups of order 2 are Gaussian components.
        """
        classes, first, index = np.unique(self.labels, return_index=True, return_inverse=True)
        if not torch.equal(self.targets[first[index]], self.targets):
            raise CumulantNetError("groups of one class have different targets, so they cannot be merged")
        device = self.weights.device
        members = torch.as_tensor(index == np.arange(len(classes))[:, None], device=device)
        shares = members * self.weights
        weights = shares.sum(1)
        shares = torch.where(weights[:, None] > 0, shares, members)  # a class of no weight still needs cumulants
        cumulants = mixed(self.cumulants, shares.to(self.cumulants.mean.device), order)
        return self._regrouped(cumulants, weights, self.targets[first], classes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. `cumulantnet.load` reads it."""
        names = {"labels": self.labels.tolist(), "class_names": self.class_names, "input_names": self.input_names}
        save(path, self.cumulants, self.weights, self.targets, names)

    def __repr__(self) -> str:
        rank = f", rank={self.subspace.rank}" if self.subspace else ""
        return (
            f"Statistics(groups={len(self._labels)}, classes={len(self._class_names)}, "
            f"order={self._cumulants.order}, width={self._cumulants.width}{rank}, "
            f"outputs={self.targets.shape[1]})"
        )

    def _regrouped(self, cumulants: Cumulants, weights: Tensor, targets: Tensor, labels: NDArray[Any]) -> Statistics:
        """Other groups of the same classes and inputs."""
        return Statistics(
            cumulants, weights, targets, labels, class_names=self._class_names, input_names=self._input_names
        )


def _group_count(cumulants: Cumulants) -> int:
    if not isinstance(cumulants, Cumulants):
        raise CumulantNetError(f"expected Cumulants(mean, cov, ...), not {type(cumulants).__name__}")
    if len(cumulants.batch_shape) != 1:
        raise CumulantNetError(
            "statistics need one leading axis for the groups: "
            f"the mean must have the shape (groups, width), not {tuple(cumulants.mean.shape)}"
        )
    return cumulants.batch_shape[0]


def _checked_targets(targets: Tensor | ArrayLike, groups: int) -> Tensor:
    tensor = finite_tensor(targets, "targets")
    if tensor.ndim not in (1, 2) or len(tensor) != groups or not tensor.numel():
        raise CumulantNetError(
            f"targets has the shape {tuple(tensor.shape)}, but {groups} groups need ({groups}, outputs)"
        )
    return tensor


def _labels_of(targets: Tensor) -> NDArray[np.intp]:
    # With the columns reversed, one-hot rows sort by the place of their 1.
    rows = targets.detach().cpu().double().numpy()[:, ::-1]
    return np.unique(rows, axis=0, return_inverse=True)[1].ravel()
