from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from example_models import ResidualNet, every_layer, randomised
from places import FIXTURES
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.base.container import read_container, write_container
from cumulantnet.runtime.frontend.network import read_network
from cumulantnet.runtime.networks.models import named_activation

VERSION_1 = FIXTURES / "model-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_layer_comes_back(path, dtype):
    model = randomised(every_layer()).to(dtype)
    model[2].train()
    state = torch.get_rng_state()
    cn.save_model(model, path)
    loaded = cn.load_model(path)
    assert torch.equal(torch.get_rng_state(), state)
    samples = torch.linspace(-3, 3, 96, dtype=dtype).reshape(3, 32)
    assert torch.equal(loaded(samples), model(samples))
    assert repr(loaded) == repr(model)
    assert [part.training for part in loaded.modules()] == [part.training for part in model.modules()]
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert loaded.class_names is loaded.input_names is loaded.input_shape is None


def newer_layers():
    """The layers of format 2, with arguments other than the defaults. They take 32 inputs."""
    volumes = [nn.Conv3d(1, 2, 1), nn.BatchNorm3d(2), nn.ConvTranspose3d(2, 2, 1, 2, output_padding=1), nn.MaxPool3d(2)]
    images = [nn.ReflectionPad2d((1, 0, 0, 1)), nn.ZeroPad2d(1), nn.Upsample(scale_factor=(2, 2), mode="bilinear")]
    images += [nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.GroupNorm(2, 4, 0.1), nn.PReLU(4), nn.PixelShuffle(2)]
    images += [nn.InstanceNorm2d(1, affine=True), nn.AdaptiveMaxPool2d((3, 4)), nn.Flatten(1, 2)]
    block = nn.TransformerEncoderLayer(4, 2, 3, 0.2, "gelu", 0.01, batch_first=True, norm_first=True)
    tokens = [block, nn.TransformerEncoder(block, 2, nn.LayerNorm(4, 0.1, bias=False), False), nn.RMSNorm(4, 0.1)]
    rest = [nn.Hardtanh(-2, 1.5), nn.CELU(0.5), nn.SELU(), nn.Mish(), nn.Hardswish(), nn.Softshrink(0.01), nn.GLU()]
    rest += [nn.Threshold(-0.1, 0.2), nn.RReLU(0.1, 0.2), nn.Softsign(), nn.ReLU6(), nn.Flatten(), nn.LogSoftmax(1)]
    return nn.Sequential(nn.Unflatten(1, (1, 2, 4, 4)), *volumes, nn.Flatten(1, 2), *images, *tokens, *rest)


def test_newer_layers_come_back(path):
    model, samples = randomised(newer_layers()), torch.linspace(-3, 3, 96, dtype=torch.float64).reshape(3, 32)
    cn.save_model(model, path)
    for loaded in (cn.load_model(path), cn.load_model(FIXTURES / "model-v2.safetensors")):
        torch.testing.assert_close(loaded(samples), model(samples))
        assert repr(loaded) == repr(model) and not any(part.training for part in loaded.modules())
    cn.save_model(every_layer(), path)
    assert read_container(path, "model", 3).version == 3


def layers_of_format_3():
    norms = [nn.BatchNorm1d(2), nn.GroupNorm(1, 2), nn.InstanceNorm1d(2, affine=True)]
    for norm in norms:
        norm.bias = None
    return randomised(nn.Sequential(*norms, nn.BatchNorm1d(2), named_activation("erf"), named_activation("sin")))


def test_norms_without_a_bias_and_named_activations_come_back(path):
    model, samples = layers_of_format_3(), torch.linspace(-3, 3, 24, dtype=torch.float64).reshape(3, 2, 4)
    cn.save_model(model, path)
    for loaded in (cn.load_model(path), cn.load_model(FIXTURES / "model-v3.safetensors")):
        torch.testing.assert_close(loaded(samples), model(samples))
        assert [layer.bias is None for layer in loaded[:4]] == [True, True, True, False]


def nested(depth):
    model = nn.Sequential(nn.Linear(1, 1))
    for _ in range(depth - 1):
        model = nn.Sequential(model)
    return model


def test_nesting_has_a_limit(path):
    cn.save_model(nested(100), path)
    assert len(list(cn.load_model(path).modules())) == 101
    with pytest.raises(cn.CumulantNetError, match=r"nesting.*limit of 100"):
        cn.save_model(nested(2000), path)


def test_names_and_shape_survive_two_saves(path):
    model = nn.Sequential(OrderedDict(conv=nn.Conv1d(1, np.int64(2), 2), flat=nn.Flatten()))
    cn.save_model(model, path, class_names=["ä,b", "<c>"], input_names=["x", "y", "z"], input_shape=[1, 3])
    cn.save_model(cn.load_model(path), path)
    loaded = cn.load_model(path)
    assert (loaded.class_names, loaded.input_names) == (("ä,b", "<c>"), ("x", "y", "z"))
    assert torch.equal(loaded.conv.weight, model.conv.weight)
    assert read_network(loaded, 3)[0].weight.shape == (4, 3)


def test_tied_frozen_and_transposed_weights(path):
    shared, last = nn.Linear(2, 2), nn.Linear(2, 3)
    last.weight = nn.Parameter(torch.arange(6.0).reshape(2, 3).T, requires_grad=False)
    cn.save_model(nn.Sequential(shared, nn.Tanh(), shared, last), path)
    loaded = cn.load_model(path)
    assert loaded[0].weight is loaded[2].weight
    assert torch.equal(loaded[3].weight, last.weight)
    assert [parameter.requires_grad for parameter in loaded.parameters()] == [True, True, False, True]


def test_version_1_still_opens():
    model = cn.load_model(VERSION_1)
    assert model.class_names == ("low", "middle", "high") and model.input_shape == (32,)
    output = model(torch.linspace(-3, 3, 32, dtype=torch.float64)[None])
    assert output[0].tolist() == pytest.approx([0.94224304582, 0.302307523743, -1.7224773973], rel=1e-9)


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


def resized():
    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(torch.zeros(2, 5))
    return layer


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ResidualNet(), "not ResidualNet"),
        (nn.Sequential(nn.Sequential(ResidualNet())), r"layer 0\.0 \(ResidualNet\)"),
        (nn.Sequential(cn.Elementwise(torch.sin)), r"layer 0 \(Elementwise\).*no code"),
        (nn.Sequential(hooked()), "hooks"),
        (nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, activation=torch.tanh)), "its activation"),
        (nn.Sequential(resized()), "could not be rebuilt"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, model, message):
    path.write_bytes(b"old")
    with pytest.raises(cn.CumulantNetError, match=message):
        cn.save_model(model, path)
    assert path.read_bytes() == b"old"


def rewritten(path, change, version=3):
    content = read_container(path, "model", 3)
    change(content.header, content.tensors)
    write_container(path, "model", version, content.tensors, content.header)


def first_layer(header):
    return header["model"]["layers"][0][1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"1234"), "checksum"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "not a cumulantnet model"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path), "not a cumulantnet model"),
        (lambda path: rewritten(path, lambda header, tensors: None, version=4), "newer"),
        (lambda path: rewritten(path, lambda header, tensors: tensors.pop("0.bias")), r"0\.bias"),
        (lambda path: rewritten(path, lambda h, t: first_layer(h).update(type="LSTM")), "unknown layer"),
        (
            lambda path: rewritten(path, lambda h, t: first_layer(h)["arguments"].update(in_features=10**12)),
            "size",
        ),
    ],
)
def test_bad_files_are_refused(path, spoil, message):
    cn.save_model(cn.mlp([2, 3, 1], seed=0), path)
    spoil(path)
    with pytest.raises(cn.CumulantNetError, match=message):
        cn.load_model(path)
