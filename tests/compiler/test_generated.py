"""Generated modules: shipped, cached, and written for a user's own script."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from finite_oracle import assert_close, cumulants_of, random_distribution
from torch import nn

import cumulantnet as cn
from cumulantnet import generated
from cumulantnet._base.family import polynomial_family
from cumulantnet._base.spec import KernelSpec
from cumulantnet._support.numba_executor import thread_limit
from cumulantnet.cli import main
from cumulantnet.runtime.backends.kernels import kernel_module

SPEC = KernelSpec(polynomial_family([1, 2]), 2, 2)
USE_A_KERNEL = (
    "import cumulantnet as cn, sys;"
    "model = cn.mlp([1, 1], seed=0).append(cn.Polynomial([0, 1, 2]));"
    "out = cn.propagate(model, cn.Cumulants([1.], [[1.]]), backend='torch');"
    "print(out.cov.item(), 'cumulantnet.codegen' in sys.modules)"
)


def python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def written(tmp_path, backend, *options):
    path = tmp_path / f"kernel_{backend}.py"
    assert main(["generate", "--backend", backend, "--out", str(path), *options]) == 0
    return imported(path)


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def layer_and_input(order, batch=(2, 1)):
    points, probabilities = random_distribution(0, 2, batch)
    linear = cn.mlp([2, 3], seed=0, dtype=torch.float64)[0]
    return linear, points, probabilities, [x.requires_grad_() for x in cumulants_of(points, probabilities, order)]


def arrays(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_shipped_kernels_regenerate_byte_for_byte(hash_seed, tmp_path):
    code = "from cumulantnet.codegen.shipped import *\n"
    code += f"for name, text in shipped_sources().items(): write_atomically(Path({str(tmp_path)!r}) / name, text)"
    assert python(code, PYTHONHASHSEED=hash_seed).wait() == 0
    shipped = {path.name: path.read_bytes() for path in Path(generated.__file__).parent.glob("[a-z]*.py")}
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == shipped


def test_written_modules_match_the_oracle_and_each_other(tmp_path):
    options = ("--truncation", "3", "--input-order", "6", "--activation", "z + lambda*z^2")
    in_torch, in_numba = (written(tmp_path, backend, *options) for backend in ("torch", "numba"))
    linear, points, probabilities, x = layer_and_input(6)
    z = linear(points)
    expected = cumulants_of(z + 0.3 * z**2, probabilities, 3)
    found = in_torch.layer(linear.weight, linear.bias, x, (0.3,))
    assert_close(found, expected)
    inputs = (*arrays(linear.parameters()), arrays(x), (0.3,))
    assert_close(map(torch.from_numpy, in_numba.layer(*inputs)), expected)

    seeds = [torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0)) for y in found]
    d_weight, d_bias, d_x = in_numba.layer_adjoint(*inputs, arrays(seeds))
    by_torch = torch.autograd.grad(found, [*linear.parameters(), *x], seeds)
    assert_close(map(torch.from_numpy, (d_weight, d_bias)), by_torch[:2])
    # Only a symmetric change of a cumulant means anything, so compare along one.
    direction = cumulants_of(*random_distribution(1, 2, (2, 1)), 6)
    along = [[(torch.as_tensor(d) * v).sum() for d, v in zip(ds, direction, strict=True)] for ds in (d_x, by_torch[2:])]
    assert_close(*along)


@pytest.mark.parametrize(("name", "activation"), [("leaky_relu(0.2)", nn.LeakyReLU(0.2)), ("general", nn.Tanh())])
def test_written_general_modules_match_the_runtime(name, activation, tmp_path):
    in_torch, in_numba = (written(tmp_path, b, "--truncation", "2", "--activation", name) for b in ("torch", "numba"))
    linear, _, _, x = layer_and_input(2)
    expected = list(cn.propagate(nn.Sequential(linear, activation), cn.Cumulants(*x), backend="torch"))
    gradient = torch.autograd.grad(sum(y.sum() for y in expected), list(linear.parameters()))
    found = in_torch.layer(linear.weight, linear.bias, x, (torch.tanh,) if name == "general" else ())
    assert_close(
        [*found, *torch.autograd.grad(sum(y.sum() for y in found), list(linear.parameters()))],
        [*expected, *gradient],
        1e-3,
    )
    inputs = (*arrays(linear.parameters()), arrays(x), (np.tanh,) if name == "general" else ())
    found = [*in_numba.layer(*inputs), *in_numba.layer_adjoint(*inputs, [np.ones(y.shape) for y in expected])[:2]]
    assert_close(map(torch.from_numpy, found), [*expected, *gradient], 1e-3)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_named_functions_are_torchs(backend):
    import math

    from cumulantnet._base.named_activations import function_source

    z = torch.linspace(-30, 30, 121, dtype=torch.float64)
    modules = {"relu": nn.ReLU(), "leaky_relu": nn.LeakyReLU(), "gelu": nn.GELU(), "silu": nn.SiLU(), "tanh": nn.Tanh()}
    for name, module in (modules | {"sigmoid": nn.Sigmoid(), "softplus": nn.Softplus(), "elu": nn.ELU()}).items():
        scope = {"torch": torch, "np": np, "math": math, "z": z if backend == "torch" else z.numpy()}
        assert_close([torch.as_tensor(eval(function_source(name, (), backend), scope)(scope["z"]))], [module(z)])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_wrong_shapes_are_refused_at_the_door(backend):
    layer = importlib.import_module(f"cumulantnet.generated.quadratic_2_to_2_{backend}").layer
    ones = torch.ones if backend == "torch" else np.ones
    for bias, cumulants in [(1, [(2,), (2, 2)]), (3, [(2,), (1, 1)]), (3, [(4, 2), (2, 2)]), (3, [(2,)])]:
        with pytest.raises(ValueError, match=r"shape|orders"):
            layer(ones((3, 2)), ones((bias,)), [ones(shape) for shape in cumulants], (0.5,))


def test_thread_limits_are_obeyed(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert thread_limit() == 1


def test_concurrent_processes_share_the_cache(tmp_path):
    racing = [python(USE_A_KERNEL, CUMULANTNET_CACHE=str(tmp_path)) for _ in range(3)]
    (value,) = {process.communicate()[0].split()[0] for process in racing}
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1
    assert python(USE_A_KERNEL, CUMULANTNET_CACHE=str(tmp_path)).communicate()[0].split() == [value, "False"]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"\xff\0", lambda b: b.replace(b"2 * c2", b"3 * c2")],
)
def test_a_damaged_kernel_is_written_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("CUMULANTNET_CACHE", str(tmp_path))
    kernel_module.__wrapped__(SPEC, "torch")
    (path,) = tmp_path.rglob("*.py")
    whole = path.read_bytes()
    assert damage(whole) != whole
    path.write_bytes(damage(whole))
    assert [part.indices for part in kernel_module.__wrapped__(SPEC, "torch").KERNEL.slices] == ["r", "rs"]
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    # A file in the folder's place stops root too, which permissions would not.
    (tmp_path / "taken").touch()
    monkeypatch.setenv("CUMULANTNET_CACHE", str(tmp_path / "taken" / "cache"))
    kernel = kernel_module.__wrapped__(KernelSpec(polynomial_family([5]), 1, 1), "numba")
    (mean,) = kernel.layer(np.eye(1), np.zeros(1), [np.array([2.0])], (3.0,))
    assert mean == 96


def test_loops_for_a_processor_without_wide_vectors(tmp_path):
    code = (
        "import numpy as np; from cumulantnet.generated.quadratic_1_to_1_numba import layer;"
        "from cumulantnet._support.numba_lanes import HAS_AVX512;"
        "w, x = np.random.default_rng(0).standard_normal((2, 21, 21)); z = x @ w.T + 1;"
        "print(HAS_AVX512, np.allclose(layer(w, np.ones(21), [x], (0.5,))[0], z + z * z / 2, 1e-12, 1e-12));"
        "from cumulantnet._support import numba_executor, numba_products, numba_series;"
        "run, (s, out) = numba_executor.Executor(w.dtype), np.empty((2, 1, 21, 21));"
        "numba_products.multiply(run, s, w[None], w.T[None], symmetric=True);"
        "numba_series.series(run, out, s, np.ones((1, 21)), x[None, None, :2], (1, 1));"
        "print(np.allclose(out[0], sum(np.outer(x[j], x[j]) * (w @ w.T) ** (j + 1) for j in (0, 1))))"
    )
    process = python(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert process.communicate()[0].split() == ["False", "True", "True"]
