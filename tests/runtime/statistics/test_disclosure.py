"""No file gives rows away, unless it is confidential."""

import itertools
import stat
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from places import FIXTURES

import cumulantnet as cn
from cumulantnet.cli import main


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_a_small_group_is_refused_with_the_remedies_and_nothing_is_written(tmp_path):
    stats = cn.estimate(normal(59, 2), ["many"] * 50 + ["few"] * 9)
    with pytest.raises(cn.CumulantNetError, match=r"'few' has only 9 rows.*rank or order.*components.*--confidential"):
        stats.save(tmp_path / "stats")
    assert not list(tmp_path.iterdir())
    assert cn.estimate(normal(10, 2)).disclosure() is None


@pytest.mark.parametrize(("width", "order"), [(12, 2), (12, 3), (4, 4), (9, 4), (3, 6)])
def test_the_rows_must_outnumber_their_monomials_and_hold_more_numbers_than_their_moments(width, order):
    def monomials(degree):
        return len(list(itertools.combinations_with_replacement(range(width + 1), degree)))

    most_exposed = max(monomials(order // 2), (monomials(order) - 1) // width)
    for rows in (most_exposed, most_exposed + 1):
        x = normal(rows, width)
        for stats in [
            cn.estimate(x, order=order),
            cn.estimate(np.column_stack([x, np.ones(rows)]), order=order),
            cn.estimate(x[:, 1:], targets=x[:, 0], order=order),
        ]:
            assert (f"needs {most_exposed + 1}" in (stats.disclosure() or "")) == (rows == most_exposed)


def test_a_rank_hides_the_groups_but_not_the_covariance_of_all_rows():
    x, labels = normal(60, 40), np.arange(60) % 3
    assert "40 varying columns" in cn.estimate(x, labels).disclosure()
    assert cn.estimate(x, labels, rank=3).disclosure() is None
    assert "only 41 rows" in cn.estimate(x[:41], labels[:41], rank=3).disclosure()


def test_rare_columns_are_found_however_the_rows_arrive():
    generator, outcomes = np.random.default_rng(0), set()
    for _ in range(40):
        x = np.column_stack([generator.normal(size=24), np.full(24, 7.5)])
        odd = generator.choice(24 if generator.random() < 0.5 else 5, generator.integers(5), replace=False)
        x[odd, 1] = generator.choice([-3, 8, 40], len(odd))
        is_rare = 24 - Counter(x[:, 1]).most_common(1)[0][1] in (1, 2)
        pieces, accumulator = np.split(x, [1, 2, 4, 15]), cn.Accumulator()
        for piece in pieces:
            accumulator.update(piece)
        merged = cn.merge([cn.estimate(piece) for piece in pieces])
        for stats in (cn.estimate(x), cn.estimate(x, rank=1), accumulator.statistics(), merged):
            assert ("differ from the rest in column 1" in (stats.disclosure() or "")) == is_rare
        outcomes.add(is_rare)
    assert outcomes == {False, True}


def test_a_rare_column_keeps_its_name_and_shows_in_targets_and_in_bare_moments():
    x, labels = normal(200, 3), np.arange(200) % 2
    x[:, 0] = (labels == 0) & (np.arange(200) > 100) | (np.arange(200) == 1)
    stats = cn.estimate(x, labels, input_names=list("abc"))
    bare = cn.Statistics(stats.cumulants, stats.weights, None, stats.labels, count=200)
    for own in (stats, stats.aligned(list("cab")), bare):
        assert "class '1' has only one or two rows that differ from the rest in column 'a'" in own.disclosure()
    assert "column 'a'" in cn.estimate(x, labels, rank=3, input_names=list("abc")).disclosure()
    assert "column 'target 0'" in cn.estimate(x, targets=5.0 * (np.arange(200) == 9), rank=1).disclosure()


def test_a_row_in_several_components_counts_once():
    x = normal(3000, 2)
    x[:, 1] = 0
    x[:2, 1] = 1e-6, 2e-6
    stats = cn.estimate(x, components=4, units=[1, 1e6])
    assert "column 1" in stats.disclosure() and "column 1" in stats.by_class().disclosure()


def test_a_confidential_file_is_private_and_merging_keeps_its_mark(tmp_path):
    secret, plain, both = (tmp_path / name for name in ("secret", "plain", "both"))
    cn.estimate(normal(50, 2)).save(plain)
    cn.estimate(normal(50, 2)).save(secret)
    cn.estimate(normal(3, 2, seed=1)).save(secret, confidential=True)
    assert main(["merge", str(secret), str(plain), "--out", str(both)]) == 0
    assert [cn.load(path).confidential for path in (secret, plain, both)] == [True, False, True]
    assert sys.platform == "win32" or {stat.S_IMODE(path.stat().st_mode) for path in (secret, both)} == {0o600}


def test_an_old_file_opens_but_is_not_passed_on(tmp_path):
    with pytest.raises(cn.CumulantNetError, match="only 6 rows"):
        cn.load(FIXTURES / "statistics-v2.safetensors").save(tmp_path / "stats")


def test_what_follows_from_safe_files_is_safe(tmp_path):
    parts = [cn.estimate(normal(45, 30, seed=seed), np.arange(45) % 3 + 3 * seed, rank=2) for seed in range(2)]
    cn.merge(parts).save(tmp_path / "stats")
    assert cn.load(tmp_path / "stats").subspace is None


def test_the_command_joins_exposed_components_and_exempts_public_tasks(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := normal(90, 20))
    assert main(["estimate", "x.npy", "--components", "6", "--out", "joined"]) == 0
    stats = cn.load("joined")
    assert 21 < stats.counts.min() < 90 and "joined" in capsys.readouterr().err
    torch.testing.assert_close(stats.by_class().cumulants.cov[0], torch.tensor(np.cov(x.T, bias=True)))
    assert main(["estimate", "x.npy", "--input-order", "4", "--out", "high"]) == 2
    assert main(["estimate", "x.npy", "--input-order", "4", "--out", "high", "--confidential"]) == 0
    assert main(["estimate", "digits", "--input-order", "4", "--rank", "12", "--out", "digits"]) == 0
    assert main(["merge", "digits", "--out", "again"]) == 0
    assert (cn.load("high").confidential, cn.load("again").confidential) == (True, False)
