"""Covariances of one hidden layer by nested quadrature, with panels that end at the kink."""

import itertools

import numpy as np

NODES, WEIGHTS = np.polynomial.legendre.leggauss(20)


def normal_rule(kinks):
    ends = np.concatenate([np.broadcast_to(np.linspace(-9, 9, 10), (*kinks.shape[:-1], 10)), kinks.clip(-9, 9)], -1)
    ends = np.sort(ends)[..., None]
    u = ends[..., :-1, :] + np.diff(ends, axis=-2) * (NODES + 1) / 2
    weights = np.diff(ends, axis=-2) / 2 * WEIGHTS * np.exp(-u * u / 2) / np.sqrt(2 * np.pi)
    return u.reshape(*kinks.shape[:-1], -1), weights.reshape(*kinks.shape[:-1], -1)


def pair(f, g, means, stds, cov):
    """Cov(f(a), g(b)) for Gaussian a and b."""
    along = cov / stds[0]
    across = np.sqrt(max(stds[1] ** 2 - along**2, 1e-30))
    ridge = (across * np.array([-6, -2, 0, 2, 6]) - means[1]) / (along or 1)
    u, outer = normal_rule(np.array([-means[0] / stds[0], *ridge]))
    centres = means[1] + along * u[:, None]
    w, inner = normal_rule(-centres / across)
    left, right = f(means[0] + stds[0] * u), (g(centres + across * w) * inner).sum(1)
    return outer @ (left * right) - (outer @ left) * (outer @ right)


def hidden_covariance(phi, mean, std, cov):
    """Between two copies of the units, whose inputs have the covariance `cov` with each other."""
    found = np.empty_like(cov)
    for r, s in itertools.product(range(len(mean)), repeat=2):
        found[r, s] = pair(phi, phi, mean[[r, s]], std[[r, s]], cov[r, s])
    return found
