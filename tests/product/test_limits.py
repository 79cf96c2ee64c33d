"""Each row of docs/limits.md, tried just past its limit."""

import contextlib
import functools
import gzip
import io
import re
import resource
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import densities, machines, plots, tasks
from cumulantnet.cli import main
from cumulantnet.runtime.base import memory
from cumulantnet.runtime.io.data_files import read_dataset

MORE_MEMORY, CPU_SECONDS = 10**9, 20
PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text("utf-8").partition("\n## ")[0]
LIMITS = dict(re.findall(r"^\| (?!Size \||---|\*\*)(.+?) \| (.+?) \|", PAGE.replace("`", ""), re.MULTILINE))

SAMPLES, LABELS = np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) % 2


def network(activation=None, widths=(2, 3, 3, 1)):
    return cn.mlp(widths, activation or cn.Quadratic(0.5), seed=0)


def gaussian(width=2):
    return cn.Cumulants(torch.zeros(width), torch.eye(width))


def of_order(order):
    return cn.estimate(SAMPLES, order=order).cumulants


def read(content):
    Path("data").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_dataset("data")


def command(line):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        if main(line.split()) == 2:
            raise cn.CumulantNetError(printed.getvalue())


def nested(depth):
    return functools.reduce(lambda inner, _: nn.Sequential(inner), range(depth), nn.Linear(2, 1))


def experiment(seed):
    return {}


# A row of the page -> a word that the refusal must hold, and a call that takes the size.
CASES = {
    "Columns of a table": ("columns", lambda n: read("1," * (n - 1) + "1\n")),
    "Characters in a line": ("line", lambda n: read("1" * n)),
    "Characters in a cell": ("cell", lambda n: read("1,2\n3," + "x" * n)),
    "Bytes of an npy file's list of fields": (
        "fields",
        lambda n: read(b"\x93NUMPY\2\0" + n.to_bytes(4, "little") + b" " * n),
    ),
    "A table, npz or IDX file, unpacked": ("content", lambda _: read(gzip.compress(bytes(2**20), 1) * 10_000)),
    "order of statistics": ("order", lambda n: cn.estimate(SAMPLES, order=n)),
    "components of estimate": ("components", lambda n: cn.estimate(SAMPLES, components=n)),
    "rank": ("rank", lambda _: cn.estimate(SAMPLES, rank=3)),
    "Inputs and classes, at a given order": ("order 4", lambda _: cn.estimate(np.zeros((3, 300)), order=4)),
    "count of sample": ("samples", lambda _: tasks.xor().sample(10**7)),
    "count of Statistics, and counts of merge": ("count", lambda n: cn.Statistics(of_order(2), [1], [[0]], count=n)),
    "Parts of merge": ("parts", lambda n: cn.merge([tasks.xor().components] * n)),
    "Length of widths in mlp": ("widths", lambda n: cn.mlp([2] * n)),
    "--depth of train": ("--depth", lambda n: command(f"train xor --depth {n}")),
    "A layer's width": ("layers", lambda _: cn.mlp([5000, 5000])),
    "Nested layers in save_model": ("nesting", lambda n: cn.save_model(nested(n), "model")),
    "Degree of a Polynomial that is propagated": (
        "degree",
        lambda n: cn.propagate(network(cn.Polynomial([0.1] * (n + 1))), gaussian()),
    ),
    "degree of relu_polynomial": ("degree", lambda n: cn.relu_polynomial(n)),
    "Characters of an activation's text": ("characters", lambda n: cn.derive(1, "z+z" + "+z" * (n // 2 - 1))),
    "Degree of an activation's text": ("degree", lambda n: cn.derive(1, f"z^{n - 1} * z")),
    "Nested brackets in an activation's text": ("nested", lambda n: cn.derive(1, "(" * n + "z" + ")" * n)),
    "Terms of an activation's text, multiplied out": ("terms", lambda _: cn.derive(1, "(a + b + c + d + z)^6")),
    "truncation for a polynomial": ("order", lambda n: cn.propagate(network(), gaussian(), n)),
    "truncation for other activations": ("order", lambda n: cn.propagate(network(nn.ReLU()), gaussian(), n)),
    "Input order of other activations": ("order", lambda n: cn.propagate(network(nn.ReLU()), of_order(n))),
    'Order that truncation="exact" needs': (
        "exact",
        lambda _: cn.propagate(network(widths=[2] * 5), gaussian(), "exact"),
    ),
    "Terms of one order in a kernel": ("terms", lambda _: cn.propagate(network(), of_order(10), 6)),
    "components of Truncation": ("components", lambda n: cn.Truncation(2, components=n)),
    "budget of Truncation": ("budget", lambda n: cn.Truncation(2, budget=n)),
    "max_samples of predict": ("max_samples", lambda n: cn.predict(network(), gaussian(), max_samples=n)),
    "Inputs for Shapley effects": ("Shapley", lambda n: cn.sensitivity(nn.Linear(n, 1), gaussian(n)).shapley),
    "max_samples of sensitivity": ("max_samples", lambda n: cn.sensitivity(network(), gaussian(), max_samples=n)),
    "levels of a prediction's quantile": (
        "levels",
        lambda n: cn.predict(nn.Linear(2, 1), gaussian()).quantile(np.linspace(0, 1, n)),
    ),
    "count of compare": ("count", lambda n: cn.compare(network(), gaussian(), count=n)),
    "steps": ("steps", lambda n: cn.fit(network(), tasks.xor().components, n)),
    "batch_size": (
        "batch_size",
        lambda _: cn.fit(network(), tasks.xor().components, method="draws", batch_size=10**7),
    ),
    "Snapshots": ("snapshot_every", lambda _: cn.fit(network(), tasks.xor().components, 10**6, snapshot_every=1)),
    "order of derive": ("order", lambda n: cn.derive(n)),
    "budget of derive": ("budget", lambda n: cn.derive(2, "relu", budget=n)),
    "depth of derive": ("depth", lambda n: cn.derive(1, depth=n)),
    "Diagrams that are drawn": ("diagrams", lambda n: cn.derive(1)._drawn(cn.derive(1).diagrams[:1] * n)),
    "Terms that are written out": ("terms", lambda _: cn.derive(12, input_order=2).text(all_terms=True)),
    "order of decompose": ("order", lambda n: cn.decompose(network(), gaussian(), order=n)),
    "draws of decompose": ("draws", lambda n: cn.decompose(network(), gaussian(), draws=n)),
    "Backward passes of decompose": (
        "passes",
        lambda _: cn.decompose(network(widths=[3, 2, 1400]), gaussian(3), order=6),
    ),
    "order of explain": ("order", lambda n: cn.explain(network(), SAMPLES, LABELS, order=n)),
    "order of ensemble": ("order", lambda n: cn.ensemble(network(), SAMPLES, order=n)),
    "order for ntk": ("tangent kernel", lambda n: cn.ensemble(network(), SAMPLES, order=n).ntk),
    "order for ntk_cov": ("covariance", lambda n: cn.ensemble(network(), SAMPLES, order=n).ntk_cov),
    "Inputs of an ensemble's cumulant": (
        "inputs",
        lambda _: cn.ensemble(network(), np.ones((500, 2)), order=1).cumulant(2),
    ),
    "order of derive_ensemble": ("order", lambda n: cn.derive_ensemble(1, n)),
    "depth of a flow": ("depth", lambda n: cn.flow(2, n)),
    "order of couplings": ("order", lambda n: cn.flow(2).couplings(n)),
    "Settings times seeds": ("seeds", lambda n: cn.sweep(experiment, [{}], n)),
    "workers": ("workers", lambda n: cn.sweep(experiment, [{}], 1, workers=n)),
    "--seeds of reproduce": ("--seeds", lambda n: command(f"reproduce xor --seeds {n} --out results")),
    "bins": ("bins", lambda n: densities.relative_kl(SAMPLES[:, 0], densities.gaussian(gaussian(1)), bins=n)),
    "rows times columns of panels": ("rows", lambda n: plots.panels(n, 1)),
    "units for exact fractions and simulate": ("K", lambda n: machines.correlations("parity", n)),
    "units for distribution, Eq. 4 or a decoder of your own": ("K", lambda n: machines.distribution("parity", n)),
    "units with load=": ("K", lambda n: machines.correlations("and", n, load=1)),
    "units for gamma_form, large_k_limit and capacity": ("K", lambda n: machines.capacity("parity", n)),
    "points": ("points", lambda n: machines.correlations("and", 3, Q=1, points=n)),
    "Size of the patterns of simulate": ("units", lambda n: machines.simulate("and", 10, (n + 1000) / 1000**2)),
    "runs of simulate": ("runs", lambda n: machines.simulate("and", 3, 1, runs=n)),
    "epochs of simulate": ("epochs", lambda n: machines.simulate("and", 3, 1, epochs=n)),
    "loads of simulate": ("loads", lambda n: machines.simulate("and", 3, [1] * n)),
}


@pytest.fixture
def capped(tmp_path, monkeypatch):
    """A limit that is missing fails its test, and does not take the machine with it."""

    def stop(*_):
        pytest.fail(f"no refusal within {CPU_SECONDS} CPU seconds")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "available_memory", lambda: 10**8)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().vms + MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    handler = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, handler)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def test_the_page_and_the_cases_list_the_same_limits():
    assert list(LIMITS) == list(CASES)


@pytest.mark.parametrize("row", CASES)
def test_just_past_a_limit_comes_a_refusal_that_names_it(capped, row):
    (word, call), limit = CASES[row], LIMITS[row].replace(",", "")
    with pytest.raises(cn.CumulantNetError, match=word) as refusal:
        call(int(limit) + 1 if limit.isdigit() else None)
    assert re.search(rf"\b{limit.removeprefix('the ')}\b", re.sub(r"(?<=\d),(?=\d)", "", str(refusal.value)))
