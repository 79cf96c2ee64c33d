"""Whole commands, from an empty and from a filled cache: `python -m benchmarks.cold_start`."""

import os
import subprocess
import sys
import tempfile
import time

FIRST_RESULT = """
import torch, cumulantnet as cn
model, x = cn.mlp([16] * 5 + [2], torch.nn.ReLU(), seed=0), cn.Cumulants(torch.zeros(16), torch.eye(16))
print(cn.propagate(model, x, 2).mean, cn.propagate(model, x, cn.Truncation(3, wide=True)).mean)
"""


def seconds(arguments: list[str], cache: str) -> float:
    environment = os.environ | {"CUMULANTNET_CACHE": cache, "NUMBA_CACHE_DIR": cache}
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    train = ["-m", "cumulantnet", "train", "xor"]
    warm = {
        "train xor, warm": train,
        "import torch, numba": ["-c", "import torch, numba"],
        "--help": ["-m", "cumulantnet", "--help"],
        "derive --order 2": ["-m", "cumulantnet", "derive", "--order", "2"],
    }
    with tempfile.TemporaryDirectory() as cache:
        print(f"{'ReLU, empty cache':24} {seconds(['-c', FIRST_RESULT], cache):5.1f} s")
        print(f"{'train xor, empty cache':24} {seconds(train, cache):5.1f} s")
        for name, arguments in warm.items():
            print(f"{name:24} {min(seconds(arguments, cache) for _ in range(3)):5.1f} s")


if __name__ == "__main__":
    main()
