"""The compiled matrix products and transposes, and torch's in their place, against NumPy."""

import numpy as np
import pytest
from shared_machine import SharedMachine

from cumulantnet._support.numba_machine import Machine
from cumulantnet._support.numba_products import multiply, multiply_packed
from cumulantnet._support.numba_tables import contribute, row_starts
from cumulantnet._support.numba_transposes import transpose
from cumulantnet.runtime.kernels import compiled, torch_products

SIDES = [1, 3, 5, 6, 7, 16, 17, 64, 65, 129, 270]
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=["alone", "shared", "borrowed"])
def machine(request, monkeypatch, dtype):
    if request.param == "shared":
        return SharedMachine(np.dtype(dtype))
    if request.param == "borrowed":
        monkeypatch.setattr(torch_products, "is_faster", lambda: True)
        monkeypatch.setattr(torch_products, "is_large", lambda *_: True)
        return compiled._machine(np.dtype(dtype), ())
    return Machine(np.dtype(dtype))


def stack(random, dtype, count, rows, columns):
    if random.random() < 0.5:
        return random.standard_normal((count, columns, rows)).astype(dtype).mT
    return random.standard_normal((count, rows, columns)).astype(dtype)


def assert_fills(padded, expected):
    np.testing.assert_allclose(padded[1:-1], expected, atol=1e4 * np.finfo(padded.dtype).eps)
    assert (padded[[0, -1]] == 1).all()


@each_dtype
def test_matrix_products_at_the_edges_of_their_tiles(machine, dtype):
    random = np.random.default_rng(0)
    for _ in range(60):
        (rows, depth, columns), (outs, lefts), adding = random.choice(SIDES, 3), *np.split(random.choice(2, 3), [2])
        a, b = stack(random, dtype, 1 + lefts, rows, depth), stack(random, dtype, 2, depth, columns)
        padded = np.ones((3 + outs, rows, columns), dtype)
        multiply(machine, padded[1:-1], a, b, adding=bool(adding[0]))
        assert_fills(padded, adding + (a @ b if outs else (a @ b).sum(0, keepdims=True)))


@each_dtype
def test_symmetric_products(machine, dtype):
    random = np.random.default_rng(0)
    for side in SIDES:
        for count, depth in ((1, 270), (3, 7)):
            a, padded = stack(random, dtype, count, side, depth), np.ones((count + 2, side, side), dtype)
            multiply(machine, padded[1:-1], a, a.mT, symmetric=True)
            assert_fills(padded, a @ a.mT)
            assert (padded == padded.mT).all()


@each_dtype
def test_packed_products_and_transposes(machine, dtype):
    random = np.random.default_rng(0)
    for side in SIDES[:-2]:
        r, s = np.tril_indices(side)
        source, weight = random.standard_normal((2, len(r), 5)).astype(dtype), stack(random, dtype, 1, side, 5)[0]
        expected = (source @ weight.T)[:, np.arange(side) <= s[:, None]]
        padded = np.ones((4, expected.shape[1]), dtype)
        multiply_packed(machine, padded[1:3], source, weight, row_starts(side, 2))
        assert_fills(padded, expected)
        for summed in (False, True):
            matrices, padded = random.standard_normal((2, side, side)).astype(dtype), np.ones((4, side, side), dtype)
            transpose(machine, padded[1:3], matrices, summed)
            assert_fills(padded, matrices.mT + summed * matrices)


def test_contributions_to_a_cotangent_add_up():
    run, (matrices, *parts) = Machine(np.dtype(float)), np.random.default_rng(0).standard_normal((3, 2, 4, 4))
    expected = sum(parts)
    for part in parts:
        contribute(run, matrices, part)
    np.testing.assert_allclose(run.cotangent(matrices), expected)
