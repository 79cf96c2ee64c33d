"""Mean and covariance of a stream of samples, with the standard error of every entry."""

import torch
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants


class SampleMoments:
    """Sums of d_r^a d_s^b for a, b <= 2, where d is a sample less the first chunk's mean."""

    def __init__(self, width: int) -> None:
        require_memory(10 * 8 * width**2, f"the sample moments of {width} units", "Use narrower layers.")
        self.width, self.count = width, 0
        self._centre = self._first = self._products = torch.empty(0)

    def add(self, samples: Tensor) -> None:
        if not self.count:
            self._centre = samples[0] + (samples - samples[0]).mean(0)  # exact for a constant unit
            self._first = samples.new_zeros(self.width)
            self._products = samples.new_zeros(3, self.width, self.width)
        deviation = samples - self._centre
        square = deviation * deviation
        self.count += len(samples)
        self._first += deviation.sum(0)
        pairs = (deviation, deviation), (square, deviation), (square, square)
        for total, (left, right) in zip(self._products, pairs, strict=True):
            total.addmm_(left.T, right)

    def result(self) -> tuple[Cumulants, tuple[Tensor, Tensor]]:
        """The plug-in mean and covariance, and their standard errors for independent samples."""
        offset = self._first / self.count
        second, third, fourth = self._products / self.count
        row = offset[:, None]
        outer = row * offset
        cov = second - outer
        # E[(d_r - offset_r)^2 (d_s - offset_s)^2], of which `half` holds the terms that come in mirror pairs.
        half = row**2 * second.diagonal() - 2 * third * offset
        central = fourth + half + half.T + 4 * outer * second - 3 * outer**2
        variances = cov.diagonal(), central - cov**2
        mean_noise, cov_noise = ((variance.clamp(min=0) / (self.count - 1)).sqrt() for variance in variances)
        return Cumulants.from_packed([self._centre + offset, cov]), (mean_noise, cov_noise)
