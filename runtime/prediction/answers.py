"""What each method finds for some groups."""

from typing import NamedTuple

import torch
from torch import Tensor


class Answer(NamedTuple):
    """In float64, with one axis of groups. Errors are those of `compare`."""

    mean: Tensor
    cov: Tensor
    error: Tensor
    cov_error: Tensor

    def of(self, groups: Tensor) -> "Answer":
        return Answer(*(part[groups] for part in self))

    def distances(self, other: "Answer") -> tuple[Tensor, Tensor]:
        """Of the other's mean and covariance, on the scale of this one."""
        cov_distance = (other.cov - self.cov).norm(dim=(1, 2)) / self.cov.norm(dim=(1, 2))
        return (other.mean - self.mean).norm(dim=1) / total_variance(self.cov).sqrt(), cov_distance


def total_variance(cov: Tensor) -> Tensor:
    return cov.diagonal(dim1=1, dim2=2).sum(1)


def rounding_error(answer: Answer, dtype: torch.dtype) -> Tensor:
    """What the model's precision leaves of a mean that is large beside its spread."""
    size: Tensor = answer.mean.norm(dim=1)
    return (torch.finfo(dtype).eps * size / total_variance(answer.cov).sqrt()).nan_to_num(0, 0)
