import functools
import json
import os
import runpy
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sweep_functions import draw, dying, fatal, fragile, logged, slow_beside_a_failure, threads

from cumulantnet import CumulantNetError, sweep


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def normals(count):
    return np.array([np.random.default_rng(seed).normal() for seed in range(count)])


def calls(folder):
    return len((folder / "calls").read_text().split())


def test_results_are_the_same_for_any_executor(executor):
    settings = {"scale": [1.0, 2.0]}
    results = sweep(draw, settings, 6, executor=executor)
    assert results == sweep(draw, settings, 6, workers=1) == sweep(draw, settings, 6, workers=2)
    assert results.values("value").tolist() == [*normals(6), *2 * normals(6)]
    assert results.values("pair").shape == (12, 2)


def test_summary_has_the_statistics_of_each_setting(executor):
    results = sweep(draw, [{"scale": 1}, {"scale": 3}], 9, executor=executor)
    values = 3 * normals(9)
    sd = np.sqrt(((values - values.mean()) ** 2).sum() / 8)
    expected = {"mean": values.mean(), "sd": sd, "standard_error": sd / 3, "median": np.sort(values)[4]}
    assert results.summary("value")[1] == pytest.approx({"scale": 3, "seeds": 9, "diverged": 0, **expected})
    assert results.where(scale=3).values("value").tolist() == values.tolist()
    for ask, message in [
        (lambda: results.where(scale=2), "no run has the settings"),
        (lambda: results.values("valeu"), "there are pair, value"),
        (lambda: results.summary("pair"), "is an array"),
    ]:
        with pytest.raises(CumulantNetError, match=message):
            ask()


def test_local_workers_have_one_thread_and_the_caller_keeps_its_own(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    (run,) = sweep(threads, [{}], 1).runs
    assert run.result["threads"] == "1" and run.result["process"] != os.getpid()
    assert os.environ["OMP_NUM_THREADS"] == "3"


def test_diverged_seeds_are_stored_and_counted(executor, tmp_path):
    results = sweep(fragile, [{}], 5, store=tmp_path, executor=executor)
    assert [run.diverged for run in results.runs] == [
        "", "DivergenceError: overflow at step 3", "not finite: value", "negative", "",
    ]  # fmt: skip
    (row,) = results.summary("value")
    assert (row["seeds"], row["diverged"], row["mean"]) == (5, 3, pytest.approx((0 + 3 + 4) / 3))
    executor.shutdown()
    assert sweep(fragile, [{}], 5, store=tmp_path, executor=executor) == results


def test_an_interrupted_sweep_resumes_and_repeats_nothing(executor, tmp_path):
    start = functools.partial(sweep, logged, [{"folder": str(tmp_path)}], 8, store=tmp_path / "runs")
    (tmp_path / "stop-4").touch()
    with pytest.raises(RuntimeError, match="stopped") as failure:
        start(executor=executor)
    assert "seed 4" in failure.value.__notes__[0]
    (tmp_path / "stop-4").unlink()
    assert start(executor=executor).values("value").tolist() == normals(8).tolist()
    assert sorted((tmp_path / "calls").read_text().split()) == list("01234567")


def test_a_torn_record_costs_only_its_own_run(executor, tmp_path):
    start = functools.partial(sweep, logged, [{"folder": str(tmp_path)}], 3, store=tmp_path / "runs")
    whole = start(executor=executor)
    (path,) = (tmp_path / "runs").iterdir()
    assert [json.loads(line)["seed"] for line in sorted(path.read_text().split("\n")[1:])] == [0, 1, 2]
    path.write_bytes(path.read_bytes()[:-20])
    assert start(executor=executor) == start(executor=executor) == whole
    assert calls(tmp_path) == 4


def test_runs_with_other_settings_are_not_reused(executor, tmp_path, monkeypatch):
    def value(function, setting):
        return sweep(function, [setting], 1, store=tmp_path, executor=executor).values("value") / normals(1)

    assert value(draw, {}) == 1
    assert value(draw, {"scale": 2}) == 2
    assert value(functools.partial(draw, scale=4), {}) == 4
    assert value(functools.partial(draw, scale=8), {}) == 8
    monkeypatch.setattr(draw, "__defaults__", (16,))
    assert value(draw, {}) == 16


def test_an_edited_function_is_run_again(executor, tmp_path):
    for answer in (1, 2):
        namespace = {"__name__": "prompt"}
        exec(f"def experiment(seed): return {{'value': {answer}}}", namespace)
        assert sweep(namespace["experiment"], [{}], 1, store=tmp_path, executor=executor).values("value") == answer


def test_an_edited_module_is_run_again_unless_only_its_main_block_or_comments_differ(executor, tmp_path):
    def value(head, main="pass"):
        lines = [head, "def experiment(seed): CALLS.append(seed); return {'value': RATES[0] * FACTOR}"]
        (tmp_path / "study.py").write_text("\n".join([*lines, f"if __name__ == '__main__': {main}"]))
        module = runpy.run_path(str(tmp_path / "study.py"), {"CALLS": calls}, "__main__")
        return sweep(module["experiment"], [{}], 1, store=tmp_path / "runs", executor=executor).values("value")

    calls = []
    assert value("RATES, FACTOR = [1], 2") == value("RATES, FACTOR = [1], 2  # why", "seeds = 9") == 2
    assert calls == [0]
    assert value("RATES, FACTOR = [5], 2") == 10
    assert value("RATES, FACTOR = [5], 2", "FACTOR = 3") == 15


def test_the_pool_starts_within_the_limit_of_windows(monkeypatch):
    monkeypatch.setattr("concurrent.futures.process.sys", types.SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    assert sweep(draw, [{}], 1, workers=64).values("value") == normals(1)


def test_a_killed_local_worker_is_reported_and_nothing_is_lost(tmp_path):
    start = functools.partial(sweep, dying, [{"folder": str(tmp_path)}], 8, store=tmp_path / "runs", workers=1)
    with pytest.raises(CumulantNetError, match="a worker died"):
        start()
    assert next((tmp_path / "runs").iterdir()).read_text().count("\n") == 5
    assert start().values("value").tolist() == normals(8).tolist()


@pytest.fixture
def cluster(tmp_path):
    """Makes a Dask cluster on this machine's loopback."""
    distributed = pytest.importorskip("distributed")
    return functools.partial(
        distributed.LocalCluster,
        local_directory=tmp_path,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False, "allowed_failures": 1},
    )


def test_dask_finishes_with_a_worker_killed_midway_and_reports_one_that_always_dies(cluster, tmp_path):
    with (
        # The scheduler may ask the dead worker for a result, and would wait 30 s for it.
        pytest.importorskip("dask.config").set({"distributed.comm.timeouts.connect": "8s"}),
        cluster(n_workers=2, threads_per_worker=1) as workers,
    ):
        settings = [{"folder": str(tmp_path)}]
        results = sweep(dying, settings, 20, store=tmp_path / "runs", scheduler=workers.scheduler_address)
        with pytest.raises(CumulantNetError, match="a worker died"):
            sweep(fatal, [{}], 1, scheduler=workers.scheduler_address)
        # Dask fails to close a cluster while it restarts a worker.
        with workers.get_client() as client:
            client.wait_for_workers(2, timeout=60)
    assert (tmp_path / "killed").exists()
    assert results.values("value").tolist() == normals(20).tolist()


def test_on_dask_a_failure_keeps_the_runs_under_way_and_starts_few_more(cluster, tmp_path):
    settings = [{"folder": str(tmp_path)}]
    with (
        cluster(n_workers=1, threads_per_worker=2, processes=False) as workers,
        workers.get_client() as client,
        pytest.raises(RuntimeError, match="stopped"),
    ):
        sweep(slow_beside_a_failure, settings, 50, store=tmp_path / "runs", executor=client.get_executor())
    stored = {json.loads(line)["seed"] for line in next((tmp_path / "runs").iterdir()).read_text().split("\n")[1:]}
    assert 1 in stored and len(stored) < 10
    assert stored | {0} == {int(path.name.removeprefix("started-")) for path in tmp_path.glob("started-*")}


def test_a_closed_dask_cluster_is_reported(cluster, tmp_path):
    with cluster(n_workers=0, processes=False) as workers:
        client = workers.get_client()
        executor = client.get_executor()

        def close_once_there_is_work():
            while not workers.scheduler.tasks:
                time.sleep(0.01)
            client.close()

        threading.Thread(target=close_once_there_is_work, daemon=True).start()
        for _ in ("closed midway", "closed before"):
            with pytest.raises(CumulantNetError, match=r"cluster .* the finished runs are stored"):
                sweep(draw, [{}], 3, store=tmp_path / "runs", executor=executor)


FORKING = """
import multiprocessing, concurrent.futures, numpy as np, torch, cumulantnet as cn

def product(seed):
    return {"sum": (torch.ones(300, 300) @ torch.ones(300, 300)).sqrt().round().sum().item()}

torch.set_num_threads(2)
samples = np.random.default_rng(0).normal(size=(3000, 4))
expected = product(0)["sum"]
mixture = cn.estimate(samples, components=2)
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    assert cn.sweep(product, [{}], 1, executor=pool).values("sum") == expected
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    assert torch.allclose(cn.estimate(samples, components=2, executor=pool).cumulants.mean, mixture.cumulants.mean)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there do pools fork by default")
def test_a_forking_pool_works_after_the_parent_has_run_threads():
    subprocess.run([sys.executable, "-c", FORKING], env=os.environ | {"OMP_NUM_THREADS": "2"}, timeout=300, check=True)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((draw, [{}], 0), {}, "at least one seed"),
        ((draw, [{}], [1, 1]), {}, "no seed twice"),
        ((draw, [{}], 1.5), {}, "whole numbers"),
        ((draw, [], 1), {}, "no settings"),
        ((draw, [{}, {}], 1), {}, "listed twice"),
        ((draw, [{"scale": 1}, {"scale": 1.0}], 1), {}, "listed twice"),
        ((draw, {"scale": 2}, 1), {}, "list of values"),
        ((draw, [{"size": 2}], 1), {}, "size"),
        ((draw, [{"scale": object()}], 1), {}, "only numbers"),
        ((draw, [{}], 1), {"workers": 0}, "at least 1"),
        ((draw, [{}], 1), {"workers": 1, "scheduler": "unused"}, "only one of"),
        ((draw, [{}], 1), {"store": __file__}, "cannot store"),
        ((lambda seed: {}, [{}], 1), {}, "top of a module"),
        ((lambda seed: {}, [{}], 1), {"store": __file__}, "module-level"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(CumulantNetError, match=message):
        sweep(*arguments, **options)
