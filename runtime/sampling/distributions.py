"""Distributions of torch as functions of standard normal numbers, so that quasi-random points serve them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as known
from torch.distributions import Distribution

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.statistics.cumulants import Cumulants

_LEAST_CHANCE, _WIDEST_DENSE = 2.0**-53, 1024


def shape_of(distribution: Distribution) -> tuple[int, ...]:
    return (*distribution.batch_shape, *distribution.event_shape)


def as_gaussian(distribution: Distribution) -> Cumulants | None:
    """One group, if it is a Gaussian. The expansions can then take it."""
    inner, shape = _unwrapped(distribution), shape_of(distribution)
    if type(inner) is known.Normal and math.prod(shape) <= _WIDEST_DENSE:
        gaussian = Cumulants(inner.loc.flatten(), inner.scale.flatten().square().diag_embed(), gaussian=True)
        return gaussian.replace(sample_shape=None if len(shape) == 1 else shape)
    if isinstance(inner, known.MultivariateNormal | known.LowRankMultivariateNormal) and not inner.batch_shape:
        return Cumulants(inner.mean, inner.covariance_matrix, gaussian=True)
    return None


def has_independent_entries(distribution: Distribution) -> bool:
    inner = _unwrapped(distribution)
    if isinstance(inner, known.TransformedDistribution) and not any(t.codomain.event_dim for t in inner.transforms):
        return has_independent_entries(inner.base_dist)
    return math.prod(inner.event_shape) == 1


def _unwrapped(distribution: Any) -> Any:
    return _unwrapped(distribution.base_dist) if isinstance(distribution, known.Independent) else distribution


class Transport:
    """(count, dimensions) standard normal numbers -> (count, width) draws, in float64.

    Without an inverse distribution function it ignores them, and draws from torch's generator.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.shape = shape_of(distribution)
        with torch.random.fork_rng([]):
            try:
                self.example = distribution.sample()
            except RuntimeError as error:
                raise CumulantNetError(f"this {type(distribution).__name__} cannot be drawn from: {error}") from error
        found = _transport(distribution, self.example.device)
        self.dimensions, self._function = found or (1, lambda normals: distribution.sample((len(normals),)))

    def __call__(self, normals: Tensor) -> Tensor:
        return self._function(normals.to(self.example.device, torch.float64)).reshape(len(normals), -1).double()


_Map = tuple[int, Callable[[Tensor], Tensor]]


def _transport(distribution: Any, device: torch.device) -> _Map | None:
    inner = _unwrapped(distribution)
    shape = shape_of(inner)
    if isinstance(inner, known.MixtureSameFamily):
        return _of_mixture(inner, device)
    if isinstance(inner, known.TransformedDistribution):
        base = _transport(inner.base_dist, device)
        return base and (base[0], lambda normals: known.ComposeTransform(inner.transforms)(base[1](normals)))

    def function(normals: Tensor) -> Any:
        normals = normals.reshape(-1, *shape)
        if type(inner) is known.Normal:
            return inner.loc + inner.scale * normals
        if isinstance(inner, known.MultivariateNormal | known.LowRankMultivariateNormal):
            return inner.mean + (inner.scale_tril.double() @ normals[..., None])[..., 0]
        return _quantile(inner, torch.special.ndtr(normals).clamp(_LEAST_CHANCE, 1 - _LEAST_CHANCE))

    try:
        function(torch.zeros(1, math.prod(shape), dtype=torch.float64, device=device))
    except NotImplementedError:
        return None
    return math.prod(shape), function


def _quantile(distribution: Any, chances: Tensor) -> Any:
    if isinstance(distribution, known.Categorical):
        return (chances[..., None] > distribution.probs.cumsum(-1)[..., :-1]).sum(-1)
    if isinstance(distribution, known.Bernoulli):
        return chances > 1 - distribution.probs
    if not isinstance(distribution, known.Gamma | known.Beta | known.StudentT):
        return distribution.icdf(chances)
    from scipy import special  # torch lacks these three

    def by(function: Callable[..., Any], *parameters: Tensor) -> Tensor:
        return torch.from_numpy(function(*(x.double().numpy(force=True) for x in (*parameters, chances)))).to(chances)

    if isinstance(distribution, known.Gamma):
        return by(special.gammaincinv, distribution.concentration) / distribution.rate
    if isinstance(distribution, known.Beta):
        return by(special.betaincinv, distribution.concentration1, distribution.concentration0)
    return distribution.loc + distribution.scale * by(special.stdtrit, distribution.df)


def _of_mixture(mixture: Any, device: torch.device) -> _Map | None:
    """The first numbers choose the component. All components share the others."""
    batch, event = mixture.batch_shape, mixture.event_shape
    count = mixture.mixture_distribution.probs.shape[-1]
    choice = _transport(mixture.mixture_distribution.expand(batch), device)
    components = _transport(mixture.component_distribution, device)
    if not choice or not components:
        return None
    if components[0] != batch.numel() * count * event.numel():  # a mixture of mixtures
        return None

    def function(normals: Tensor) -> Tensor:
        chosen = choice[1](normals[:, : choice[0]]).reshape(len(normals), -1, 1, 1)
        shared = normals[:, choice[0] :].reshape(len(normals), batch.numel(), 1, -1).expand(-1, -1, count, -1)
        draws = components[1](shared.flatten(1)).reshape(shared.shape)
        return draws.take_along_dim(chosen, 2).reshape(-1, *batch, *event)

    return choice[0] + components[0] // count, function
