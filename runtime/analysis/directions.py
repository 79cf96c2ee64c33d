"""The directions of input space that matter to a network's kernels, measured by the input's covariance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.analysis.hermite import along_each_axis
from cumulantnet.runtime.statistics.draws import covariance_factor


def square_root(cov: Tensor) -> Tensor:
    """L with L L^T = cov and no idle columns, in float64 on the CPU. At a point, the identity."""
    return covariance_factor(cov).T if cov.any() else torch.eye(len(cov), dtype=torch.float64)


def _signed(vectors: Tensor) -> Tensor:
    """Each with its largest entry positive."""
    return vectors * vectors.gather(-1, vectors.abs().argmax(-1, keepdim=True)).sign()


def active_directions(kernels: Sequence[Tensor], cov: Tensor, rank: int) -> Tensor:
    """Steps of one standard deviation, along which the quadratic part has the largest mean squared slope."""
    root = square_root(cov)
    if rank > root.shape[1]:
        raise CumulantNetError(f"the rank is {rank}, but the covariance has only {root.shape[1]} directions")
    slopes = kernels[1].to(root) @ root
    curvatures = 2 * along_each_axis(kernels[2].to(root), root).flatten(0, 1)
    vectors: Tensor = torch.linalg.eigh(slopes.T @ slopes + curvatures.T @ curvatures).eigenvectors
    return _signed((root @ vectors.flip(1)[:, :rank]).T).T


def coordinates_along(basis: Tensor, cov: Tensor) -> Tensor:
    """A (d, rank), for which x - mean = basis s + rest, with s = A^T (x - mean) independent of the rest."""
    whitening = torch.linalg.pinv(square_root(cov))
    coordinates: Tensor = torch.linalg.pinv(whitening @ basis.to(whitening)) @ whitening
    return coordinates.T.to(cov)


def leading_modes(quadratic: Tensor, cov: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The eigenvalues of cov K_2 that are largest in size, and their vectors."""
    root = square_root(cov)
    values, vectors = torch.linalg.eigh(along_each_axis(quadratic.to(root), root))
    leading = values.abs().argsort(descending=True)[:, :count]
    vectors = (root @ vectors.take_along_dim(leading[:, None], 2)).mT
    values, missing = values.gather(1, leading), count - leading.shape[1]  # a singular covariance has fewer
    values, vectors = nn.functional.pad(values, (0, missing)), nn.functional.pad(vectors, (0, 0, 0, missing))
    return values.to(cov), _signed(vectors).to(cov)
