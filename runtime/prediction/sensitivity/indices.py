"""`sensitivity`: which inputs the output's variance comes from.

Two copies of the input that share a set S, and are otherwise independent given it, have outputs whose covariance is
Var(E[y | x_S]). Every index is a sum of such terms.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.text import printable
from cumulantnet._support.gaussian_averages import Numbers
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.base.names import checked_names
from cumulantnet.runtime.frontend.network import sample_shape
from cumulantnet.runtime.prediction.sensitivity.conditioning import Conditioning, Indices
from cumulantnet.runtime.prediction.sensitivity.exact import exact_copies
from cumulantnet.runtime.prediction.sensitivity.sampled import SampledCopies
from cumulantnet.runtime.prediction.sources import Transported, as_module, transported, with_gaussians
from cumulantnet.runtime.propagation.arguments import Arguments, Joint, are_arguments, by_key, flattened
from cumulantnet.runtime.propagation.evaluation import shape_of_samples
from cumulantnet.runtime.sampling.distributions import has_independent_entries
from cumulantnet.runtime.sampling.points import checked_tolerance
from cumulantnet.runtime.sampling.precision import weight_type
from cumulantnet.runtime.statistics.cumulants import Cumulants

Groups = Mapping[str, Iterable[int | str]] | Sequence[Iterable[int | str]]

_MOST_FOR_SHAPLEY, _MOST_PASSES = 16, 10**10
_SHOWN_OUTPUTS = 4


class Sensitivity:
    """Shares of each output's variance, as (outputs, inputs). With groups, an input is a group.

    `error` is the largest standard error of `first` and `total`, and 0 where the diagrams are exact.
    """

    def __init__(self, indices: Indices, names: Sequence[str], like: Tensor) -> None:
        self._indices, self.names, self._like = indices, tuple(names), like
        first, total, self.error = indices.sobol()
        self.first, self.total = self._tensor(first), self._tensor(total)
        self.method = indices.method

    def _tensor(self, shares: Numbers) -> Tensor:
        return torch.from_numpy(shares.T.copy()).to(self._like)

    @cached_property
    def _shapley(self) -> tuple[Numbers, float]:
        require_at_most(
            len(self.names), _MOST_FOR_SHAPLEY, "the number of inputs for Shapley effects", "join some in groups"
        )
        with torch.no_grad():
            return self._indices.shapley(self.error)

    @property
    def shapley(self) -> Tensor:
        """Each input's mean gain over all orders of adding them. They sum to 1, and are computed when first read."""
        return self._tensor(self._shapley[0])

    @property
    def shapley_error(self) -> float:
        return self._shapley[1]

    def __repr__(self) -> str:
        names = [printable(name) for name in self.names]
        width, shown = max(map(len, names)), range(min(len(self.first), _SHOWN_OUTPUTS))
        lines = [" " * width + "".join(f"  {f'first {o}':>8}  {f'total {o}':>8}" for o in shown)]
        for i, name in enumerate(names):
            lines.append(
                name.ljust(width) + "".join(f"  {self.first[o, i]:8.3f}  {self.total[o, i]:8.3f}" for o in shown)
            )
        return "\n".join([f"Shares of the variance, by {self.method}; error {self.error:.2g}", *lines])


@without_autocast
@torch.no_grad()
def sensitivity(
    model: nn.Module | Callable[..., Any],
    x: Arguments | Distribution,
    tolerance: float = 0.02,
    seed: int = 0,
    *,
    groups: Groups | None = None,
    names: Iterable[str] | None = None,
    max_samples: int = 100_000_000,
    input_shape: Any = None,
) -> Sensitivity:
    """Sobol indices and Shapley effects of `model(x)`, by diagrams where they are exact, and else by sampling.

    x is one Gaussian, correlated or not, or a distribution of independent inputs, or a tuple or dict as for `predict`.
    `first` is Var(E[y | x_i]), and `total` what Var(E[y | all other inputs]) leaves. `groups` lists inputs, by number
    or by their `names`, that count as one; inputs in no group follow on their own. Sampling goes on until every
    standard error is within `tolerance`, or raises `AccuracyError` at `max_samples` passes through the model.
    """
    if not (isinstance(x, Cumulants | Distribution) or are_arguments(x)):
        raise CumulantNetError(f"expected Cumulants or a distribution of torch, not {type(x).__name__}")
    goal = checked_tolerance(tolerance, "tolerance"), whole_number(max_samples, "max_samples", most=_MOST_PASSES)
    module, seed, arguments = as_module(model), whole_number(seed, "seed", 0), by_key(x)
    x, transports = with_gaussians(x)
    if dependent := [arguments[key] for key in transports if not has_independent_entries(arguments[key])]:
        raise CumulantNetError(
            f"the entries of this {type(dependent[0]).__name__} depend on each other, as only a Gaussian's may"
        )

    def of(flat: nn.Module, given: Cumulants, shape: Any, drawn: Transported | None = None) -> Sensitivity:
        if given.batch_shape.numel() > 1 or given.order > 2:
            raise CumulantNetError(f"sensitivity takes one Gaussian, not {given}")
        shape = sample_shape(flat, given.width, shape_of_samples(flat, given, shape))
        own = checked_names(names, "names", given.width, "inputs") if names is not None else None
        order = getattr(flat, "input_names", None)
        given = given.replace(names=own or given.names).aligned(order)
        labels, owners = _grouped(given.names or order or _entry_names(flat, x, given.width), groups)
        conditioning, like = Conditioning(given, owners, drawn.is_drawn if drawn else False), weight_type(flat, given)
        found = None if drawn else exact_copies(flat, shape, conditioning)
        found = found or SampledCopies(flat, shape, given, conditioning, drawn, *goal, seed)
        return Sensitivity(found, labels, like.to(torch.promote_types(like.dtype, torch.float32)))

    if not transports:
        return flattened(module, x, input_shape, of)
    drawn, whole = transported(module, x, transports, input_shape)
    return of(drawn.joint, whole, None, drawn)


def _entry_names(model: nn.Module, x: Any, width: int) -> list[str]:
    if not (isinstance(model, Joint) and isinstance(x, Mapping)):
        return [f"x{i}" for i in range(width)]
    given, names = by_key(x), list[str]()
    for key, column in model.columns.items():
        size = math.prod(column.shape)
        names += given[key].names or ([key] if size == 1 else [f"{key}[{i}]" for i in range(size)])
    return names


def _grouped(names: Sequence[str], groups: Groups | None) -> tuple[list[str], Numbers]:
    """The name of each group, and the group of each input."""
    owners, labels = np.full(len(names), -1), list[str]()
    if groups is not None and (isinstance(groups, str) or not isinstance(groups, Mapping | Sequence)):
        raise CumulantNetError(f"groups must be a list or dict of lists of inputs, not {groups!r:.60}")
    for label, members in groups.items() if isinstance(groups, Mapping) else ((None, each) for each in groups or ()):
        listed = members if isinstance(members, Iterable) and not isinstance(members, str) else [members]
        places = [_place(member, names) for member in listed]
        if not places or (owners[places] >= 0).any():
            raise CumulantNetError(f"the group {members!r:.60} is empty, or shares an input with another")
        owners[places] = len(labels)
        labels.append(", ".join(names[place] for place in places) if label is None else str(label))
    alone = np.flatnonzero(owners < 0)
    owners[alone] = len(labels) + np.arange(len(alone))
    return labels + [names[place] for place in alone.tolist()], owners


def _place(member: Any, names: Sequence[str]) -> int:
    member = member.item() if isinstance(member, Tensor) and member.numel() == 1 else member
    if isinstance(member, Integral) and 0 <= int(member) < len(names):
        return int(member)
    if isinstance(member, str) and member in names:
        return names.index(member)
    raise CumulantNetError(
        f"a group names {member!r:.60}, but the inputs are 0 to {len(names) - 1}, or {', '.join(names)!s:.200}"
    )
