"""Models that several test files use."""

import torch
from torch import nn

import cumulantnet as cn


def randomised(model, seed=0):
    """The model in float64 and eval mode, with seeded parameters and running statistics."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.double().state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
            scale = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.5
            tensor.copy_(noise.abs() + 0.5 if name.endswith("running_var") else scale * noise)
    return model.eval()


def every_layer():
    """Each layer that a model file can hold, with arguments other than the defaults. It takes 32 inputs."""
    images = nn.Sequential(
        nn.Unflatten(1, (2, 4, 4)),
        nn.Conv2d(2, 4, 3, padding=2, dilation=2, groups=2, padding_mode="circular"),
        nn.BatchNorm2d(4, eps=0.01),
        nn.LeakyReLU(0.2),
        nn.Dropout2d(0.1),
        nn.AvgPool2d(2, stride=1, divisor_override=3),
        nn.AdaptiveAvgPool2d((None, 2)),
        nn.Flatten(2),
    )
    signals = nn.Sequential(
        nn.Conv1d(4, 2, 2, bias=False),
        nn.BatchNorm1d(2, affine=False),
        nn.ELU(0.5),
        nn.Dropout1d(0.2),
        nn.AvgPool1d(2, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool1d(3),
        nn.Flatten(),
    )
    smooth = [nn.GELU("tanh"), nn.SiLU(), nn.Softplus(2.0, 10.0), nn.Tanh(), nn.Sigmoid()]
    polynomials = [cn.Quadratic(0.3), cn.Polynomial([0.1, 1, 0, -0.2])]
    rest = [nn.ReLU(inplace=True), nn.Dropout(0.3), nn.AlphaDropout(0.1), nn.Identity(), nn.Linear(5, 3)]
    return nn.Sequential(images, signals, nn.Linear(6, 5), *smooth, *polynomials, *rest)


class Custom(nn.Module):
    """A module of width 4 whose forward is the given function."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh()
        self.register_buffer("gain", torch.ones(4))

    def forward(self, x):
        return self.function(self, x)


class ResidualBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm, self.act = nn.BatchNorm2d(channels), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.act(self.norm(self.first(x))))
        out += x
        return self.act(out)


class ResidualNet(nn.Module):
    """Takes images of shape (1, 4, 4)."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Conv2d(1, 2, 3, padding=1), ResidualBlock(2), nn.Linear(8, 3)

    def forward(self, x):
        x = self.block(torch.relu(self.stem(x)))
        return self.head(torch.flatten(nn.functional.avg_pool2d(x, 2), 1))
