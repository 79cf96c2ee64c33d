"""Time and peak memory of estimation: a stream at two lengths, and MNIST if its folder is given.

Each row runs in a fresh process, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import cumulantnet as cn

BATCH = 1000
MNIST_SETTINGS = [{"order": 2}, {"order": 4, "rank": 50}, {"rank": 50, "components": 8}, {"order": 4}]


def stream(count, width=30, classes=10):
    generator = np.random.default_rng(0)
    for _ in range(count // BATCH):
        yield generator.exponential(size=(BATCH, width)), generator.integers(classes, size=BATCH)


def measure(name, samples, labels, options):
    estimate = cn.estimate  # loads torch, which is not part of the time
    start, start_cpu = time.perf_counter(), time.process_time()
    try:
        estimate(samples, labels, **options)
        refusal = ""
    except cn.CumulantNetError as error:
        refusal = f"\n    refused: {error}"
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    settings = ", ".join(f"{key}={value}" for key, value in options.items())
    return f"{name:24}{settings:24}{seconds:7.2f} s{cpu_seconds:7.2f} s of CPU{peak / 1e6:7.0f} MB{refusal}"


def stream_row(count):
    return measure(f"stream of {count:,}", stream(count), None, {"order": 4})


def mnist_row(folder, options):
    return measure("MNIST", *cn.tasks.mnist(folder).train, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000, help="length of the shorter stream")
    parser.add_argument("--data-dir", help="folder of the MNIST files")
    arguments = parser.parse_args()
    rows = [(stream_row, arguments.samples), (stream_row, 10 * arguments.samples)]
    if arguments.data_dir:
        rows += [(mnist_row, arguments.data_dir, options) for options in MNIST_SETTINGS]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for row in rows:
            print(pool.submit(*row).result(), flush=True)


if __name__ == "__main__":
    main()
