"""Pickles hold public names alone, so they outlast any move of a private module."""

import importlib
import io
import math
import pickle
import re

import numpy as np
import pytest
import torch
from places import FIXTURES
from torch import nn

import cumulantnet as cn

ROWS = np.random.default_rng(0).normal(size=(60, 3))
MODULES = ["", ".densities", ".estimators", ".machines", ".plots", ".symbols", ".tasks"]


@pytest.mark.parametrize("module", [f"cumulantnet{name}" for name in MODULES])
def test_public_classes_belong_to_the_module_that_exports_them(module):
    exports = importlib.import_module(module)
    found = [getattr(exports, name) for name in exports.__all__]
    assert {each.__module__ for each in found if isinstance(each, type)} <= {module}


def propagated():
    return cn.propagate(cn.mlp([3, 4, 2], seed=0), cn.noisy(ROWS[:2], 0.1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: cn.Cumulants([0.0], [[1.0]]),
        lambda: cn.noisy(ROWS, 0.1),
        lambda: cn.estimate(ROWS, np.arange(60) % 2, order=3, rank=2),
        lambda: cn.Accumulator(3).update(ROWS),
        lambda: cn.Truncation(3, wide=True),
        lambda: nn.Sequential(cn.Quadratic(), cn.Polynomial([1, 2]), cn.Elementwise(torch.sin)),
        lambda: cn.densities.gaussian(cn.Cumulants([0.0], [[1.0]])),
        lambda: cn.AccuracyError("far off"),
        cn.tasks.xor,
        propagated,
    ],
)
def test_a_pickle_names_no_private_module(build):
    original, file = build(), io.BytesIO()
    assert not re.search(rb"cumulantnet\.(runtime|_)", pickle.dumps(original))
    torch.save(original, file)  # by protocol 2, which has no dotted names
    for copy in (pickle.loads(pickle.dumps(original)), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (type(copy), repr(copy)) == (type(original), repr(original))


def test_a_model_that_the_first_release_saved_with_torch_still_loads():
    """Release 0.1.0 wrote the file, and gave this output. Never rewrite it."""
    model = torch.load(FIXTURES / "model-0.1.0.pt", weights_only=False)
    assert [type(layer) for layer in model[1::2]] == [cn.Quadratic, cn.Polynomial, cn.Elementwise]
    point = torch.tensor([0.3, -0.7]).double()
    assert math.isclose(model(point).item(), -0.39697856692432865, rel_tol=1e-12)
    assert math.isclose(cn.propagate(model, cn.noisy(point[None], 1e-4), 2).mean.item(), -0.3969786, rel_tol=1e-5)
