"""Vertex values for a module that works alone, by Gauss-Legendre panels that break at the activation's kinks.

`xp` is torch or NumPy, and all arrays are in float64.
"""

import math
from collections.abc import Sequence
from typing import Any

# The summed edge is cut here: at correlations near 1 that leaves about 1e-4 for ReLU.
SERIES_TERMS = 128
LEAST_VARIANCE = 1e-12
_NODES, _REACH = 12, 12


def panel_edges(xp: Any, kinks: Sequence[float], mu: Any, std: Any) -> Any:
    """Unsorted, in standard deviations. They are even in those, and finer where activations bend."""
    bends = (xp.asarray([*kinks, *range(-8, 9)], dtype=mu.dtype, device=mu.device) - mu[..., None]) / std[..., None]
    even = xp.linspace(-_REACH, _REACH, 4 * _REACH + 1, dtype=mu.dtype, device=mu.device)
    return xp.concatenate([xp.zeros_like(mu)[..., None] + even, bends.clip(-_REACH, _REACH)], -1)


def gaussian_rule(xp: Any, edges: Any) -> tuple[Any, Any]:
    """Nodes and weights for a standard normal, from the sorted edges of each unit's panels."""
    k = xp.arange(1, _NODES, dtype=edges.dtype, device=edges.device)
    nodes, vectors = xp.linalg.eigh(xp.diag(k / xp.sqrt(4 * k * k - 1), -1))
    spans = xp.diff(edges)[..., None]
    x = (edges[..., :-1, None] + spans * (nodes + 1) / 2).reshape(*edges.shape[:-1], -1)
    return x, (spans * vectors[0] ** 2).reshape(x.shape) * xp.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def hermite_and_vertices(
    xp: Any, rule: Sequence[Any], centred: Any, std: Any, powers: int, legs: int, terms: int
) -> tuple[Any, Any]:
    """For each power of `centred`, given at the nodes: Hermite coefficients 1 to `terms`, vertices 0 to `legs`."""
    (x, measure), raised = rule, xp.stack([centred**p for p in range(1, powers + 1)])
    earlier, found = xp.zeros_like(x), []
    for j in range(max(terms, legs) + 1):
        found.append(xp.einsum("pgrx,grx->pgr", raised, measure))
        earlier, measure = measure, (x * measure - math.sqrt(j) * earlier) / math.sqrt(j + 1)
    vertices = [found[k] * math.sqrt(math.factorial(k)) / std**k for k in range(legs + 1)]
    return xp.stack(found[1 : terms + 1], 2), xp.stack(vertices, 1)
