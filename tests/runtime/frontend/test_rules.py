"""Each linear operation, maximum and activation, against torch itself."""

import math

import pytest
import torch
from example_models import randomised
from faithful import assert_faithful, custom
from scipy import stats
from scipy.special import roots_legendre
from torch import nn
from torch.nn import functional as F

import cumulantnet as cn
from cumulantnet.runtime.frontend import maps
from cumulantnet.runtime.frontend.aten.table import RULES, rule
from cumulantnet.runtime.frontend.maps import Convolution, Operator, Rearrangement
from cumulantnet.runtime.frontend.network import read_network

IMAGE = (4, 5, 4)


def filled(self, x):
    out = x.new_zeros(len(x), 3, 4)
    for step in range(3):
        out[:, step] = self.a(x[:, step, 0])
    out[:, :, 1:3] *= 2
    out[:, 2, 0] = 7
    out[:, 0].tanh_()
    return out


def into_a_constant(self, x):
    total = self.a.weight.expand(len(x), 4, 4).clone()
    view = total.transpose(1, 2)
    view[:, 1] += x[:, 0, 0]
    return total


def with_index(x):
    return torch.tensor([2, 0, 2, 1]).expand(x.shape)


LINEAR = {
    "slices": lambda self, x: x[:, 1:, ::2, -1] + x[:, 0, :3, None, 0],
    "indices": lambda self, x: x[:, [3, 0, 0]].index_select(2, torch.tensor([4, 1]))[..., self.gain > 0],
    "gather": lambda self, x: x.gather(3, with_index(x)).scatter_add(3, with_index(x), x),
    "index_add": lambda self, x: x.index_add(1, torch.tensor([0, 0]), x[:, 2:], alpha=2),
    "cat": lambda self, x: torch.cat([x, self.a(x), self.gain.expand(len(x), 4, 1, 4)], 2),
    "stack": lambda self, x: torch.stack([*x.chunk(2, 1), x.split([1, 2, 1], 1)[1]], -1),
    "unbind": lambda self, x: sum(x.unbind(2)),
    "transposes": lambda self, x: x.permute(2, 0, 3, 1).flip(0).roll(1, -1).movedim(1, 0).mT,
    "batch folded": lambda self, x: self.a(x.transpose(0, 2).reshape(-1, 4)).view(5, 4, -1, 4).transpose(0, 2),
    "channels last": lambda self, x: x.contiguous(memory_format=torch.channels_last) * self.gain,
    "repeat": lambda self, x: x.repeat(1, 1, 2, 1).repeat_interleave(2, 1)[..., None].expand(-1, -1, -1, -1, 2),
    "triangles": lambda self, x: x.tril().diagonal(1, 2, 3).diag_embed(),
    "masks": lambda self, x: torch.where(self.gain > 0, x, 2.0).masked_fill(self.a.bias > 0, -1),
    "zero padding": lambda self, x: F.pad(F.pad(x, (2, 0, 1, 1)), (0, 1, 1, 3)),
    "other padding": lambda self, x: F.pad(
        F.pad(F.pad(x, (1, -1), value=3), (1, 1, 2, 0), "replicate"), (1, 0, 0, 1), "circular"
    ),
    "patches": lambda self, x: F.fold(F.unfold(x, 2), (5, 4), 2).unfold(2, 3, 1),
    "shuffles": lambda self, x: F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(x, 2), 2).mT, 2),
    "einsum": lambda self, x: torch.einsum("bchw,cw,kc->bkh", x, self.a.weight, self.b.weight),
    "weights on the left": lambda self, x: self.a.weight @ x.mT @ self.gain.repeat(2)[:5],
    "batched weights": lambda self, x: x @ torch.stack([self.a.weight, self.b.weight] * 2),
    "sums": lambda self, x: x.cumsum(-1).diff(dim=2) - x.mean((1, 2), keepdim=True) + x.sum(axis=1)[:, None, :4],
    "arithmetic": lambda self, x: torch.lerp(2 - x, -x, self.gain) / self.a.bias,
    "convolution on tokens": lambda self, x: F.conv1d(
        x.flatten(0, 1), self.a.weight.repeat(1, 5).view(4, 5, 4), padding=1
    ).reshape(len(x), -1),
    "grid": lambda self, x: F.grid_sample(
        x, torch.linspace(-1, 1, 8).to(x).view(1, 2, 2, 2).expand(len(x), -1, -1, -1), align_corners=True
    ),
    "solve": lambda self, x: torch.linalg.solve(self.a.weight, x.mT).nan_to_num(),
    "cross": lambda self, x: torch.linalg.cross(x[..., :3], self.a.bias[:3].view(1, 1, 1, 3)),
    "sparse": lambda self, x: torch.sparse.mm(self.gain.diag().roll(1, 0).to_sparse(), x[:, 0, 0].T).T,
    "filled": filled,
    "into a constant": into_a_constant,
    "squeezed": lambda self, x: self.a(x.mean((2, 3), keepdim=True).squeeze()).relu().flatten(1),
}


@pytest.fixture(params=["matrices", "operators"])
def both_forms(request, monkeypatch):
    monkeypatch.setattr(maps, "_SMALL_MATRIX", 0 if request.param == "operators" else 2**30)


@pytest.mark.parametrize("forward", LINEAR.values(), ids=LINEAR)
def test_linear_calls(forward, both_forms):
    assert_faithful(custom(forward), IMAGE)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 2, (2, 3), (2, 1), (0, 2), (1, 2), groups=2), IMAGE),
        (nn.Conv3d(1, 2, 2, padding=1), (1, *IMAGE)),
        (nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, groups=2), (4, 3)),
        (nn.ConvTranspose2d(4, 1, 2, 2), IMAGE),
        (nn.Sequential(nn.BatchNorm3d(1), nn.AvgPool3d(2), nn.AdaptiveAvgPool3d((1, 2, 3))), (1, *IMAGE)),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGE),
        (nn.AvgPool2d(2, ceil_mode=True), IMAGE),
        (nn.AdaptiveAvgPool2d((5, 2)), IMAGE),
        *((nn.Upsample(scale_factor=1.5, mode=mode), IMAGE) for mode in ("nearest", "bilinear", "bicubic", "area")),
        (nn.Upsample(7, mode="linear", align_corners=True), (2, 3)),
        (nn.Upsample(3, mode="trilinear"), (1, *IMAGE)),
        (nn.Sequential(nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(6, 3), nn.BatchNorm1d(3)), (2, 3)),
        (nn.MaxPool1d(3, 1), (2, 6)),
        (nn.MaxPool2d(4), (2, 9, 8)),
        (nn.MaxPool2d((1, 5), 2, dilation=(1, 2)), (2, 3, 12)),
        (nn.MaxPool2d(3, 2, 1), IMAGE),
        (nn.MaxPool2d(2, ceil_mode=True), IMAGE),
        (nn.MaxPool2d(2, 1, 1, dilation=2), IMAGE),
        (nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)), IMAGE),
        (nn.Sequential(nn.ReLU(), nn.MaxPool2d(6, 4, 1)), (1, 9, 12)),
        (nn.Sequential(nn.Tanh(), nn.MaxPool2d(3, 2, 1)), IMAGE),
        (nn.Sequential(nn.LeakyReLU(-1), nn.MaxPool2d(2)), IMAGE),
        (nn.MaxPool3d(2), (1, *IMAGE)),
        (nn.AdaptiveMaxPool2d((2, 3)), IMAGE),
        (nn.PReLU(4), IMAGE),
        (nn.PReLU(), IMAGE),
    ],
    ids=repr,
)
def test_layers(layer, shape, both_forms):
    assert_faithful(randomised(layer), shape)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.maximum(x, self.a(x)) - torch.minimum(self.gain, x),
        lambda self, x: x.amax((1, 2)) + x.min(2).values[..., 0],
        lambda self, x: x.clamp(-self.a.bias.abs(), self.b.bias.abs()) + x.clamp(max=self.a(x)),
        lambda self, x: torch.where(x > self.b(x), self.a(x), x).masked_fill(x < 0, 2),
        lambda self, x: torch.logaddexp(self.gain, x),
        lambda self, x: (y := x.transpose(1, 2)) * y.sigmoid(),
    ],
)
def test_maxima(forward):
    assert_faithful(custom(forward), IMAGE)


ACTIVATIONS = {
    **{
        type(layer).__name__: layer.eval()
        for layer in (
            *(nn.ReLU6(), nn.Hardtanh(-0.5, 2), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardshrink(0.7), nn.Softshrink()),
            *(nn.SELU(), nn.CELU(0.6), nn.Mish(), nn.LogSigmoid(), nn.Softsign(), nn.Tanhshrink(), nn.RReLU()),
            nn.Threshold(0.4, -1),
        )
    },
    **{f.__name__: f for f in (torch.abs, torch.exp, torch.sin, torch.erf, torch.atan, torch.sign, torch.square)},
    "clamp": lambda x: x.clamp(min=0.3),
    "swish": lambda x: x * torch.sigmoid(1.7 * x),
    "written gelu": lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
    "written sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "written hardswish": lambda x: x * F.relu6(2 * x + 3) / 6,
    "bump": lambda x: torch.exp(-((x - 1) ** 2)),
    "where": lambda x: torch.where((x > 0.2) & ~(x > 1), x, 0.1 * x * x),
    "mask": lambda x: x * (x < 0.5).to(x.dtype),
    "squared relu": lambda x: F.relu(x) ** 2,
    "root": lambda x: torch.sqrt(x * x + 1),
}


@pytest.mark.parametrize("function", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_an_activation_is_one_exact_vertex(function):
    model = custom(lambda self, x: function(x))
    assert len(assert_faithful(model, (3,))) == 3
    law = stats.norm(0.3, 1.4)
    breaks = [-12, -3, -1.5, -0.7, -0.5, 0, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.5, 2, 3, 6, 18]
    nodes, weights = map(torch.from_numpy, roots_legendre(40))
    low, high = torch.tensor(breaks[:-1], dtype=torch.float64), torch.tensor(breaks[1:], dtype=torch.float64)
    z = (low + high) / 2 + (high - low) / 2 * nodes[:, None]
    masses = (high - low) / 2 * weights[:, None] * torch.from_numpy(law.pdf(z))
    mean = (masses * function(z)).sum()
    x = cn.Cumulants(torch.full((1,), 0.3, dtype=torch.float64), torch.full((1, 1), 1.4**2, dtype=torch.float64))
    out = cn.propagate(model, x, backend="torch")
    assert out.mean.item() == pytest.approx(mean.item(), abs=1e-7)
    assert out.cov.item() == pytest.approx((masses * (function(z) - mean) ** 2).sum().item(), rel=1e-6)


def test_written_powers_are_polynomials():
    _, activation, _ = read_network(custom(lambda self, x: x * (x + 1) ** 2), 4)
    assert activation.function.coefficients == (0, 1, 2, 1)


def test_a_function_without_a_gaussian_average_is_refused():
    with pytest.raises(cn.CumulantNetError, match=r"log in the model.*not finite for all real numbers"):
        read_network(custom(lambda self, x: x.log()), 4)


def test_the_maximum_of_two_gaussians_is_exact():
    x = cn.Cumulants(torch.zeros(2, dtype=torch.float64), torch.eye(2, dtype=torch.float64))
    out = cn.propagate(nn.MaxPool1d(2), x, backend="torch", input_shape=(1, 2))
    assert (out.mean.item(), out.cov.item()) == pytest.approx((math.pi**-0.5, 1 - 1 / math.pi))


HIDDEN = torch.tensor([False, True, True, False, True])
MASKED = {
    "filled": lambda x, low: x.masked_fill(HIDDEN, low).amax(-1),
    "added": lambda x, low: (x + torch.zeros(5).masked_fill(HIDDEN, low)).max(-1).values,
    "minimum": lambda x, low: x.masked_fill(HIDDEN, -low).amin(-1),
    "padded": lambda x, low: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=low), 2),
    "whole lines": lambda x, low: F.max_pool2d(x.masked_fill(HIDDEN[:, None], low), 3, 2),
    "rectified": lambda x, low: F.max_pool2d(x.masked_fill(HIDDEN, low).relu(), 2, 1),
    "of two": lambda x, low: torch.maximum(x, x.flip(-1).masked_fill(HIDDEN, low)),
    "bound": lambda x, low: x.clamp(min=torch.zeros(5).masked_fill(HIDDEN, low)),
    "activations": lambda x, low: x.masked_fill(HIDDEN, low).sigmoid() + x.masked_fill(~HIDDEN, low).exp(),
}


@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("name", MASKED)
def test_a_mask_that_is_discarded_leaves_no_trace(name, low):
    model = custom(lambda self, x: MASKED[name](x, low)).float()
    x = torch.randn(1, 1, 5, 5, generator=torch.Generator().manual_seed(0))
    out = cn.propagate(model, cn.noisy(x, 1e-4), 2, "torch")
    slopes = torch.autograd.functional.jacobian(model, x).reshape(-1, 25)
    torch.testing.assert_close(out.mean, model(x).flatten(1))
    torch.testing.assert_close(out.cov[0] * 1e8, slopes @ slopes.T, rtol=1e-3, atol=1e-3)


def test_a_new_rule_takes_a_few_lines(monkeypatch):
    model = custom(lambda self, x: self.a(x).deg2rad())
    with pytest.raises(cn.CumulantNetError, match=r"no rule for aten\.deg2rad"):
        read_network(model, 4)
    monkeypatch.setitem(RULES, "deg2rad", [])

    @rule("deg2rad")
    def _radians(call, x):
        return x * (math.pi / 180)

    assert_faithful(model, (4,))


def test_an_image_network_is_read_as_convolutions():
    layers = nn.ZeroPad2d(1), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2)
    operations = read_network(nn.Sequential(*layers).eval(), 3 * 256**2, (3, 256, 256))
    assert all(isinstance(step, Operator) for step in operations[::2])
    assert {type(part) for step in operations[::2] for part in step.parts} == {Convolution, Rearrangement}
    assert [step.bypass for step in operations[1::2]] == [8 * 256 * 128, 8 * 128**2, 0]
