"""CPU time and peak memory of each reader at a usual size and at ten times that: `python -m benchmarks.readers`.

Each file is read in a process of its own, under a cap on memory and on time.
"""

import gzip
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cumulantnet.runtime.io.data_files import read_dataset
from cumulantnet.runtime.io.dataset import Reading

MEMORY_CAP, SECONDS_CAP = 3 * 10**9, 120
ROWS, COLUMNS = 20_000, 20


def numbers(rows: int, columns: int = COLUMNS) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(rows, columns)).round(4)


def body(rows: int, columns: int = COLUMNS, classes: int = 3) -> str:
    block = [",".join(map(str, row)) for row in numbers(min(rows, 100), columns).tolist()]
    return "".join(f"{block[row % len(block)]},Bär{row % classes}\n" for row in range(rows))


def table(rows: int, columns: int = COLUMNS, classes: int = 3) -> str:
    return ",".join([*(f"x{index}" for index in range(columns)), "label"]) + "\n" + body(rows, columns, classes)


def arff(rows: int) -> str:
    attributes = "".join(f"@attribute x{index} real\n" for index in range(COLUMNS))
    return f"@relation r\n{attributes}@attribute class {{Bär0,Bär1,Bär2}}\n@data\n{body(rows)}"


def idx(count: int) -> bytes:
    return b"\0\0\x08\x03" + np.array([count, 28, 28], ">u4").tobytes() + bytes(count * 784)


# Each writes its file at a multiple of the usual size.
WRITERS: dict[str, Callable[[Path, int], object]] = {
    "CSV, 20,000 x 20": lambda path, n: path.write_text(table(n * ROWS), "utf-8"),
    "the same in cp1252, with decimal commas": lambda path, n: path.write_text(
        table(n * ROWS).replace(",", ";").replace(".", ","), "cp1252"
    ),
    "the same, gzipped": lambda path, n: path.write_bytes(gzip.compress(table(n * ROWS).encode(), 1)),
    "CSV, 20 x 20,000 columns": lambda path, n: path.write_text(table(20, n * ROWS), "utf-8"),
    "CSV, 5,000 classes": lambda path, n: path.write_text(table(n * ROWS, 2, n * 5000), "utf-8"),
    "ARFF, 20,000 x 20": lambda path, n: path.write_text(arff(n * ROWS), "utf-8"),
    "npy, 200,000 x 20": lambda path, n: np.save(path.open("wb"), numbers(10 * n * ROWS)),
    "npy, 600 fields": lambda path, n: np.save(path.open("wb"), np.rec.fromarrays(numbers(n * 600, 200))),
    "npz, 200,000 x 20": lambda path, n: np.savez(
        path.open("wb"), x=numbers(10 * n * ROWS), y=np.arange(10 * n * ROWS) % 3
    ),
    "IDX, 60,000 images": lambda path, n: path.write_bytes(idx(n * 60_000)),
}


def measure(path: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP, SECONDS_CAP))
    start = time.process_time()
    read_dataset(path, Reading())
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(f"{time.process_time() - start:.2f} s, {int(peak.split()[1]) / 1000:.0f} MB", end="")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            figures = []
            for factor in (1, 10):
                write(path := Path(folder, "file"), factor)
                command = [sys.executable, "-m", "benchmarks.readers", str(path)]
                figures.append(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
