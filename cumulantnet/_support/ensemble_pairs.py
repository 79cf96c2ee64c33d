"""Averages over weights for every pair of inputs. Each pair is a closed chain, so they go through in tiles."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._support.ensemble_chain import ChainState, Fields, RandomLayer, chain, variables
from cumulantnet._support.ensemble_edges import PairFields, SingleInputs
from cumulantnet._support.ensemble_integrals import IntegratedFields, pair_rule
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.interface import EnsembleKernel

_ENTRIES_A_TILE, _WIDEST_TILE = 2**21, 256
_INTEGRATED_AT_ONCE, _RELUS_AT_ONCE = 2, 256
# What is kept of the states of all layers: an array (..., groups).
Reading = Callable[[Iterator[ChainState]], Tensor]


class Network(NamedTuple):
    """The inputs (count, width) in float64 on the CPU, the scales of the first linear map, and the later layers."""

    inputs: Tensor
    weight_std: Tensor
    bias_std: Tensor
    layers: Sequence[RandomLayer]

    @property
    def requires_grad(self) -> bool:
        return any(each.requires_grad for each in (self.inputs, self.weight_std, self.bias_std))

    def first_kernel(self, products: Tensor, has_tangents: bool) -> dict[str, Tensor]:
        """From scalar products of inputs."""
        kernel = torch.addcmul(self.bias_std**2, self.weight_std**2 / self.inputs.shape[1], products)
        return dict.fromkeys(("zz", "tt")[: 1 + has_tangents], kernel)

    def integrated(self, groups: Tensor, has_tangents: bool, rule: Callable[..., tuple[Tensor, Tensor]]) -> Fields:
        """For `groups` (groups, inputs) of the inputs' numbers."""
        rows = self.inputs[groups]
        return IntegratedFields(self.first_kernel(rows @ rows.mT, has_tangents), rule)


class Memo(NamedTuple):
    """Every layer's kernel at infinite width, so that reading the tangent kernel next does not sum it again."""

    singles: list[SingleInputs]
    tiles: dict[tuple[int, int], tuple[Tensor, dict[SingleInputs, Tensor]]]


def entries_of(kernel: EnsembleKernel | None, inputs: int) -> int:
    """Of the vertices and cumulants of one group."""
    blocks = [*(outer + legs for outer, legs in kernel.vertices), *(c for c, _ in kernel.parts)] if kernel else []
    return sum(math.prod(len(variables(colour, inputs)[0]) for colour in colours) for colours in blocks)


class Pairs:
    """`kernel` is the recursion through `order`, or None at infinite width."""

    def __init__(
        self, network: Network, kernel: EnsembleKernel | None, order: int, has_tangents: bool, memo: Memo | None = None
    ) -> None:
        self._network, self._kernel, self._order, self._has_tangents = network, kernel, order, has_tangents
        self._memo, self._singles = memo, memo.singles if memo else []
        if not self._singles:
            first = network.first_kernel(network.inputs.square().sum(1), False)["zz"]
            self._singles.append(SingleInputs(first, network.layers))
        while len(self._singles) <= len(network.layers):
            self._singles.append(self._singles[-1].following())
        for single, following in itertools.pairwise(self._singles if has_tangents else ()):
            single.pass_tangent(following)

    def _run(self, fields: Fields, read: Reading) -> Tensor:
        return read(chain(self._kernel, fields, self._network.layers))

    def alone(self, read: Reading) -> Tensor:
        """(..., inputs)."""
        return self._run(PairFields(self._singles, [slice(None)], {}), read)

    def tiles(self, read: Reading) -> Iterator[tuple[slice, slice, Tensor]]:
        """Rows, columns and (..., rows, columns), which count only where the row is before the column."""
        side = min(max(math.isqrt(_ENTRIES_A_TILE // max(entries_of(self._kernel, 2), 1)), 1), _WIDEST_TILE)
        inputs = self._network.inputs
        numbers = torch.arange(len(inputs), device="cpu")
        spans = [slice(start, start + side) for start in range(0, len(inputs), side)]
        for rows, columns in itertools.combinations_with_replacement(spans, 2):
            is_idle = numbers[rows, None] >= numbers[columns]
            across = self._network.first_kernel(inputs[rows] @ inputs[columns].T, self._has_tangents)
            kept = self._memo.tiles if self._memo else {}
            is_hard, known = kept.setdefault((rows.start, columns.start), (is_idle.clone(), {}))
            found = self._run(PairFields(self._singles, [rows, columns], across, is_hard, known), read)
            found = found.unflatten(-1, is_hard.shape)
            if len(places := (is_hard ^ is_idle).nonzero()):
                pairs = places + places.new_tensor([rows.start, columns.start])
                found[..., *places.T] = self._integrated(pairs, read)
            yield rows, columns, found

    def _integrated(self, pairs: Tensor, read: Reading) -> Tensor:
        is_relu = all(layer.function.slope is not None for layer in self._network.layers)
        rule = functools.partial(pair_rule, self._order)
        parts = pairs.split(_RELUS_AT_ONCE if is_relu else _INTEGRATED_AT_ONCE)
        return torch.cat([self._run(self._network.integrated(p, self._has_tangents, rule), read) for p in parts], -1)

    def means(self, first_layer: int, advance: Callable[[int], None] = lambda pairs: None) -> Tensor:
        """(layers from `first_layer` on, the kernel and any tangent kernel, order + 1, inputs, inputs)."""

        def read(states: Iterator[ChainState]) -> Tensor:
            colours, kept = ("zz", "tt")[: 1 + self._has_tangents], itertools.islice(states, first_layer, None)
            terms = [state.mean_terms(colour, self._order) for state in kept for colour in colours]
            return torch.stack(terms).view(-1, len(colours), *terms[0].shape)

        diagonal = self.alone(read)
        whole = diagonal.new_empty(*diagonal.shape, diagonal.shape[-1])
        for rows, columns, tile in self.tiles(read):
            advance(tile.shape[-2] * tile.shape[-1] * (1 + (rows != columns)))
            if rows == columns:
                tile = tile.triu(1) + tile.triu(1).mT + torch.diag_embed(diagonal[..., rows])
            whole[..., rows, columns], whole[..., columns, rows] = tile, tile.mT
        return whole


def kernel_terms(
    kernel: EnsembleKernel,
    function: Integrand,
    inputs: Tensor,
    widths: Sequence[int],
    weight_std: float | Tensor,
    bias_std: float | Tensor,
) -> tuple[Tensor, ...]:
    """For a generated module: the terms of the output's kernel and tangent kernel."""
    if inputs.ndim != 2 or not inputs.numel() or min(widths, default=1) < 1:
        raise ValueError(f"expected inputs (count, width) and positive widths, not {tuple(inputs.shape)} and {widths}")
    weight, bias = (torch.as_tensor(each, dtype=torch.float64).cpu() for each in (weight_std, bias_std))
    network = Network(inputs.cpu().double(), weight, bias, [RandomLayer(function, n, weight, bias) for n in widths])
    order = max(power for _, power in kernel.parts)
    return Pairs(network, kernel, order, has_tangents=True).means(len(widths))[0].to(inputs).unbind()
