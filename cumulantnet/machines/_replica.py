"""Eq. 4, the replica-symmetric distribution of the states of any decoder, and its saddle point.

Split each field t_k into a size and a sign. The signs are the state before learning, and Eq. 4 moves that
state to a legal one with a weight exp(-cost_k) for each unit flipped. The weights factorise, so one sweep
over the units serves all 2^K states in K 2^K steps. Only the sizes are left to integrate numerically.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, expit, log_ndtr, ndtr, ndtri

from cumulantnet._base.progress import tracked
from cumulantnet.machines._sobol import Floats, uniform_points

_ILLEGAL = -1e300  # a log weight; unlike -inf, it can be subtracted from itself
_SATURATED = 1e100  # beyond this Q the costs would come near _ILLEGAL, and the limit holds to rounding
_CHUNK = 2**15  # points x states at a time, to stay in the cache
_Q_RANGE = (1e-3, 1e4)


def default_points(units: int) -> int:
    """About equal work for every K."""
    return min(2**17, max(2**8, 2**22 >> units))


def state_probabilities(table: NDArray[np.int8], outputs: tuple[int, ...], q: float, points: int, seed: int) -> Floats:
    """(replicas, states): independent estimates of Eq. 4."""
    sizes = _field_sizes(table, points, seed)
    saturated = q > _SATURATED
    costs = sizes**2 if saturated else _flip_costs(sizes, q)
    totals = np.zeros((len(sizes), table.size))
    for total, replica in zip(tracked(totals, "Integrating"), costs, strict=True):
        for chunk in _chunks(replica):
            for output in outputs:
                _, preferences = _sweep(table == output, chunk, saturated)
                total += _moved_mass(preferences, saturated)
    totals /= sizes.shape[1] * len(outputs) * table.size
    return totals


def saturation_load(machine: str, units: int, outputs: tuple[int, ...]) -> float:
    """The load at which Q diverges: one over the mean sum of t_k^2 of the units that learning flips."""
    log_size, step = np.linspace(-40, 3, 1000, retstep=True)  # the flipped fields shrink as K grows
    size = np.exp(log_size)
    beyond = ndtr(-size)
    # The chance that a unit is flipped, given that its field has this size and the unwanted sign.
    if machine == "parity":
        flipped = (2 * beyond) ** (units - 1)
    elif machine == "committee":
        flipped = betainc(units // 2, units // 2 + 1, beyond) if units > 1 else np.ones_like(size)
    else:
        flipped = np.mean([beyond ** (0 if output == 1 else units - 1) for output in outputs], axis=0)
    action = units * float(step * np.sum(size**3 * np.exp(-(size**2) / 2) * flipped)) / math.sqrt(2 * math.pi)
    return 1 / action if action else math.inf


def saddle_point(table: NDArray[np.int8], outputs: tuple[int, ...], load: float, points: int, seed: int) -> float:
    """Q at a load, for a decoder that treats its units alike.

    The entropy per coupling, (Q^2 - log(1 + Q^2)) / 2 + load <log Tr' prod H>, is stationary in Q.
    """
    from scipy.optimize import brentq

    sizes = _field_sizes(table, points, seed).reshape(-1, table.size.bit_length() - 1)

    def log_volume(q: float) -> float:
        unflipped = float(log_ndtr(q * sizes).sum(axis=1).mean())
        total = sum(
            _sweep(table == output, chunk, saturated=False)[0].sum()
            for chunk in _chunks(_flip_costs(sizes, q))
            for output in outputs
        )
        return unflipped + float(total) / (len(sizes) * len(outputs) * table.size)

    def slope(log_q: float) -> float:
        """The entropy's derivative by log Q, over Q^2."""
        q, step = math.exp(log_q), 1e-3
        change = log_volume(q * math.exp(step)) - log_volume(q * math.exp(-step))
        return q**2 / (1 + q**2) + load * change / (2 * step * q**2)

    low, high = (math.log(q) for q in _Q_RANGE)
    if slope(high) <= 0:
        return math.inf
    return 0.0 if slope(low) >= 0 else math.exp(brentq(slope, low, high, xtol=1e-4))


def _field_sizes(table: NDArray[np.int8], points: int, seed: int) -> Floats:
    """(replicas, count, K) draws of |t_k|."""
    return -ndtri(uniform_points(table.size.bit_length() - 1, points, seed) / 2)


def _flip_costs(sizes: Floats, q: float) -> Floats:
    """log H(-Q|t|) - log H(Q|t|), which tends to Q^2 t^2 / 2."""
    return log_ndtr(q * sizes) - log_ndtr(-q * sizes)


def _chunks(costs: Floats) -> Iterator[Floats]:
    """(K, points) blocks of (points, K) costs."""
    step = max(1, _CHUNK >> costs.shape[1])
    for start in range(0, len(costs), step):
        yield np.ascontiguousarray(costs[start : start + step].T)


def _sweep(legal: NDArray[np.bool_], costs: Floats, saturated: bool) -> tuple[Floats, list[Floats]]:
    """The log of the summed weight of the legal states, seen from each state; at saturation, of the greatest.

    Also, for each unit, the log odds of leaving it as it is.
    """
    combine = np.maximum if saturated else np.logaddexp
    points = costs.shape[1]
    log_weight = np.repeat(np.where(legal, 0.0, _ILLEGAL), points)
    preferences = []
    for unit, cost in enumerate(costs):
        kept = log_weight.reshape(2**unit, 2, -1, points)
        flipped = kept[:, ::-1] - cost
        preferences.append(kept - flipped)
        log_weight = combine(kept, flipped)
    return log_weight, preferences


def _moved_mass(preferences: list[Floats], saturated: bool) -> Floats:
    """Put a unit mass on every state and follow the sweep backwards. No mass is lost, however large Q is."""
    mass = np.ones_like(preferences[-1])
    for preference in reversed(preferences):
        mass = mass.reshape(preference.shape)
        kept = mass * (preference >= 0 if saturated else expit(preference))
        mass = kept + (mass - kept)[:, ::-1]
    return np.ravel(mass.sum(axis=-1))
