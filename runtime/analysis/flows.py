"""`flow`, and what a flow has learnt: the couplings of its log-density, and the cumulants of its distribution."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet._base.pickling import public
from cumulantnet.runtime.analysis.hermite import symmetrised
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.networks.invertible import Invertible, InvertibleAffine, QuadraticCoupling
from cumulantnet.runtime.networks.models import checked_dtype, private_generator
from cumulantnet.runtime.propagation.propagation import propagate
from cumulantnet.runtime.statistics.cumulants import Cumulants

_MOST_DEPTH, _MOST_COUPLING_ORDER, _MOST_CARRIED = 100, 24, 6


@public(InvertibleAffine, QuadraticCoupling)
class Flow(Invertible):
    """Maps data to a standard Gaussian. It also has `inverse`, `log_prob` and `sample`."""

    @without_autocast
    def couplings(self, order: int) -> list[Tensor]:
        """[A0, ..., A_order], symmetric, with log p(x) = sum_n A_n[x, ..., x]. They end at order 2^(depth + 1).

        They are the tree diagrams: those of the mean at a point, with a power series in x on every line.
        """
        order = whole_number(order, "order", least=0, most=_MOST_COUPLING_ORDER)
        like, width = next(self.parameters()), self.width
        what = f"the couplings of order {order} in {width} dimensions"
        require_memory(8 * like.element_size() * width ** (order + 1), what, "Ask for a lower order.")
        series = [like.new_zeros(width, 1), torch.eye(width).to(like)][: order + 1]  # term n is (width, width^n)
        for layer in self.parts():
            if isinstance(layer, InvertibleAffine):
                series = [layer(series[0].T).T, *(layer.weight @ term for term in series[1:])]
            else:
                vertex = functools.partial(_bent, layer)
                bends = _squared(series, vertex, order)
                series = [bend + series[n] if n < len(series) else bend for n, bend in enumerate(bends)]
        constant, *squares = _squared(series, lambda one, other: one.T @ other, order)
        terms = [-self.in_nats(constant), *(-square / 2 for square in squares)]
        terms += [like.new_zeros(width**n) for n in range(len(terms), order + 1)]
        return [symmetrised(term.reshape(1, *[width] * n))[0] for n, term in enumerate(terms)]

    def cumulants(self, order: int) -> Cumulants:
        """Exact: a standard Gaussian is propagated through the inverse, and every coupling doubles the order needed."""
        order, like = whole_number(order, "order"), next(self.parameters())
        if (carried := order * 2 ** max(self.depth - 1, 0)) > _MOST_CARRIED:
            raise AccuracyError(
                f"order {order} at depth {self.depth} would carry order {carried}, and the limit is {_MOST_CARRIED}. "
                "Estimate the cumulants from flow.sample instead"
            )
        gaussian = Cumulants(like.new_zeros(self.width), torch.eye(self.width).to(like), gaussian=True)
        found = propagate(_Inverse(self), gaussian, max(carried, 2), "torch", order=order)
        return found.replace(names=getattr(self, "input_names", None), error=like.new_zeros(()))


class _Inverse(nn.Module):
    def __init__(self, flow: Invertible) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, z: Tensor) -> Tensor:
        return self.flow.inverse(z)


def _bent(layer: QuadraticCoupling, one: Tensor, other: Tensor) -> Tensor:
    bend = one[: layer.kept].T @ layer.chi @ other[: layer.kept]
    return nn.functional.pad(bend, (0, 0, 0, 0, layer.kept, 0))


def _squared(series: Sequence[Tensor], vertex: Callable[[Tensor, Tensor], Tensor], order: int) -> list[Tensor]:
    """The terms of vertex(series, series), up to `order`."""
    last = len(series) - 1
    return [
        functools.reduce(
            torch.add, (vertex(series[k], series[n - k]).flatten(-2) for k in range(max(n - last, 0), min(n, last) + 1))
        )
        for n in range(min(2 * last, order) + 1)
    ]


@torch.no_grad()
def flow(width: int, depth: int = 1, seed: int | None = 0, dtype: torch.dtype | None = None) -> Flow:
    """`depth` affine maps, each followed by a quadratic coupling. It starts as a mildly bent random distribution."""
    if whole_number(width, "width") == 1:
        raise CumulantNetError("a flow needs a width of 2 or more, since a coupling bends one half by the other")
    width, depth, dtype = int(width), whole_number(depth, "depth", most=_MOST_DEPTH), checked_dtype(dtype)
    require_memory(2 * (depth + 1) * width**3, f"a flow of width {width:,}", "Use fewer dimensions.")
    generator, made = private_generator(seed), Flow()

    def draw(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=torch.float64, device="cpu")

    for _ in range(depth):
        affine, coupling = InvertibleAffine(width).to(dtype), QuadraticCoupling(width).to(dtype)
        affine.frame.copy_(torch.linalg.qr(draw(affine.frame)).Q)
        # Deep flows start gentler, or their tails would overflow.
        for tensor, std in ((affine.generator, width**-0.5), (affine.bias, 1), (coupling.chi, 2 / coupling.kept)):
            tensor.copy_(0.25 * std / depth * draw(tensor))
        made.extend([affine, coupling])
    return made
