"""Invertible networks: affine maps and quadratic couplings, from data to a standard Gaussian."""

import math
from collections.abc import Iterator

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor, whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.names import column_names, matched
from cumulantnet.runtime.networks.models import private_generator


class InvertibleAffine(nn.Module):
    """exp(generator) frame (x - centre) + bias, which is never singular.

    The frame and the centre are not learnt. They take up the data's units, so that one learning rate serves all data.
    """

    frame: Tensor
    centre: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.generator, self.bias = nn.Parameter(torch.zeros(width, width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("frame", torch.eye(width))
        self.register_buffer("centre", torch.zeros(width))

    @property
    def weight(self) -> Tensor:
        return self.generator.matrix_exp() @ self.frame

    def forward(self, x: Tensor) -> Tensor:
        x = x - self.centre
        return nn.functional.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))

    def inverse(self, h: Tensor) -> Tensor:
        weight = torch.linalg.solve(self.frame, (-self.generator).matrix_exp())
        return nn.functional.linear(h - self.bias, weight, self.centre)

    def log_determinant(self) -> Tensor:
        return self.generator.trace() + self.frame.slogdet()[1]

    def extra_repr(self) -> str:
        return str(self.width)


class QuadraticCoupling(nn.Module):
    """(h1, h2) -> (h1, h2 + chi[h1, h1]). At an odd width, h1 is the larger half."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.kept = width, (width + 1) // 2
        self.chi = nn.Parameter(torch.zeros(width // 2, self.kept, self.kept))

    def _bend(self, h: Tensor) -> Tensor:
        kept = h[..., : self.kept]
        products = (kept[..., None] * kept[..., None, :]).flatten(-2)
        return nn.functional.pad(nn.functional.linear(products, self.chi.flatten(1).to(h.dtype)), (self.kept, 0))

    def forward(self, h: Tensor) -> Tensor:
        return h + self._bend(h)

    def inverse(self, z: Tensor) -> Tensor:
        return z - self._bend(z)

    def extra_repr(self) -> str:
        return str(self.width)


class Invertible(nn.Sequential):
    def parts(self) -> Iterator[InvertibleAffine | QuadraticCoupling]:
        for layer in self:
            if not isinstance(layer, InvertibleAffine | QuadraticCoupling):
                raise CumulantNetError(f"a flow holds only affine maps and couplings, and not {type(layer).__name__}")
            yield layer

    @property
    def width(self) -> int:
        return next(self.parts()).width

    @property
    def depth(self) -> int:
        return sum(isinstance(layer, QuadraticCoupling) for layer in self)

    def inverse(self, z: Tensor | ArrayLike) -> Tensor:
        x = self._rows(z)
        for layer in reversed(list(self.parts())):
            x = layer.inverse(x)
        return x

    def log_prob(self, x: Tensor | ArrayLike) -> Tensor:
        """(..., width) -> (...)."""
        columns = matched(getattr(self, "input_names", None), column_names(x)) or slice(None)
        return -self.in_nats(self(self._rows(x)[..., columns]).square().sum(-1))

    def in_nats(self, squared_error: Tensor) -> Tensor:
        """From |f(x)|^2 to -log p(x). A coupling keeps volumes, so the Jacobian is the same everywhere."""
        growth = sum(layer.log_determinant() for layer in self.parts() if isinstance(layer, InvertibleAffine))
        return (squared_error + self.width * math.log(2 * math.pi)) / 2 - growth

    @torch.no_grad()
    def sample(self, count: int, seed: int | None = 0) -> Tensor:
        """(count, width)."""
        count, generator = whole_number(count, "count", least=0), private_generator(seed)
        require_memory(8 * count * self.width * (4 + self.width // 4), f"drawing {count:,} rows", "Draw them in parts.")
        return self.inverse(torch.randn(count, self.width, generator=generator, dtype=torch.float64, device="cpu"))

    def _rows(self, given: Tensor | ArrayLike) -> Tensor:
        rows = (given if isinstance(given, Tensor) else finite_tensor(given, "rows")).to(next(self.parameters()))
        if rows.shape[-1:] != (self.width,):
            raise CumulantNetError(f"the flow takes rows of {self.width} numbers, not a tensor of {tuple(rows.shape)}")
        return rows


class InFloat64(nn.Module):
    """A flow, as its diagrams read it. Whitening a fourth cumulant loses the fourth power of the data's condition."""

    def __init__(self, flow: nn.Module) -> None:
        super().__init__()
        self._flow = (flow,)  # no submodule, so that the buffer gives the type
        self.register_buffer("like", next(flow.parameters()).new_zeros(1, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        z: Tensor = self._flow[0](x)
        return z


def require_flow(model: nn.Module, width: int) -> Invertible:
    if not isinstance(model, Invertible):
        raise CumulantNetError(f"the likelihood is that of a flow, from cn.flow, and this is a {type(model).__name__}")
    if model.width != width:
        raise CumulantNetError(f"the flow has the width {model.width}, but the data has {width}")
    return model
