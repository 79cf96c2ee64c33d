"""The onnx package's own cases for each operator: ours is the expected output, or the load is refused."""

import collections
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import cumulantnet as cn


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def single_ended(case, path):
    """For each output, write a file whose input is the case's first real one, and whose others are constants."""
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    given = {info.name: as_array(value) for info, value in zip(graph.input, inputs, strict=False)}
    if not all(isinstance(value, np.ndarray | np.generic) for value in given.values()):
        return
    first = next((info for info in graph.input if given[info.name].dtype in ("f2", "f4", "f8")), None)
    for output, expected in zip(graph.output, outputs, strict=True) if first else ():
        constants = [numpy_helper.from_array(np.asarray(a), name) for name, a in given.items() if name != first.name]
        ours = helper.make_graph(graph.node, case.name, [first], [output], [*graph.initializer, *constants])
        onnx.save(helper.make_model(ours, opset_imports=case.model.opset_import), path)
        yield torch.tensor(given[first.name]), as_array(expected)


def outcome(path, x, expected):
    try:
        model = cn.load_model(path)
    except cn.CumulantNetError as error:
        return f"refused: {error}"
    with torch.no_grad():
        got = model(x.float() if x.dtype == torch.float16 else x).double().numpy()
    tolerance = 1e-3 if expected.dtype.itemsize > 2 and x.dtype != torch.float16 else 2e-2
    same_axes = got.squeeze().shape == expected.squeeze().shape
    agrees = same_axes and np.allclose(got.squeeze(), expected.squeeze().astype(float), tolerance, tolerance / 10, True)
    return "right" if agrees else "wrong"


@pytest.fixture(scope="module")
def cases():
    state = np.random.get_state()
    with warnings.catch_warnings(action="ignore"):
        np.random.seed(0)
        yield [case for case in collect_testcases() if case.model]
    np.random.set_state(state)


def test_no_case_is_wrong_or_crashes(cases, tmp_path):
    found = collections.defaultdict(list)
    for case in cases:
        is_random = "training_dropout" in case.name and "zero_ratio" not in case.name
        for x, expected in () if is_random else single_ended(case, tmp_path / "case.onnx"):
            found[outcome(tmp_path / "case.onnx", x, expected).partition(":")[0]].append(case.name)
    assert found["wrong"] == []
    assert len(found["right"]) > 1000
