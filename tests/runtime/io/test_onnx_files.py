"""ONNX files, against onnxruntime."""

import copy
import json
import math
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from places import ROOT

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.runtime.frontend.network import read_network
from cumulantnet.runtime.io.onnx_files.operators import OPERATORS

NETWORKS = (
    sorted(Path(os.environ["CUMULANTNET_NETWORKS"]).glob("*.onnx")) if "CUMULANTNET_NETWORKS" in os.environ else []
)
IMAGE, ROW, STEPS = (1, 4, 5, 6), (1, 6), (1, 3, 2)


def weights(*shape):
    return np.random.default_rng(sum(shape)).normal(0, 0.5, shape).astype(np.float32)


def reals(*values):
    return np.float32(values)


def written(path, shape, steps, opset=17):
    """Each step is (operator, further operands, attributes) on the last result. "x" is the input, "" is left out."""
    nodes, tensors, last = [], [], "x"
    for number, (operator, operands, attributes) in enumerate(steps):
        names = [item if isinstance(item, str) else f"c.{number}.{k}" for k, item in enumerate(operands)]
        tensors += [
            numpy_helper.from_array(np.asarray(a), n) for a, n in zip(operands, names, strict=True) if a is not n
        ]
        outputs = [f"y{number}", *(["other"] if operator == "Split" else [])]
        nodes.append(helper.make_node(operator, names if "." in attributes else [last, *names], outputs))
        nodes[-1].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items() if pair[0] != ".")
        last = outputs[0]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, size)] for name, size in (("x", shape), (last, []))]
    graph = helper.make_graph(nodes, "test", *ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return path


def step(operator, *operands, **attributes):
    return operator, operands, attributes


def fresh(operator, *operands, **attributes):
    """A step that names all its operands."""
    return operator, operands, attributes | {".": None}


def assert_agrees(path, draw=torch.randn):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, model = onnxruntime.InferenceSession(path, options), cn.load_model(path)
    (given,) = session.get_inputs()
    batch = given.shape[0] if isinstance(given.shape[0], int) else 1
    samples = draw(3, *model.input_shape, generator=torch.Generator().manual_seed(0))
    expected = np.stack([session.run(None, {given.name: np.stack([x] * batch)})[0][0] for x in samples.numpy()])
    with torch.no_grad():
        for count in (3, 1, 0):
            np.testing.assert_allclose(model(samples[:count]), expected[:count], atol=1e-4, rtol=0)
        rows = samples.flatten(1)
        for operation in read_network(model, rows.shape[1]):
            rows = operation(rows)
    np.testing.assert_allclose(rows.reshape(expected.shape), expected, atol=1e-4, rtol=1e-4)
    return model


def recurrent(operator, gates, sides=1, **attributes):
    tensors = weights(sides, 4 * gates, 2), weights(sides, 4 * gates, 4), weights(sides, 8 * gates)
    time_first = step("Transpose", perm=[1, 0, 2])
    return STEPS, [
        time_first,
        step(operator, *tensors, hidden_size=4, **attributes),
        step("Transpose", perm=[2, 0, 1, 3]),
    ]


PLAIN = "Neg Exp Abs Sign Erf Sin Cos Sinh Cosh Atan Asinh Tanh Sigmoid Relu Softplus Softsign HardSwish Selu Identity"
CHANNELS = weights(4), weights(4) + 1
CASES = {
    **{name: (ROW, [step(name)]) for name in [*PLAIN.split(), "Softmax", "LogSoftmax", "Dropout", "HardSigmoid"]},
    **{name: (ROW, [step(name, alpha=0.3)]) for name in ("LeakyRelu", "Elu", "Celu", "ThresholdedRelu")},
    **{name: (ROW, [step(name, weights(6))]) for name in ("Add", "Sub", "Mul", "Div", "PRelu")},
    **{name: (ROW, [step("Neg"), step(name, "x", weights(6))]) for name in ("Max", "Min", "Sum", "Mean")},
    **{name: (IMAGE, [step(name)]) for name in ("GlobalAveragePool", "GlobalMaxPool", "Flatten")},
    **{f"Reduce{name}": (IMAGE, [step(f"Reduce{name}", axes=[1, -1])]) for name in ("Mean", "Max", "Min", "L2")},
    "ReduceSum": (IMAGE, [step("ReduceSum", [2], keepdims=0)]),
    "Gelu, Mish": (ROW, [step("Gelu", approximate="tanh"), step("Mish")], 20),
    "exported gelu": (ROW, [step("Div", reals(1.41)), step("Erf"), step("Add", np.float32(1)), step("Mul", "x")]),
    "Pow, Sqrt, Log": (ROW, [step("Pow", reals(2)), step("Add", np.float32(1)), step("Sqrt"), step("Log")]),
    "Where": (ROW, [step("Greater", reals(0.2)), step("Not"), step("Where", "x", reals(3))]),
    "Cast": (ROW, [step("LessOrEqual", reals(0)), step("Cast", to=1), step("Mul", "x")]),
    "Less, And, Or": (
        ROW,
        [
            step("Less", reals(1)),
            fresh("GreaterOrEqual", "x", reals(0)),
            step("And", "y0"),
            step("Or", "y1"),
            step("Where", "x", reals(3)),
        ],
    ),
    "Reciprocal": (ROW, [step("Exp"), step("Add", np.float32(1)), step("Reciprocal")]),
    "constants": (
        ROW,
        [
            fresh("Range", 0, 6, 1),
            step("Mod", 4),
            step("Equal", 1),
            step("CastLike", "x"),
            step("Mul", reals(2.5)),
            step("Floor"),
            step("Div", reals(3)),
            step("Ceil"),
            step("Mul", "x"),
        ],
    ),
    "Clip": (ROW, [step("Clip", np.float32(-0.5), np.float32(1)), step("Clip", "", np.float32(0.7))]),
    "old Clip, Softmax": (IMAGE, [step("Clip", min=-1.0), step("Softmax", axis=2)], 9),
    "Gemm": (
        ROW,
        [step("Gemm", weights(3, 6), weights(3), transB=1, alpha=0.5, beta=2.0), step("Gemm", weights(3, 2))],
    ),
    "MatMul, Einsum": (STEPS, [step("MatMul", weights(2, 4)), step("Einsum", weights(3, 2), equation="btf,tk->bkf")]),
    "Conv": (IMAGE, [step("Conv", weights(6, 2, 3, 2), weights(6), group=2, pads=[1, 0, 2, 1], dilations=[1, 2])]),
    "same Conv": (IMAGE, [step("Conv", weights(2, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2])]),
    "1-d Conv": (STEPS, [step("Conv", weights(2, 3, 2), pads=[1, 1])]),
    "ConvTranspose": (
        IMAGE,
        [
            step(
                "ConvTranspose",
                weights(4, 2, 3, 3),
                weights(2),
                strides=[2, 2],
                pads=[1, 0, 0, 1],
                output_padding=[1, 0],
            )
        ],
    ),
    "same ConvTranspose": (IMAGE, [step("ConvTranspose", weights(4, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")]),
    "MaxPool": (IMAGE, [step("MaxPool", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1)]),
    "same MaxPool": (IMAGE, [step("MaxPool", kernel_shape=[2, 3], auto_pad="SAME_UPPER")]),
    "AveragePool": (IMAGE, [step("AveragePool", kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1)]),
    "uneven AveragePool": (IMAGE, [step("AveragePool", kernel_shape=[2, 3], pads=[0, 1, 1, 0])]),
    "Pad": (
        IMAGE,
        [step("Pad", [0, 1, 0, 2, 0, 0, 1, 0], np.float32(2)), step("Pad", [0, 0, 1, 2] * 2, mode="reflect")],
    ),
    "old Pad, Slice": (
        IMAGE,
        [step("Pad", pads=[0, 0, 1, 0] * 2, value=1.0), step("Slice", starts=[1], ends=[-1], axes=[3])],
        9,
    ),
    "Resize": (IMAGE, [step("Resize", "", reals(1, 1, 2, 1.5)), step("Resize", "", "", [1, 4, 7, 5], mode="linear")]),
    "cubic Resize": (
        IMAGE,
        [step("Resize", "", reals(1, 1, 2, 2), mode="cubic", coordinate_transformation_mode="align_corners")],
    ),
    "Upsample": (IMAGE, [step("Upsample", reals(1, 1, 2, 3)), step("Upsample", reals(1, 1, 2, 2), mode="linear")], 9),
    "old Resize": (IMAGE, [step("Resize", reals(1, 1, 0.7, 1.4))], 10),
    "DepthToSpace": ((1, 8, 2, 3), [step("DepthToSpace", blocksize=2)]),
    "BatchNormalization": (IMAGE, [step("BatchNormalization", *CHANNELS, weights(4), weights(4) ** 2, epsilon=0.1)]),
    "InstanceNormalization": (IMAGE, [step("InstanceNormalization", *CHANNELS)]),
    "GroupNormalization": (IMAGE, [step("GroupNormalization", *CHANNELS, num_groups=2)], 21),
    "LayerNormalization": (IMAGE, [step("LayerNormalization", weights(5, 6), weights(5, 6), axis=2)]),
    "RMSNormalization": (ROW, [step("RMSNormalization", weights(6))], 23),
    "shapes": (
        IMAGE,
        [
            step("Reshape", [1, 0, -1]),
            step("Unsqueeze", [-1, 1]),
            step("Squeeze", [1]),
            step("Tile", [1, 1, 2, 1]),
            step("Expand", [3]),
        ],
    ),
    "Split, Concat": (IMAGE, [step("Split", [1, 3], axis=1), step("Concat", "x", "other", axis=1)]),
    "Slice, Gather": (
        IMAGE,
        [step("Slice", [-1, 1], [-100, 2**62], [3, 1], [-2, 1]), step("Gather", [[0, -1]], axis=2), step("Trilu")],
    ),
    "computed shape": (
        IMAGE,
        [step("Shape"), step("Gather", [0]), step("Concat", [-1], axis=0), fresh("Reshape", "x", "y2")],
    ),
    "ConstantOfShape": (
        ROW,
        [step("Shape"), step("ConstantOfShape", value=numpy_helper.from_array(reals(2))), step("Mul", "x")],
    ),
    "open batch": (("n", 6), [step("Tanh")]),
    "batch of 4": ((4, 6), [step("Tanh")]),
    "batch of 4, needed": ((4, 2, 4), [step("Reshape", [4, -1]), step("Softmax")]),
    "narrow Cast": (ROW, [fresh("Cast", [300, -1] * 3, to=2), step("Cast", to=1), step("Mul", "x")]),
    "half Cast": (
        ROW,
        [fresh("Cast", weights(6) + 900, to=10), step("Add", np.float16(0)), step("Cast", to=1), step("Sub", "x")],
    ),
    "ReduceL2 of no axes": (ROW, [step("ReduceL2", noop_with_empty_axes=1)], 18),
    "Slice from before the start": (ROW, [step("Slice", [-9], [-(2**63)], [1], [-1])]),
    "masked Softmax": (
        STEPS,
        [
            step("Add", reals([0, 0], [0, -np.inf], [-np.inf, -np.inf])),
            step("Softmax"),
            step("IsNaN"),
            step("Where", np.float32(0), "y1"),
        ],
    ),
    "RNN": recurrent("RNN", 1, direction="reverse"),
    "GRU": recurrent("GRU", 3),
    "torch's GRU": recurrent("GRU", 3, linear_before_reset=1),
    "LSTM": recurrent("LSTM", 4, 2, direction="bidirectional"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_operators(path, case):
    assert_agrees(written(path, *case))


@pytest.mark.parametrize("file", NETWORKS, ids=lambda file: file.stem)
def test_public_networks(file):
    model = assert_agrees(file, torch.rand)  # pixels lie in [0, 1]
    if math.prod(model.input_shape) < 1000 and "maxpool" not in file.stem:
        with torch.no_grad():
            out = cn.propagate(model, cn.noisy(torch.zeros(1, *model.input_shape), 1e-5), backend="torch")
            torch.testing.assert_close(out.mean, model(torch.zeros(1, *model.input_shape)), atol=1e-3, rtol=1e-3)


def run_in_onnxruntime(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("mode", ["linear", "cubic", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_resize_at_any_scale(path, coordinates, mode):
    settings = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    x = weights(1, 1, 10, 20)
    for scales in [(0.7, 0.9), (1.4, 0.3), (0.1, 1.1), (1.05, 1.02), (1.05, 0.35), (2.6, 1 / 3), (0.6, 1.2)]:
        by_size = "", "", [1, 1, int(10 * scales[0]), int(20 * scales[1])]
        for operands in [("", reals(1, 1, *scales)), by_size]:
            written(path, x.shape, [step("Resize", *operands, coordinate_transformation_mode=coordinates, **settings)])
            try:
                got = cn.load_model(path)(torch.tensor(x))
            except cn.CumulantNetError as error:
                assert "align_corners with a scale" in str(error) and operands is not by_size
            else:
                np.testing.assert_allclose(got, run_in_onnxruntime(path, x), atol=1e-4, err_msg=str(operands))


MIXING = {
    "Softmax": [step("Relu"), step("Softmax", axis=0)],
    "Slice": [step("Slice", [-1], [-99], [0], [-1])],
    "Transpose": [step("Transpose", perm=[2, 1, 0])],
    "GRU": [step("GRU", weights(1, 12, 2), weights(1, 12, 4), hidden_size=4)],
}


@pytest.mark.parametrize("operator", MIXING)
def test_a_first_axis_that_is_no_batch_belongs_to_the_sample_or_is_refused(path, operator):
    x = weights(5, 1, 2)
    model = cn.load_model(written(path, x.shape, MIXING[operator]))
    expected = run_in_onnxruntime(path, x)
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.tensor(x)), expected, atol=1e-5)
        mean = cn.propagate(model, cn.noisy(torch.tensor(x)[None], 1e-6), 2, "torch").mean
    np.testing.assert_allclose(mean[0], expected.ravel(), atol=1e-4)
    for shape in [("time", 1, 2), ("time", "batch", "features")]:
        with pytest.raises(cn.CumulantNetError, match=rf"first axis is no batch: .*\({operator}\)"):
            cn.load_model(written(path, shape, MIXING[operator]))


def test_open_sizes_are_taken_from_the_samples(path):
    layers = [step("Conv", weights(2, 3, 3, 3)), step("GlobalMaxPool")]
    model, x = cn.load_model(written(path, ("n", "c", "h", "w"), layers)), weights(2, 3, 5, 4)
    np.testing.assert_allclose(model(torch.tensor(x)).detach(), run_in_onnxruntime(path, x), atol=1e-5)
    with pytest.raises(cn.CumulantNetError, match=r"layer 0 \(Conv\)"):
        model(torch.ones(1, 3, 2, 2))


def classifier(path):
    layers = [step("Sub", reals(0.5)), step("Flatten"), step("Gemm", weights(4, 5), weights(5)), step("Relu")]
    return written(path, (1, 1, 2, 2), [*layers, step("MatMul", weights(5, 3)), step("Add", weights(3))])


def test_noise_in_a_file_is_propagated(path):
    noise = [
        fresh("RandomNormal", shape=[1, 6], scale=2.0),
        step("RandomNormalLike", mean=1.0, scale=3.0),
        step("Sum", "x", "y0"),
    ]
    out = cn.propagate(cn.load_model(written(path, ROW, noise)), cn.noisy(torch.zeros(ROW), 1), backend="torch")
    torch.testing.assert_close((out.mean, out.cov), (torch.ones(ROW), 14 * torch.eye(6)[None]))


def test_a_loaded_file_is_an_ordinary_module(path):
    state = torch.get_rng_state()
    model = cn.load_model(classifier(path))
    assert torch.equal(state, torch.get_rng_state())
    assert model.input_shape == (1, 2, 2) and [p.shape for p in model.parameters()] == [(4, 5), (5,), (5, 3), (3,)]
    x = cn.noisy(torch.ones(2, 1, 2, 2, dtype=torch.float64), 0.5)
    layers = cn.propagate_layers(copy.deepcopy(model).double(), x, backend="torch")
    assert layers[0].name == "layer 3 (Relu)" and layers[-1].after.mean.shape == (2, 3)
    cn.propagate(model, cn.Cumulants(torch.ones(4), torch.eye(4)), backend="torch").mean.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    with pytest.raises(cn.CumulantNetError, match=r"samples of shape \(1, 2, 2\)"):
        model(torch.ones(2, 5))


def test_evaluate_and_explain_take_the_file(path, tmp_path, capsys):
    model = cn.load_model(classifier(path))
    samples = 3 * torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    labels = model(samples).argmax(1)
    unused = int(labels.bincount(minlength=3).argmin())  # so that the data do not show how many classes there are
    np.savez(tmp_path / "data.npz", samples=samples[labels != unused], labels=labels[labels != unused])
    assert main(["evaluate", str(path), str(tmp_path / "data.npz"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 1
    arguments = [str(path), str(tmp_path / "data.npz"), "--input-order", "2", "--out", str(tmp_path / "report.html")]
    assert main(["explain", *arguments]) == 0
    assert "Relu" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), r"cannot read .*net\.onnx"),
        (lambda path: path.write_bytes(b""), r"net\.onnx is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), r"net\.onnx is damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "not an ONNX file"),
        (lambda path: written(path, ROW, [step("Hardmax"), step("Round")]), "not supported: Hardmax, Round"),
        (lambda path: written(path, ROW, [step("Add", "missing")]), "damaged"),
        (lambda path: written(path, ROW, [step("Relu")], 6), "opset 6"),
        (lambda path: written(path, ROW, [step("MatMul", weights(5, 2))]), r"net\.onnx: layer 0 \(MatMul\)"),
        (
            lambda path: written(path, IMAGE, [step("AveragePool", kernel_shape=[2, 2], dilations=[2, 2])], 19),
            "dilation",
        ),
        (
            lambda path: written(path, (1, 1, "n"), [step("AveragePool", kernel_shape=[2], dilations=[2])], 19),
            r"\(AveragePool\): dilation",
        ),
        (lambda path: written(path, ROW, [step("Cast", to=17), step("Cast", to=1)], 19), r"\(Cast\).*FLOAT8E4M3FN"),
        (lambda path: written(path, (1, 10**12), [step("Relu")]), "an input of shape"),
    ],
)
def test_bad_files_are_refused(path, spoil, message):
    spoil(classifier(path))
    with pytest.raises(cn.CumulantNetError, match=message):
        cn.load_model(path)


def test_a_missing_extra_is_named(path, monkeypatch):
    classifier(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(cn.CumulantNetError, match=r"cumulantnet\[onnx\]"):
        cn.load_model(path)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (1, 4, 5, 3)])
def test_the_example_gives_the_spread_of_a_linear_classifier(path, shape, monkeypatch, capsys):
    matrix, colour = weights(60, 2), np.array([255, 102, 0])
    written(path, shape, [step("Flatten"), step("MatMul", matrix)])
    Image.new("RGB", (9, 7), tuple(colour)).save(path.with_suffix(".png"))
    monkeypatch.setattr(
        sys, "argv", ["", str(path), str(path.with_suffix(".png")), "--mean", "0.2", "--std", "1", "2", "4"]
    )
    runpy.run_path(str(ROOT / "examples/spread_of_outputs.py"), run_name="__main__")
    table = np.array([line.split()[:4] for line in capsys.readouterr().out.splitlines()[1:3]], float)
    channel = np.indices(shape)[shape.index(3)].ravel()
    scale = np.array([1, 2, 4])[channel]
    mean, std = (colour[channel] / 255 - 0.2) / scale @ matrix, np.linalg.norm(0.1 / scale * matrix.T, axis=1)
    np.testing.assert_allclose(table[:, 1], mean, atol=1e-3)
    np.testing.assert_allclose(table[:, 2:].T, [mean, std], atol=0.04 * np.linalg.norm(std))  # twice its tolerance


def test_the_manual_lists_the_operators():
    table = (ROOT / "docs/data.md").read_text(encoding="utf-8").partition("| Kind | Operators |")[2].split("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in row.split("|")[2].strip().split(", ")}
    assert listed == {*OPERATORS, "Constant"}
