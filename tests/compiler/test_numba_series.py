"""The compiled summed edge, against its terms written out in torch."""

import numpy as np
import pytest
import torch
from shared_executor import SharedExecutor

from cumulantnet._support.numba_executor import Executor
from cumulantnet._support.numba_series import series, series_adjoint


@pytest.mark.parametrize("executor", [Executor, SharedExecutor])
@pytest.mark.parametrize(("powers", "has_diagonal"), [((1, 1), True), ((2, 2), False), ((2, 1), False)])
@pytest.mark.parametrize(("groups", "width"), [(1, 1), (2, 3), (13, 8), (3, 19), (1, 54)])
def test_a_series_and_its_derivatives(executor, powers, has_diagonal, groups, width):
    random = np.random.default_rng(0)
    cov, d_out = random.uniform(-0.5, 0.5, (2, groups, width, width))
    cov, (inverse, diagonal) = cov + cov.mT, random.uniform(0.5, 1, (2, groups, width))
    hermite = random.standard_normal((2, groups, 5, width))
    hermite[:, 1:, 3:] = hermite[0, 0, 4] = hermite[:, 0, 1] = 0  # shorter series, and a gap that ends none

    leaves = [torch.tensor(array, requires_grad=True) for array in (cov, hermite, diagonal)]
    rho = leaves[0] * torch.from_numpy(inverse[:, :, None] * inverse[:, None])
    left, right = (leaves[1][power - 1] for power in powers)
    expected = sum(left[:, j, :, None] * right[:, j, None] * rho ** (j + 1) for j in range(5))
    expected = torch.where(torch.eye(width).bool() & has_diagonal, leaves[2].diag_embed(), expected)
    by_cov, by_hermite, by_diagonal = (d.numpy() for d in torch.autograd.grad(expected, leaves, torch.tensor(d_out)))

    run, out, d_diagonal = executor(np.dtype(float)), np.full_like(cov, np.nan), np.zeros_like(diagonal)
    series(run, out, cov, inverse, hermite, powers, diagonal if has_diagonal else None)
    series_adjoint(run, d_out, cov, inverse, hermite, powers, d_diagonal if has_diagonal else None)
    d_cov = run.cotangent(cov)
    found = out, d_cov + d_cov.mT, run.cotangent(hermite), d_diagonal
    for ours, theirs in zip(found, (expected.detach(), by_cov + by_cov.mT, by_hermite, by_diagonal), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)
    assert np.float64(1e-300) * 1e-10 > 0  # subnormal numbers are back
