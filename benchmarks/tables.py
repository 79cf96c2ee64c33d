"""The classifier on tables with 0/1 columns, beside logistic regression: `python -m benchmarks.tables [SEED ...]`."""

import contextlib
import io
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cumulantnet as cn
from cumulantnet.cli import main as command
from cumulantnet.estimators import CumulantClassifier

Table = tuple[NDArray[np.float64], NDArray[Any]]
Maker = Callable[[Generator, int, int], Table]

SITES, ROWS_A_SITE, HELD_OUT_A_SITE, COMPONENTS = 3, 1000, 4000, 3
TRAIN = "--objective cross-entropy --activation relu --depth 2 --width 64 --steps 500 --lr 1e-2 --schedule one-cycle"


def _labelled(random: Generator, columns: list[Any], *logits: NDArray[np.float64]) -> Table:
    """`logits` are those of the classes after the first."""
    scores = np.column_stack([np.zeros_like(logits[0]), *logits])
    return np.column_stack(columns).astype(float), (scores + random.gumbel(size=scores.shape)).argmax(1)


def credit(random: Generator, count: int, site: int) -> Table:
    """Skewed amounts, a count, an amount that is mostly zero, and two one-hot groups."""
    income, late = random.lognormal(10 + 0.2 * site, 0.7, count), random.poisson(0.4, count)
    loan, age = income * random.lognormal(-1, 0.8, count), random.uniform(20, 70, count)
    savings = (random.random(count) < 0.3) * random.lognormal(8, 1.2, count)
    home, purpose = random.choice(3, count, p=[0.5, 0.4, 0.1]), random.choice(6, count)
    logit = -1.6 + 0.8 * np.log(loan / income) + 0.7 * late - 0.9 * (savings > 0) + 0.7 * (home == 2) - 0.01 * age
    columns = [income, loan, age, late, savings, np.eye(3)[home], np.eye(6)[purpose]]
    return _labelled(random, columns, logit + 0.3 * (purpose % 3) + 0.5)


def symptoms(random: Generator, count: int, site: int) -> Table:
    """Twenty-four correlated flags, common and rare, and three classes."""
    fixed = np.random.default_rng(1)
    loadings, effects = fixed.normal(0, 0.6, (3, 24)), fixed.normal(0, 0.7, (2, 24))
    hidden = (random.normal(size=(count, 3)) + 0.3 * site) @ loadings + random.normal(size=(count, 24))
    flags = hidden > np.linspace(-0.5, 3, 24)
    return _labelled(random, [flags], *(effects @ (flags - 0.2).T))


def fraud(random: Generator, count: int, site: int) -> Table:
    """One row in twenty is positive. Rare flags have strong effects, and the amounts a heavy tail."""
    flags, amount = random.random((count, 6)) < [0.01, 0.02, 0.03, 0.05, 0.2, 0.5], random.lognormal(3, 1.5, count)
    hour, channel = random.integers(24, size=count), (random.choice(2, count) + site) % 4
    logit = -5.2 + flags @ [3.5, 2.5, 2, 1.5, 0.5, 0] + 0.35 * np.log(amount) + 0.8 * (hour < 5) + 0.3 * channel
    return _labelled(random, [amount, hour, flags, np.eye(4)[channel]], logit)


def survey(random: Generator, count: int, site: int) -> Table:
    """Wide: answers from 1 to 5, and forty one-hot levels of very unlike frequency."""
    fixed, mood = np.random.default_rng(2), random.normal(0.2 * site, 1, (count, 1))
    answers = (3 + 0.8 * mood + random.normal(size=(count, 6))).round().clip(1, 5)
    shares = 1 / np.arange(1, 21)
    levels = np.hstack([np.eye(20)[random.choice(20, count, p=shares / shares.sum())] for _ in range(2)])
    return _labelled(
        random, [answers, levels], (answers - 3) @ fixed.normal(0.1, 0.3, 6) + levels @ fixed.normal(0, 0.7, 40)
    )


def laboratory(random: Generator, count: int, site: int) -> Table:
    """Nearly separable. Missing readings are imputed by one value and flagged."""
    readings, missing = random.gamma(3, 1, (count, 5)), random.random((count, 5)) < 0.1 + 0.05 * site
    treated = random.random(count) < 0.4
    logit = (readings - 3) @ [1.5, -1.2, 0.8, 0.5, 0] - 2.5 * treated + 1.5 * missing[:, 0]
    return _labelled(random, [np.where(missing, 3, readings) * [1, 100, 0.01, 5, 1], missing, treated], logit)


def rings(random: Generator, count: int, site: int) -> Table:
    """A curved boundary beside flags."""
    plane, flags = random.normal(size=(count, 2)), random.random((count, 4)) < [0.5, 0.3, 0.1, 0.2 + 0.2 * site]
    return _labelled(random, [plane, flags], 6 * (np.hypot(*plane.T) - 1.1) + flags @ [1, -1, 0.5, 0])


def waves(random: Generator, count: int, site: int) -> Table:
    """A boundary that the classes' means and covariances do not show, beside a one-hot group."""
    plane, level = random.uniform(-3, 3, (count, 2)), (random.choice(3, count) + site) % 4
    return _labelled(random, [plane, np.eye(4)[level]], 3 * (2 * np.sin(1.5 * plane[:, 0]) - plane[:, 1]) + level / 2)


def switches(random: Generator, count: int, site: int) -> Table:
    """Flags that interact, with each other and with a measurement."""
    flags, level = random.random((count, 6)) < 0.4 + 0.1 * site, random.normal(size=count)
    return _labelled(random, [level, flags], 4 * (flags[:, 0] ^ flags[:, 1]) - 2 + 3 * level * (flags[:, 2] - 0.5))


TABLES: list[Maker] = [credit, symptoms, fraud, survey, laboratory, rings, waves, switches]


def sites_of(table: Maker, rows: int, seed: int) -> tuple[list[Table], Table]:
    """Each site's rows, and held-out ones of them all."""
    random = np.random.default_rng(seed)
    sites = [table(random, rows, site) for site in range(SITES)]
    return sites, _pooled([table(random, HELD_OUT_A_SITE, site) for site in range(SITES)])


def _pooled(sites: list[Table]) -> Table:
    samples, labels = map(np.concatenate, zip(*sites, strict=True))
    return samples, labels


def _trained(source: Path, held: NDArray[np.float64], options: str) -> NDArray[np.float64]:
    out = source.with_name("net.safetensors")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = command(["train", str(source), *f"{TRAIN} {options}".split(), "--out", str(out)])
    if status:
        raise SystemExit(errors.getvalue())
    model = cn.load_model(out).double()
    return np.asarray(model(torch.from_numpy(held)).detach().softmax(1))


def measure(table: Maker, seed: int, folder: Path) -> None:
    """Prints logistic regression's held-out log loss, and what each way of training adds to it."""
    sites, (held, truth) = sites_of(table, ROWS_A_SITE, seed)
    samples, labels = _pooled(sites)
    logistic = make_pipeline(StandardScaler(), LogisticRegression()).fit(samples, labels)
    stepwise = CumulantClassifier(random_state=seed)
    for rows in sites:
        stepwise.partial_fit(*rows)
    np.savez(folder / "rows.npz", samples=samples, labels=labels)
    merged = cn.merge([cn.estimate(*rows, components=COMPONENTS) for rows in sites])
    merged.save(folder / "merged.safetensors", confidential=True)
    chances = {
        "fit": CumulantClassifier(random_state=seed).fit(samples, labels).predict_proba(held),
        "partial_fit": stepwise.predict_proba(held),
        "train on rows": _trained(
            folder / "rows.npz", held, f"--label labels --test-share 0 --components {COMPONENTS}"
        ),
        "train on merged sites": _trained(folder / "merged.safetensors", held, ""),
    }
    least = log_loss(truth, logistic.predict_proba(held))
    found = "; ".join(f"{name} {log_loss(truth, own) - least:+.3f}" for name, own in chances.items())
    print(f"{table.__name__}, seed {seed}: logistic {least:.3f}; {found}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for seed in map(int, sys.argv[1:] or [0]):
            for table in TABLES:
                measure(table, seed, Path(folder))


if __name__ == "__main__":
    main()
