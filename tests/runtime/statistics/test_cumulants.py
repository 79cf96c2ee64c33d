import copy
import itertools
import pickle

import numpy as np
import pytest
import torch

import cumulantnet as cn
from cumulantnet.runtime.base import memory
from cumulantnet.runtime.statistics.labels import class_targets, predicted_classes
from cumulantnet.runtime.statistics.packing import pack, packed_size, unpack


def symmetric(width, order, *batch):
    """A sum of outer powers, symmetric up to rounding, and semidefinite at order 2."""
    vectors = np.random.default_rng(order).normal(size=(5, *batch, width))
    factors = itertools.chain(*((vectors, [0, ..., axis + 1]) for axis in range(order)))
    return torch.tensor(np.einsum(*factors, [..., *range(1, order + 1)]))


@pytest.mark.parametrize(("width", "order"), [(1, 3), (3, 1), (4, 2), (4, 3), (3, 5)])
def test_packed_order_is_that_of_sorted_descending_tuples(width, order):
    dense = symmetric(width, order, 2)
    tuples = sorted(combination[::-1] for combination in itertools.combinations_with_replacement(range(width), order))
    packed = pack(dense, order)
    assert packed_size(width, order) == len(tuples)
    assert torch.equal(packed, torch.stack([dense[:, *index] for index in tuples], -1))
    torch.testing.assert_close(unpack(packed, width, order), dense)
    assert torch.autograd.gradcheck(
        lambda tensor: unpack(pack(tensor, order), width, order), dense.requires_grad_(), fast_mode=True
    )


def test_tensors_can_be_trained_and_stay_symmetric():
    given = [symmetric(3, order).requires_grad_() for order in (1, 2, 3)]
    cumulants, optimiser = cn.Cumulants(*given), torch.optim.SGD(given, lr=0.2)
    losses = []
    for _ in range(3):
        optimiser.zero_grad()
        loss = cumulants.packed(2)[1, 0] ** 2 + cumulants.packed(3).square().sum()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2]
    for dense in given[1:]:
        torch.testing.assert_close(dense, dense.mT)


def test_changes_in_place_show_even_across_dtypes():
    mean, third = torch.zeros(2), torch.zeros(2, 2, 2)
    cumulants = cn.Cumulants(mean, np.eye(2), third)
    assert not cumulants.packed(3).any()
    mean += 1
    third += 2
    assert (cumulants.mean.tolist(), cumulants.packed(3).tolist()) == ([1, 1], [2] * 4)
    assert {dense.dtype for dense in cumulants} == {torch.float64}


def test_lists_integers_and_awkward_arrays_are_accepted():
    backwards = np.array([[3.0, 1], [1, 2]], dtype=">f8")[::-1, ::-1]
    backwards.flags.writeable = False
    for cov in (backwards, [[2, 1], [1, 3]], torch.tensor([[2, 1], [1, 3]])):
        mean, stored = cn.Cumulants([1, 2], cov)
        assert (mean.dtype, stored.tolist()) == (torch.float64, [[2, 1], [1, 3]])
    assert repr(cn.Cumulants(torch.zeros(4, 3))) == "Cumulants(order=1, width=3, batch_shape=(4,), dtype=torch.float32)"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_singular_covariances_with_float32_rounding_are_accepted(dtype):
    generator = torch.Generator().manual_seed(0)
    factor = torch.randn(200, 5, generator=generator) * torch.logspace(-4, 4, 200)[:, None]
    inner = symmetric(5, 2).float()
    factor[7] = 0
    assert cn.Cumulants(torch.zeros(200, dtype=dtype), (factor @ inner @ factor.T).to(dtype)).cov.dtype == dtype


def lopsided():
    third = np.zeros((2, 2, 2))
    third[0, 0, 1] = 1
    return third


@pytest.mark.parametrize(
    ("orders", "cause"),
    [
        ((1.0,), "shape"),
        (([],), "empty"),
        (([0, np.nan],), r"NaN at \[1\]"),
        (([0, 0], [[1, 0], [0, np.inf]]), "infinite"),
        (([0, 0], np.eye(3)), r"needs \(2, 2\)"),
        (([[0, 0]], np.eye(2)), r"needs \(1, 2, 2\)"),
        (([0, 0], [[1, 0], [0]]), "regular array"),
        ((["a"],), "real numbers"),
        ((torch.zeros(2, dtype=torch.complex64),), "real numbers"),
        (([0, 0], None, lopsided()), "covariance"),
        (([0, 0], [[1, 0.5], [0.4, 1]]), "not symmetric"),
        (([0, 0], [[1e-20, 5e-21], [4e-21, 1e-20]]), "not symmetric"),
        (([0] * 3, [[1e10, 0, 0], [0, 1, 0.5], [0, 0.4, 1]]), "not symmetric"),
        (([0, 0], np.eye(2), lopsided()), "order 3 is not symmetric"),
        (([0, 0], [[1, 2], [2, 1]]), "eigenvalue is -1"),
        (([0] * 3, [[1e10, 0, 0], [0, 1, 1.01], [0, 1.01, 1]]), "indefinite"),
        (([0, 0], [[1e10, 0], [0, -0.01]]), "negative variance"),
        (([0], [[2]], [[[0]]], [[[[-8.5]]]]), "excess kurtosis of -2.12, and the least possible is -2"),
        (([0], [[1]], [[[3]]], [[[[5]]]]), "least possible is 7"),
    ],
)
def test_what_cannot_be_a_cumulant_is_refused(orders, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.Cumulants(*orders)


def test_indexing_refuses_what_is_absent_or_cannot_fit():
    cumulants = cn.estimate(np.random.default_rng(0).normal(size=(4, 400)), order=6, rank=2).cumulants
    for order, cause in [
        (0, "orders 1 to 6"),
        (7, "orders 1 to 6"),
        ("cov", "no order"),
        (6, "PB.*subspace"),
    ]:
        with pytest.raises(cn.CumulantNetError, match=cause):
            cumulants[order]


def test_copies_and_pickles_leave_closures_behind():
    lazy = cn.Cumulants.from_packed([torch.ones(2), lambda: torch.eye(2)])
    for original in (lazy, cn.Cumulants([1, 1], np.eye(2), symmetric(2, 3))):
        for clone in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
            assert all(torch.equal(*pair) for pair in zip(clone, original, strict=True))


@pytest.mark.parametrize("storage", ["dense", "packed", "low-rank", "diagonal"])
def test_every_storage_converts_selects_and_truncates_alike(storage):
    rows = np.random.default_rng(0).exponential(size=(50, 4))
    x = cn.estimate(rows, order=3, rank=2 if storage == "low-rank" else None).cumulants
    x = {"dense": cn.Cumulants(*x), "diagonal": cn.noisy(rows[:1], rows[1])}.get(storage, x)
    x = x.replace(truncation=cn.Truncation(2), error=torch.ones(1, dtype=torch.float64))
    for other, change in [
        (x.to(torch.float32), lambda dense: dense.float()),
        (x.selected([3, 0]), lambda dense: dense[np.ix_([0], *[[3, 0]] * (dense.ndim - 1))]),
        (pickle.loads(pickle.dumps(x)), lambda dense: dense),
    ]:
        torch.testing.assert_close(list(other), [change(dense) for dense in x])
        assert (other.truncation, other.error.tolist()) == (x.truncation, [1])
    for order in (1, 2):
        torch.testing.assert_close(list(x.truncated(order)), list(x)[:order])
        assert x.truncated(order).error is x.error


GROUPS = cn.Cumulants(np.zeros((3, 2)))


def test_statistics_scale_weights_and_infer_classes():
    stats = cn.Statistics(GROUPS, [1, 1, 2], np.eye(3)[[2, 0, 1]])
    assert (stats.weights.tolist(), stats.labels.tolist()) == ([0.25, 0.25, 0.5], [2, 0, 1])
    stats = cn.Statistics(GROUPS, [1, 1, 2], [1, 0, 1], class_names=["no", "yes"])
    assert repr(stats) == "Statistics(groups=3, classes=2, order=1, width=2, outputs=1)"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cumulants": np.zeros((3, 2))}, "expected Cumulants"),
        ({"cumulants": cn.Cumulants([0, 0, 0])}, "leading axis"),
        ({"weights": [1, 1]}, "weights has the shape"),
        ({"weights": [1, -1, 1]}, "negative"),
        ({"weights": [0, 0, 0]}, "all be zero"),
        ({"targets": [[0], [1]]}, "targets has the shape"),
        ({"targets": [0, np.nan, 1]}, "NaN"),
        ({"labels": ["a"]}, "1 labels for 3 groups"),
        ({"class_names": ["a"]}, "1 class names for 2 classes"),
        ({"input_names": ["a"]}, "1 input names for 2 inputs"),
    ],
)
def test_statistics_refuse_parts_that_do_not_match(changes, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.Statistics(**{"cumulants": GROUPS, "weights": [1, 1, 1], "targets": [0, 1, 1], **changes})


@pytest.mark.parametrize("classes", [1, 2, 5])
def test_outputs_near_a_target_decode_to_its_class(classes):
    assert predicted_classes(0.2 + 0.6 * class_targets(classes)).tolist() == list(range(classes))


def test_sizes_read_well():
    sizes = [12, 999_999, 1.51e12, 10**400]
    assert [memory.format_bytes(size) for size in sizes] == ["12 bytes", "1 MB", "1.51 TB", "1.0e+400 bytes"]


def test_a_container_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch):
    (tmp_path / "jobs/one").mkdir(parents=True)
    for name, text in {
        "membership": "0::/jobs/one\n",
        "jobs/one/memory.max": "max\n",
        "jobs/memory.max": "100000000\n",
        "jobs/memory.current": "70000000\n",
        "jobs/memory.stat": "anon 50000000\ninactive_file 20000000\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    memory.require_memory(50e6, "this")
    with pytest.raises(cn.CumulantNetError, match=r"^this needs 60 MB, but 50 MB of memory is available. Shrink.$"):
        memory.require_memory(60e6, "this", "Shrink.")
