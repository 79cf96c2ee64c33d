"""Reading models: the list of operations must do to samples what the model does."""

import gc
import math
import random
import types
import weakref

import pytest
import torch
from example_models import Custom, ResidualNet, every_layer, randomised
from faithful import assert_faithful, custom
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import cumulantnet as cn
from cumulantnet.runtime.frontend.network import read_network


def test_a_lone_linear_layer_gives_its_parameters():
    model = cn.mlp([3, 4, 2], nn.ReLU(), seed=0)
    first, activation, last = read_network(model, 3)
    assert first.weight is model[0].weight and last.bias is model[2].bias
    assert (activation.name, activation.bypass, activation.function.coefficients) == ("layer 1 (ReLU)", 0, None)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([], (3,)),
        ([nn.Tanh(), nn.ReLU(inplace=True)], (3,)),
        ([nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 5, bias=False), nn.Sequential(nn.GELU()))], (3,)),
        ([nn.Linear(3, 4), nn.SiLU(), nn.Flatten(), nn.Linear(8, 2)], (2, 3)),
        ([nn.Conv1d(2, 4, 3, stride=2, padding=2, dilation=2, groups=2), nn.AvgPool1d(2)], (2, 9)),
        (
            [nn.Conv2d(1, 2, (2, 3), padding=1, padding_mode="reflect"), nn.AdaptiveAvgPool2d((2, 3))],
            (1, 4, 5),
        ),
        ([nn.Conv2d(2, 2, 3, padding="same", bias=False), nn.AvgPool2d(3, 2, 1, ceil_mode=True)], (2, 4, 4)),
        ([nn.AvgPool2d(2), cn.Elementwise(torch.sin)], (4, 4)),
        ([nn.BatchNorm1d(3), nn.Dropout(), nn.BatchNorm1d(3, affine=False), nn.Softplus(2, 5)], (3,)),
        ([parametrizations.weight_norm(nn.Linear(3, 2)), cn.Quadratic(0.2)], (3,)),
        (list(every_layer()), (32,)),
    ],
)
def test_sequentials(layers, shape):
    model = randomised(nn.Sequential(*layers))
    assert_faithful(model, shape)
    model.register_forward_hook(lambda module, inputs, output: None)  # now it has to be recorded
    assert_faithful(model, shape)


def in_place_reaches_other_names(self, x):
    hidden = self.a(x)
    alias, copy = hidden.view(-1, 2, 2), hidden.clone()
    hidden += x
    hidden *= 2
    hidden.sub_(0.5).div_(3)
    hidden.relu_()
    F.leaky_relu(copy, 0.3, inplace=True)
    return alias.flatten(1) + torch.tanh(copy)


def sizes(self, x):
    batch, width = x.shape
    images = x.reshape(batch, 1, width // 2, -1)
    images = F.conv2d(images, self.a.weight.view(4, 1, 2, 2), self.a.bias, padding=1)
    pooled = F.avg_pool2d(F.elu(images, alpha=0.5), images.size()[3]).squeeze(-1)
    return pooled.view(x.size(0), -1) / math.sqrt(width) + images.mean((2, 3))


FORWARDS = {
    "residual": lambda self, x: x + self.b(F.relu(self.a(x))),
    "nested": lambda self, x: x + torch.tanh((h := self.a(x)) + self.b(F.gelu(h, approximate="tanh"))),
    "parallel": lambda self, x: self.a(x).sigmoid() - 0.5 * F.silu(self.b(x)) + F.softplus(x, beta=2),
    "shared": lambda self, x: self.act(self.a(self.act(self.a(x)))),
    "constants": lambda self, x: (1 - x * self.gain) @ self.a.weight.T / 3 + torch.arange(4.0) - (-x),
    "functional": lambda self, x: F.dropout(F.linear(x, self.a.weight * 2, self.b.bias), 0.5, self.training),
    "keywords": lambda self, x: torch.add(torch.relu(input=x), other=self.a(input=x), alpha=3).sum(-1),
    "batch_norm": lambda self, x: F.batch_norm(x, self.gain, self.gain**2, self.a.bias, eps=0.1),
    "in_place": in_place_reaches_other_names,
    "sizes": sizes,
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_custom_modules(forward):
    assert_faithful(custom(forward), (4,))
    assert_faithful(randomised(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), custom(forward))), (3,))


def test_skip_branches_ride_along_only_while_needed():
    operations = assert_faithful(randomised(ResidualNet()), (1, 4, 4))
    assert [(op.name, op.bypass) for op in operations[1::2]] == [
        ("relu in the model (ResidualNet)", 0),
        ("layer block.act (ReLU)", 32),
        ("layer block.act (ReLU)", 0),
    ]


def test_a_subclass_is_read_by_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x, factor=2):
            return factor * super().forward(x)

    class Skipping(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    patched = nn.Tanh()
    patched.forward = torch.sigmoid
    assert_faithful(randomised(Skipping(Doubled(3, 3), patched)), (3,))
    assert_faithful(randomised(Doubled(3, 2)), (3,))


def test_each_reading_follows_the_model():
    def forward(self, x):
        self.last = self.act(self.a(x))
        return self.last * self.scale * self.options.scale + self.gain * 2

    model = custom(forward)
    model.scale, model.options = 1.0, types.SimpleNamespace(scale=1.0)
    read_network(model, 4)
    assert not hasattr(model, "last")
    for change in (
        lambda: setattr(model, "scale", 0.5),
        lambda: setattr(model.options, "scale", 3.0),
        lambda: setattr(model, "act", nn.Sequential(nn.ELU(), nn.Tanh())),
        lambda: model.gain.mul_(2),
        lambda: model.a.weight.data.neg_(),
    ):
        read_network(model, 4)
        change()
        assert_faithful(model, (4,))
        del model.last


def test_reading_keeps_no_model_alive():
    model = randomised(ResidualNet())
    read_network(model, 16, (1, 4, 4))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_hooks_that_observe_or_prune_are_accepted():
    model, seen = randomised(nn.Sequential(nn.Linear(4, 4), custom(FORWARDS["shared"]))), []
    model[1].register_forward_hook(lambda module, inputs, output: seen.append(type(output)))
    prune.l1_unstructured(model[0], "weight", 0.5)
    for _ in range(2):
        model[0].weight_orig.data += 1
        assert_faithful(model, (4,))
    assert set(seen) == {torch.Tensor}


@pytest.mark.parametrize(
    "attach",
    [
        lambda model: model[0].register_forward_hook(lambda m, i, out: out * 1.01),
        lambda model: model[1].a.register_forward_pre_hook(lambda m, i: i[0].relu()),
        lambda model: model.register_forward_hook(lambda m, i, out: out[:, :1]),
        lambda model: nn.modules.module.register_module_forward_hook(lambda m, i, out: out + 1),
    ],
)
def test_hooks_that_change_the_result_are_followed(attach):
    model = randomised(nn.Sequential(nn.Linear(4, 4), custom(FORWARDS["residual"])))
    with attach(model):
        assert_faithful(model, (4,))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(4), r"layer 1 \(BatchNorm1d\).*model\.eval"),
        (nn.BatchNorm1d(4, track_running_stats=False).eval(), "no running statistics"),
        (nn.BatchNorm1d(5).eval(), r"layer 1 \(BatchNorm1d\).*shape \(4,\)"),
        (nn.Linear(5, 2), r"layer 1 \(Linear\): it takes 5 features.*\(4,\)"),
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Linear(4, 2)), r"layer 1\.1 \(Linear\).*Flatten missing"),
        (nn.Conv1d(1, 1, 2), "input_shape"),
        (nn.AvgPool2d(2), "input_shape"),
        (nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(2, 1, 2)), r"layer 1\.1 \(Conv1d\).*\(1, 4\)"),
        (nn.Unflatten(1, (3, 3)), r"layer 1 \(Unflatten\)"),
        (nn.LeakyReLU(math.nan), "finite"),
        (nn.LazyLinear(2), "lazy"),
        (nn.RReLU(), r"layer 1 \(RReLU\).*model\.eval"),
        (Custom(lambda self, x: x.sort(1)[0]), r"(?s)sort in layer 1 \(Custom\).*aten\.sort.*line \d+: .*x\.sort"),
        (Custom(lambda self, x: x if x.sum() > 0 else -x), r"(?s)bool in layer 1.*control flow.*line \d+: .*x\.sum"),
        (Custom(lambda self, x: x * x.tolist()[0][0]), "tolist in layer 1"),
        (Custom(lambda self, x: torch.from_numpy(x.detach().numpy())), "numpy in layer 1"),
        (Custom(lambda self, x: x[:, torch.randperm(4)]), "random numbers from randperm"),
        (Custom(lambda self, x: x * x.max(1, keepdim=True).indices), "result 1 of max"),
        (Custom(lambda self, x: x + torch.randn(4, generator=torch.Generator())), "generator that the model does not"),
        (Custom(lambda self, x: torch.fft.rfft(x).real), "complex numbers"),
        (Custom(lambda self, x: torch.fft.irfft(torch.fft.rfft(x))), "complex numbers"),
        (Custom(lambda self, x: x.long() * 1.0), "rounds"),
        (Custom(lambda self, x: x - x.mean(0)), r"(?s)mean in layer 1.*mixes the samples.*x\.mean"),
        (Custom(lambda self, x: x.cumsum(0)), "cumsum in layer 1.*mixes the samples"),
        (Custom(lambda self, x: x / x.size(0)), "div in layer 1.*size of the batch"),
        (Custom(lambda self, x: x + random.random()), "random numbers outside torch"),
        (Custom(lambda self, x: x.T), "mixes the samples"),
        (Custom(lambda self, x: x.sum()), "one output for each sample"),
        (Custom(lambda self, x: x * self.a.weight), "layer 1"),
        (Custom(lambda self, x: (x, x)), "one tensor"),
    ],
)
def test_refusals_name_the_layer(layer, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        read_network(nn.Sequential(nn.Linear(4, 4), layer), 4)


@pytest.mark.parametrize("shape", [(2, 3), (), (-2, -2), 4, "ab", (2.0, 2.0)])
def test_bad_input_shapes(shape):
    with pytest.raises(cn.CumulantNetError, match="input_shape"):
        read_network(nn.Flatten(), 4, shape)
