"""The compiled matrix products and transposes, and torch's in their place, against NumPy."""

import itertools
import math
import platform

import numpy as np
import pytest
import torch
from shared_executor import SharedExecutor

from cumulantnet._support.numba_executor import Executor
from cumulantnet._support.numba_products import mode_product, multiply, multiply_packed
from cumulantnet._support.numba_tables import contribute, row_starts
from cumulantnet._support.numba_transposes import transpose
from cumulantnet.runtime.backends import executor as runtime_executor

SIDES = [1, 3, 5, 6, 7, 16, 17, 64, 65, 129, 270]
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=["alone", "shared", "borrowed"])
def executor(request, monkeypatch, dtype):
    if request.param == "shared":
        return SharedExecutor(np.dtype(dtype))
    if request.param == "borrowed":
        monkeypatch.setattr(runtime_executor, "is_torch_faster", lambda: True)
        monkeypatch.setattr(runtime_executor, "is_large_product", lambda *_: True)
        return runtime_executor.executor_for(np.dtype(dtype), ())
    return Executor(np.dtype(dtype))


def stack(random, dtype, count, rows, columns):
    if random.random() < 0.5:
        return random.standard_normal((count, columns, rows)).astype(dtype).mT
    return random.standard_normal((count, rows, columns)).astype(dtype)


def assert_fills(padded, expected):
    np.testing.assert_allclose(padded[1:-1], expected, atol=1e4 * np.finfo(padded.dtype).eps)
    assert (padded[[0, -1]] == 1).all()


@each_dtype
def test_matrix_products_at_the_edges_of_their_tiles(executor, dtype):
    random = np.random.default_rng(0)
    for _ in range(60):
        (rows, depth, columns), (outs, lefts), adding = random.choice(SIDES, 3), *np.split(random.choice(2, 3), [2])
        a, b = stack(random, dtype, 1 + lefts, rows, depth), stack(random, dtype, 2, depth, columns)
        padded = np.ones((3 + outs, rows, columns), dtype)
        multiply(executor, padded[1:-1], a, b, adding=bool(adding[0]))
        assert_fills(padded, adding + (a @ b if outs else (a @ b).sum(0, keepdims=True)))


@each_dtype
def test_symmetric_products(executor, dtype):
    random = np.random.default_rng(0)
    for side in SIDES:
        for count, depth in ((1, 270), (3, 7)):
            a, padded = stack(random, dtype, count, side, depth), np.ones((count + 2, side, side), dtype)
            multiply(executor, padded[1:-1], a, a.mT, symmetric=True)
            assert_fills(padded, a @ a.mT)
            assert (padded == padded.mT).all()


@each_dtype
def test_packed_products_and_transposes(executor, dtype):
    random = np.random.default_rng(0)
    for side in SIDES[:-2]:
        r, s = np.tril_indices(side)
        source, weight = random.standard_normal((2, len(r), 5)).astype(dtype), stack(random, dtype, 1, side, 5)[0]
        expected = (source @ weight.T)[:, np.arange(side) <= s[:, None]]
        padded = np.ones((4, expected.shape[1]), dtype)
        multiply_packed(executor, padded[1:3], source, weight, row_starts(side, 2))
        assert_fills(padded, expected)
        for summed in (False, True):
            matrices, padded = random.standard_normal((2, side, side)).astype(dtype), np.ones((4, side, side), dtype)
            transpose(executor, padded[1:3], matrices, summed)
            assert_fills(padded, matrices.mT + summed * matrices)


def packed(tensors):
    falling = sorted(
        t[::-1] for t in itertools.combinations_with_replacement(range(tensors.shape[1]), tensors.ndim - 1)
    )
    return np.ascontiguousarray(tensors[(slice(None), *np.array(falling).T)])


@pytest.mark.parametrize("executor", [Executor, SharedExecutor])
@pytest.mark.parametrize(("order", "m", "n"), [(3, 1, 1), (3, 7, 37), (3, 19, 2), (4, 3, 18), (5, 2, 5)])
def test_a_packed_tensor_is_mapped_index_by_index(executor, order, m, n):
    random, run = np.random.default_rng(0), executor(np.dtype(float))
    factors, weight = random.standard_normal((2, 3, n)), random.standard_normal((m, n))
    powers = ",".join(f"gk{index}" for index in "abcde"[:order]) + "->g" + "abcde"[:order]
    source = packed(np.einsum(powers, *[factors] * order))[:, None]
    for mapped in range(order - 1):
        padded = np.full((4, math.comb(m + mapped, mapped + 1), math.comb(n + order - mapped - 2, n - 1)), np.nan)
        mode_product(run, padded[1:3], weight, source, mapped, order - mapped)
        assert np.isnan(padded[[0, 3]]).all()
        source = padded[1:3]
    padded = np.ones((4, math.comb(m + order - 1, order)))
    multiply_packed(run, padded[1:3], source, weight, row_starts(m, order - 1))
    expected = packed(np.einsum(powers, *[factors @ weight.T] * order))
    np.testing.assert_allclose(padded[1:3], expected, atol=1e-12 * abs(expected).max())


@each_dtype
def test_subnormal_numbers_count_as_zero_during_a_product_alone(executor, dtype):
    tiny, c = np.full((1, 300, 300), np.finfo(dtype).tiny / 4, dtype), np.ones((1, 300, 300), dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        multiply(executor, c, tiny, np.ones_like(tiny))
        assert (torch.from_numpy(tiny) * 2).numpy().all()
    finally:
        torch.set_num_threads(threads)
    assert not c.any() or platform.machine().lower() not in ("x86_64", "amd64")


def test_contributions_to_a_cotangent_add_up():
    run, (matrices, *parts) = Executor(np.dtype(float)), np.random.default_rng(0).standard_normal((3, 2, 4, 4))
    expected = sum(parts)
    for part in parts:
        contribute(run, matrices, part)
    np.testing.assert_allclose(run.cotangent(matrices), expected)
