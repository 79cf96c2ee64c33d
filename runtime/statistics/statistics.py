"""A data set described by weighted groups, each with cumulants and a target."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.pickling import public
from cumulantnet.runtime.base.checks import checked_weights, finite_tensor, whole_number
from cumulantnet.runtime.base.class_names import numeric_values, positions_among
from cumulantnet.runtime.base.names import checked_names, matched, quoted
from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.disclosure import (
    Extremes,
    Provenance,
    exposed_groups,
    exposed_residual,
    pooled_extremes,
)
from cumulantnet.runtime.statistics.labels import label_array
from cumulantnet.runtime.statistics.mixtures import pooled
from cumulantnet.runtime.statistics.packing import packed_size
from cumulantnet.runtime.statistics.saving import save

_MOST_ROWS = 2**53  # which float64 still counts exactly


@public(Provenance, Extremes)
class Statistics:
    """Groups (classes, or the mixture components of classes) along the one batch axis of `cumulants`.

    `weights` is (groups,) and is scaled to sum to 1, so counts will do. `targets` is (groups, outputs), or None
    for the usual coding of the labels: 0 and 1 for two classes, one-hot rows for more.
    `labels` gives each group's class; without it, groups with equal targets form a class, numbered from 0.
    `class_names` names the classes in the sorted order of their labels, and `input_names` the inputs.
    `count` is the number of rows behind all the groups, which `merge` needs.
    """

    _joint: Cumulants | None = None
    _target_names: tuple[str, ...] | None = None
    provenance = Provenance()

    def __init__(
        self,
        cumulants: Cumulants,
        weights: Tensor | ArrayLike,
        targets: Tensor | ArrayLike | None,
        labels: Tensor | ArrayLike | None = None,
        *,
        class_names: Iterable[str] | None = None,
        input_names: Iterable[str] | None = None,
        count: int | None = None,
    ) -> None:
        groups = _group_count(cumulants)
        names = checked_names(input_names, "input_names", cumulants.width, "inputs")
        self._cumulants = cumulants if names is None else cumulants.aligned(names).replace(names=names)
        self._weights = checked_weights(weights, groups)
        self._targets = None if targets is None and labels is not None else _checked_targets(targets, groups)
        self._labels = _labels_of(self.targets) if labels is None else label_array(labels, any_text=True).copy()
        if len(self._labels) != groups:
            raise CumulantNetError(f"there are {len(self._labels)} labels for {groups} groups")
        classes = np.unique(self._labels)
        names = checked_names(class_names, "class_names", len(classes), "classes")
        self._class_names = tuple(map(str, classes)) if names is None else names
        self._count = None if count is None else whole_number(count, "count", most=_MOST_ROWS)

    @classmethod
    def for_regression(
        cls, joint: Cumulants, weights: Tensor, outputs: int, target_names: Iterable[str] | None, **about: Any
    ) -> Statistics:
        """`joint` describes the inputs and then `outputs` targets. In a subspace too, the targets come last."""
        inputs = joint.width - outputs
        stats = cls(_leading(joint, inputs), weights, None, np.zeros(len(weights), int), **about)
        stats._joint, stats._target_names = joint, checked_names(target_names, "target_names", outputs, "targets")
        return stats

    @property
    def cumulants(self) -> Cumulants:
        """Those of the inputs."""
        return self._cumulants

    @property
    def joint(self) -> Cumulants | None:
        """For regression, the cumulants of the inputs followed by the targets. None for classes."""
        return self._joint

    @property
    def weights(self) -> Tensor:
        """(groups,), with the sum 1."""
        weights = self._weights
        is_plain = weights.is_cpu and not weights.requires_grad
        if is_plain and abs(float(weights.sum()) - 1) <= 8 * torch.finfo(weights.dtype).eps:
            return weights
        return weights / weights.sum()

    @property
    def given_weights(self) -> Tensor:
        """The tensor that `weights` are scaled from."""
        return self._weights

    @property
    def count(self) -> int | None:
        """The number of rows behind the statistics, where it is known."""
        return self._count

    @property
    def counts(self) -> Tensor | None:
        """Each group's rows. Components share rows, so theirs need not be whole."""
        return None if self._count is None else (self.weights.detach().cpu().double() * self._count).round(decimals=6)

    @property
    def targets(self) -> Tensor:
        """(groups, outputs). For regression, each group's mean target."""
        if self._joint:
            return self._joint.mean[:, self._cumulants.width :]
        if self._targets is None:  # made on first use, since it grows with the square of the classes
            with torch.inference_mode(False):
                self._targets = self.coded(self.class_index)
        return self._targets if self._targets.ndim == 2 else self._targets[:, None]

    @property
    def labels(self) -> NDArray[Any]:
        """Each group's class. A copy, since the targets and the class names follow from the labels."""
        return self._labels.copy()

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._class_names

    @property
    def input_names(self) -> tuple[str, ...] | None:
        return self._cumulants.names

    @property
    def target_names(self) -> tuple[str, ...] | None:
        return self._target_names

    @property
    def subspace(self) -> Subspace | None:
        """The reduced form of statistics that were estimated with a `rank`."""
        return self._cumulants.subspace

    def truncated(self, order: int) -> Statistics:
        """The same groups without the cumulants above `order`."""
        return self.described_by(self.whole.truncated(order))

    def aligned(
        self,
        input_names: Sequence[str] | None = None,
        class_names: Sequence[str] | None = None,
        target_names: Sequence[str] | None = None,
    ) -> Statistics:
        """With inputs, classes and targets in the order of a model's, where both have names. Others are refused."""
        inputs, targets = matched(input_names, self.input_names), matched(target_names, self.target_names, "target")
        stats, width = self, self._cumulants.width
        if inputs or targets:
            columns = inputs or list(range(width))
            columns += [width + at for at in targets or range(self.whole.width - width)]
            stats = self.described_by(self.whole.selected(columns), input_names if inputs else None)
            stats._target_names = tuple(target_names) if target_names and targets else self._target_names
            if extremes := self.provenance.extremes:
                places = np.argsort(columns)
                extremes = tuple(own and own.renumbered(places) for own in extremes)
                stats.provenance = dataclasses.replace(self.provenance, extremes=extremes)
        return stats if class_names is None or self._joint else stats._with_classes(class_names)

    def by_class(self, order: int = 2) -> Statistics:
        """One group a class, with the exact cumulants of the mixture of its groups up to `order`.

        Orders that the groups do not hold count as zero, so groups of order 2 are Gaussian components.
        """
        return self.pooled(self.class_index.numpy(), order)

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        """The axes that a sample had, if several were flattened. A model that takes other axes must refuse."""
        return self.provenance.sample_shape

    @property
    def confidential(self) -> bool:
        """Whether these come from a file that was marked so. Merging and saving keep the mark."""
        return self.provenance.is_confidential

    def disclosure(self) -> str | None:
        """How a file of these statistics would give rows away, if it would. Without a `count` nothing can be said."""
        if self._count is None or self.provenance.is_released:
            return None
        for group, cause in self.exposed_groups():
            classes = self.class_index
            whose = f"the class {self._class_names[classes[group]]!r}" if len(self._class_names) > 1 else "the data"
            return f"{'a component of ' * int((classes == classes[group]).sum() > 1)}{whose} {cause}"
        return exposed_residual(self.whole, self._count)

    def exposed_groups(self) -> Iterator[tuple[int, str]]:
        assert self.counts is not None
        inputs, targets = self._cumulants.width, self.whole.width - self._cumulants.width
        names = *(self.input_names or range(inputs)), *(self.target_names or (f"target {n}" for n in range(targets)))
        return exposed_groups(self.whole, self.counts.numpy(), self.provenance.extremes, names)

    def save(
        self, path: str | os.PathLike[str], dtype: torch.dtype | None = None, *, confidential: bool = False
    ) -> None:
        """Write a safetensors file, atomically. `cumulantnet.load` reads it. `torch.float32` halves its size.

        Statistics that give rows away are refused, unless `confidential`: that file is marked, and only its owner may
        read it.
        """
        confidential = bool(confidential) or self.confidential
        if not confidential and (cause := self.disclosure()):
            raise CumulantNetError(
                f"these statistics would give rows away: {cause}. Use a lower rank or order or fewer components, "
                "leave out rare classes and columns, or write a file for yourself alone with confidential=True "
                "(--confidential)"
            )
        header = {
            "labels": self.labels.tolist(),
            "class_names": self.class_names,
            "input_names": self.input_names,
            "count": self.count,
            "unbiased": self.provenance.is_unbiased,
            "regression": {"targets": self.outputs, "target_names": self.target_names} if self._joint else None,
            "confidential": confidential,
            "sources": self.provenance.sources,
            "shares_scale": self.provenance.shares_scale,
            "sample_shape": self.sample_shape,
        }
        save(path, self.whole, self.weights, self.own_targets, header, dtype)

    def __repr__(self) -> str:
        rank = f", rank={self.subspace.rank}" if self.subspace else ""
        classes = "regression" if self._joint else f"classes={len(self._class_names)}"
        return (
            f"Statistics(groups={len(self._labels)}, {classes}, "
            f"order={self._cumulants.order}, width={self._cumulants.width}{rank}, "
            f"outputs={self.outputs})"
        )

    @property
    def whole(self) -> Cumulants:
        """The cumulants of everything that varies within a group."""
        return self._joint or self._cumulants

    @property
    def class_index(self) -> Tensor:
        """(groups,): each group's place in `class_names`."""
        return torch.from_numpy(np.unique(self._labels, return_inverse=True)[1])

    @property
    def outputs(self) -> int:
        if self._joint:
            return self._joint.width - self._cumulants.width
        classes = len(self._class_names)
        return self.targets.shape[1] if self._targets is not None else classes if classes > 2 else 1

    @property
    def own_targets(self) -> Tensor | None:
        """The targets, unless they follow from the labels or from the joint cumulants."""
        if self._targets is None:
            return None
        given, classes = self.targets, len(self._class_names)
        could_be_usual = given.shape[1] == (classes if classes > 2 else 1) and not given.requires_grad
        return None if could_be_usual and torch.equal(given.cpu().double(), self.coded(self.class_index)) else given

    def coded(self, classes: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """The usual targets of these classes."""
        count = len(self._class_names)
        return (classes[:, None] if count <= 2 else torch.nn.functional.one_hot(classes, count)).to(dtype)

    def described_by(self, whole: Cumulants, input_names: Sequence[str] | None = None) -> Statistics:
        """The same groups, described by other cumulants of the same variables."""
        other = copy.copy(self)
        other._joint = whole if self._joint else None
        inputs = _leading(whole, self._cumulants.width) if self._joint else whole
        other._cumulants = inputs.replace(names=tuple(input_names) if input_names else self.input_names)
        return other

    def _with_classes(self, names: Sequence[str]) -> Statistics:
        """Coded as the outputs of a model that has these classes."""
        if tuple(names) == self._class_names or self.own_targets is not None:
            return self
        places = positions_among(self._class_names, names)
        if None in places:
            classes = np.unique(self._labels)
            is_unnamed = classes.dtype.kind != "U" and self._class_names == tuple(map(str, classes))
            # Bare numbers may count the model's classes, or stand for its words.
            if is_unnamed and np.isin(classes, range(len(names))).all():
                places = classes.astype(int).tolist()
            elif is_unnamed and not numeric_values(names):
                return self
            else:
                unknown = self._class_names[places.index(None)]
                raise CumulantNetError(f"the model does not know the class {unknown!r}; it knows {quoted(names)}")
        other = copy.copy(self)
        other._labels, other._class_names = np.array(places)[self.class_index.numpy()], tuple(names)
        present = np.unique(other._labels)
        other._targets = None if len(present) == len(names) else other.coded(torch.from_numpy(other._labels))
        other._class_names = tuple(names[place] for place in present)
        return other

    def pooled(self, index: NDArray[np.intp], order: int) -> Statistics:
        """Groups with one `index`, which runs from 0 and never joins two classes, become one."""
        first = np.unique(index, return_index=True)[1]
        own = self.own_targets
        if own is not None and not torch.equal(own[first[index]], own):
            raise CumulantNetError("groups of one class have different targets, so they cannot be merged")
        whole, weights = pooled(self.whole, self.weights, index, order)
        other = self.described_by(whole)
        other._weights, other._labels = weights, self._labels[first]
        other._targets = None if self._targets is None else self.targets[first]
        if extremes := self.provenance.extremes:
            other.provenance = dataclasses.replace(self.provenance, extremes=pooled_extremes(extremes, index))
        return other


def _leading(joint: Cumulants, width: int) -> Cumulants:
    """The cumulants of the first `width` entries. They come first in a packed tensor."""
    if reduced := joint.subspace:
        rank = reduced.rank - (joint.width - width)
        held, residual = _leading(reduced.cumulants, rank), reduced.residual[:width, :width]
        return Subspace(reduced.centre[:width], reduced.basis[:width, :rank], held, residual).lifted()
    return Cumulants.from_packed(
        joint.cov[:, :width, :width] if order == 2 else joint.packed(order)[:, : packed_size(width, order)]
        for order in range(1, joint.order + 1)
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


def _checked_targets(targets: Tensor | ArrayLike | None, groups: int) -> Tensor:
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
