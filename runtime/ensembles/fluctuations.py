"""Cumulants of the kernel, and the covariance of the tangent kernel, on all inputs.

An entry depends only on the inputs that it names. Entries on one or two come from the chains of pairs. Others need
integrals in more dimensions, which are checked against those.
"""

import functools
import math
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet._base.spec import EnsembleSpec
from cumulantnet._support.ensemble_chain import ChainState, chain, slope_of, variables
from cumulantnet._support.ensemble_integrals import MOST_LATTICE_AXES, space_rule, space_size
from cumulantnet._support.ensemble_pairs import Network, Pairs, entries_of
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.interface import Colours, EnsembleKernel
from cumulantnet.runtime.backends.kernels import ensemble_kernel
from cumulantnet.runtime.base.memory import require_memory

# With two independent tangents, E[t t s s] pairs up in three ways.
TANGENT_COVARIANCE: tuple[Colours, ...] = (("tt", "ss"), ("ts", "ts"))
_TOLERANCE = 0.01  # of the norm of the entries on one or two inputs
_MOST_SUBSETS, _REFINEMENTS = 35, 3
_FEWER = "Use fewer inputs or a lower order."


def terms_of(state: ChainState, spec: EnsembleSpec) -> Tensor:
    """(order + 1, *variables, groups): each power of 1/width in the wanted cumulant."""
    first, *others = (
        torch.stack([state.cumulant(block, power) for power in range(spec.order + 1)]) for block in spec.wanted
    )
    if others:
        a, b = variables("tt", inputs := state.fields.inputs)
        crossed = others[0].unflatten(3, (inputs, inputs)).unflatten(2, (inputs, inputs))
        first = first + crossed[:, :, a[:, None], a, b[:, None], b] + crossed[:, :, a[:, None], b, b[:, None], a]
    return first.movedim(1, -1)


def whole_cumulant(network: Network, spec: EnsembleSpec) -> Tensor:
    """(inputs, inputs) * m, at the output."""
    count, m = len(network.inputs), len(spec.wanted[0])
    what = f"cumulant {m} of a kernel on {count:,} inputs"
    require_memory(12 * count ** (2 * m), what, _FEWER)
    if not (network.layers and (kernel := ensemble_kernel(spec))):
        return network.inputs.new_zeros((count,) * (2 * m))
    return _Cumulant(network, spec, kernel, what).whole()


class _Cumulant:
    def __init__(self, network: Network, spec: EnsembleSpec, kernel: EnsembleKernel, what: str) -> None:
        self._network, self._spec, self._kernel, self._what = network, spec, kernel, what
        self._count, self._m = len(network.inputs), len(spec.wanted[0])
        self._has_tangents = spec.wanted == TANGENT_COVARIANCE
        a, b = variables("zz", self._count)
        self._places = torch.empty(self._count, self._count, dtype=torch.long, device="cpu")
        self._places[a, b] = self._places[b, a] = torch.arange(len(a), device="cpu")
        self._size = len(a)

    def whole(self) -> Tensor:
        numbers = torch.arange(self._count, device="cpu")
        size = min(self._count, MOST_LATTICE_AXES)
        has_lattices = self._count > 2 and math.comb(self._count, size) <= _MOST_SUBSETS
        levels = [numbers[None]] * (self._count > size and (self._m > 2 or not has_lattices))
        levels += [torch.combinations(numbers, size)] if has_lattices else []
        for groups in levels:
            self._require_memory(groups, 0)

        pairs = Pairs(self._network, self._kernel, self._spec.order, self._has_tangents)
        zeros = self._network.inputs.new_zeros(self._size**self._m)
        found = [
            (torch.cartesian_prod(numbers[rows], numbers[columns]), tile.flatten(-2))
            for rows, columns, tile in pairs.tiles(self._read)
        ]
        groups, values = torch.cat([each for each, _ in found]), torch.cat([each for _, each in found], -1)
        is_pair = groups[:, 0] < groups[:, 1]
        exact, is_exact = self._placed(groups[is_pair], values[..., is_pair], zeros)
        exact, is_alone = self._placed(numbers[:, None], pairs.alone(self._read), exact)
        is_exact, total = is_exact | is_alone, exact
        for groups in levels:
            total = self._integrated(groups, total, exact[is_exact], is_exact)
        whole = exact.where(is_exact, total).view((self._size,) * self._m)
        for axis in reversed(range(self._m)):
            whole = whole.index_select(axis, self._places.flatten()).unflatten(axis, self._places.shape)
        return whole

    def _read(self, states: Iterator[ChainState]) -> Tensor:
        return terms_of(deque(states, maxlen=1)[0], self._spec).sum(0)

    def _placed(self, groups: Tensor, values: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """The `others` with the groups' entries put in, and where those are. Several groups may share one."""
        a, b = variables("zz", groups.shape[1])
        own = places = self._places[groups[:, a], groups[:, b]].T
        for _ in range(self._m - 1):
            places = places[..., None, :] * self._size + own
        counts = places.flatten().bincount(minlength=len(others))
        means = torch.zeros_like(others).index_add(0, places.flatten(), values.flatten()) / counts.clamp(min=1)
        return means.where(counts > 0, others), counts > 0

    def _integrated(self, groups: Tensor, others: Tensor, exact: Tensor, is_exact: Tensor) -> Tensor:
        network, norm = self._network, float(exact.detach().norm())
        for refinement in range(_REFINEMENTS):
            self._require_memory(groups, refinement)
            rule, found = functools.partial(space_rule, refinement), []
            for group in tracked(groups, "Integrating"):
                states = chain(self._kernel, network.integrated(group[None], self._has_tangents, rule), network.layers)
                found.append(self._read(iter(tracked(states, "Integrating", len(network.layers) + 1))))
            values = torch.cat(found, -1)
            if values.requires_grad and any(_jumps(layer.function, self._has_tangents) for layer in network.layers):
                values.register_hook(_refuse_gradient)
            total = self._placed(groups, values, others)[0]
            if (error := float((total[is_exact] - exact).detach().norm())) <= _TOLERANCE * norm:
                return total
        raise AccuracyError(
            f"{self._what} cannot be integrated to {_TOLERANCE:.0%}: its entries on two inputs are off by "
            f"{error / norm:.1%}. {_FEWER}"
        )

    def _require_memory(self, groups: Tensor, refinement: int) -> None:
        network, inputs = self._network, groups.shape[1]
        entries, points = entries_of(self._kernel, inputs), space_size(inputs, refinement)
        needed = 5 * entries + 8 * points * inputs + 8 * self._size**self._m + self._count ** (2 * self._m)
        if torch.is_grad_enabled() and network.requires_grad:
            kept = 5 * entries + points * (8 * inputs + 4 * math.isqrt(entries * len(self._kernel.vertices)))
            needed += kept * len(groups) * len(network.layers)
        require_memory(8 * needed, f"{self._what} through order {self._spec.order}", _FEWER)


def _jumps(function: Integrand, in_slope: bool) -> bool:
    """Fixed points do not see a jump move."""
    if function.coefficients:
        return False
    beside = np.add.outer(function.kinks, (-1e-9, 1e-9))
    z = torch.from_numpy(np.union1d(function.resolution.breaks, beside))
    values = [function.phi(z), slope_of(function, z)][: 1 + in_slope]
    return any(((each.diff().abs() > 1e-2) & (z.diff() < 1e-4)).any() for each in values)


def _refuse_gradient(_: Tensor) -> None:
    raise CumulantNetError(
        "on more than two inputs this cumulant has no gradient, since the activation or its slope jumps: "
        "take the inputs in pairs"
    )
