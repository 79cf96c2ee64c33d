"""`ensemble`: the kernel and the tangent kernel of a random network, as series in 1/width."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError, ValidityError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.progress import progress
from cumulantnet._base.spec import EnsembleSpec
from cumulantnet._support.ensemble_pairs import Memo, Network, Pairs
from cumulantnet._support.gaussian_averages import VertexError
from cumulantnet._support.interface import Colours
from cumulantnet.runtime.backends.kernels import ensemble_kernel
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.ensembles.architecture import read_ensemble
from cumulantnet.runtime.ensembles.fluctuations import TANGENT_COVARIANCE, terms_of, whole_cumulant

Scales = float | Sequence[float] | Tensor

MOST_ORDER, _MOST_FOR_NTK, _MOST_FOR_NTK_COV = 5, 4, 3
# The estimated relative errors that the default allows.
_KERNEL_LIMIT, _NTK_LIMIT, _FLUCTUATION_LIMIT = 0.01, 0.03, 0.1
_PROBES, _HIGHEST_CHOSEN = 8, 3
_ENTRIES_OF_ALL_LAYERS = 2**22  # a smaller result is kept for every layer, and not only for the one that is read
_MOST_REMEMBERED = 2**26  # entries of all layers' kernels, of which half are kept
_ENTRIES_A_TABLE = 1024  # of Hermite coefficients, for an input in a layer


def ensemble(
    model: nn.Module,
    inputs: Tensor | ArrayLike,
    weight_std: Scales = 1.0,
    bias_std: Scales = 0.0,
    order: int | None = None,
) -> "Ensemble":
    """Averages over the weights of a dense network, on `inputs` (P, d), through 1/width^order.

    Weights are N(0, weight_std^2 / fan-in) and biases N(0, bias_std^2), with one scale for all linear layers or one for
    each. The model gives only widths and activations. With no `order`, it is the lowest whose estimated error is under
    1%, or the call raises `AccuracyError`. Results are computed when they are read, and are differentiable by the
    inputs and the scales.
    """
    named = None if order is None else whole_number(order, "order", 0, MOST_ORDER)
    network = read_ensemble(model, inputs, weight_std, bias_std)
    is_single = getattr(inputs, "dtype", None) == torch.float32
    like = inputs.new_empty(0) if isinstance(inputs, Tensor) and is_single else network.inputs.new_empty(0)
    return Ensemble(WidthSeries(network, like.to(getattr(inputs, "device", "cpu")), named), len(network.layers))


class WidthSeries:
    """What the layers of one ensemble share. A layer is counted by the activations before it."""

    def __init__(self, network: Network, like: Tensor, order: int | None) -> None:
        self.network, self.like, self.is_named = network, like, order is not None
        self._tracks = torch.is_grad_enabled()
        self._means: dict[tuple[int, bool, int | None], Tensor] = {}
        self._probes: dict[bool, Tensor] = {}
        self._memo = Memo([], {})
        if order is None:
            order = _lowest(lambda k: self.error(-1, k), range(_HIGHEST_CHOSEN + 1), _KERNEL_LIMIT, "the kernel")
        self.order = order

    @contextlib.contextmanager
    def computing(self, tracks: bool = True) -> Iterator[None]:
        """Under the modes of the call, whenever a result is read."""
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(self._tracks and tracks):
                yield
        except VertexError as error:
            raise CumulantNetError(str(error)) from None

    def up_to(self, layer: int) -> Network:
        return self.network._replace(layers=self.network.layers[:layer])

    def means(self, layer: int, order: int, has_tangents: bool) -> Tensor:
        """(order + 1, P, P). The tangent kernel's chain gives the kernel too."""
        count, depth = len(self.network.inputs), len(self.network.layers)
        entries = (1 + has_tangents) * (order + 1) * count**2
        for tangents, only in itertools.product({has_tangents, True}, (None, layer)):
            if (found := self._means.get((order, tangents, only))) is not None:
                return found[layer if only is None else 0, int(has_tangents)]
        only = None if entries * (depth + 1) <= _ENTRIES_OF_ALL_LAYERS else layer
        needed = entries + 2 * count**2 + _ENTRIES_A_TABLE * count * (only or depth) * (order + 1)
        require_memory(8 * needed, f"the kernel of {count:,} inputs through order {order}", "Use fewer inputs.")
        with self.computing(), progress("Averaging over weights", count**2) as task:
            is_small = only in (None, depth) and not order and depth * count**2 <= _MOST_REMEMBERED
            memo = self._memo if is_small and not self.network.requires_grad else None
            pairs = _pairs(self.up_to(depth if only is None else only), order, has_tangents, memo)
            self._means[order, has_tangents, only] = _finite(pairs.means(only or 0, task.advance))
        return self.means(layer, order, has_tangents)

    @cached_property
    def probe(self) -> Network:
        """On a few of the inputs, from the shortest to the longest."""
        inputs = self.network.inputs.detach()
        ranks = torch.linspace(0, len(inputs) - 1, min(len(inputs), _PROBES), device="cpu").round().long()
        return self.network._replace(inputs=inputs[inputs.norm(dim=1).argsort(stable=True)[ranks]])

    def error(self, layer: int, order: int, has_tangents: bool = False) -> float:
        """The size of the next two terms. One alone may vanish by chance, but serves where two would be slow."""
        most = _MOST_FOR_NTK if has_tangents else MOST_ORDER
        last = min(max(order + 1, min(order + 2, most - 1)), most)
        if has_tangents not in self._probes or self._probes[has_tangents].shape[1] <= last:
            with self.computing(tracks=False):
                self._probes[has_tangents] = _pairs(self.probe, last, has_tangents).means(0)[:, -1]
        return _next_terms(self._probes[has_tangents][layer, : last + 1], min(order, last - 1))

    def fluctuation_order(self, layer: int, wanted: tuple[Colours, ...], most: int, what: str) -> int:
        require_at_most(self.order, most, f"the order of {what}")
        if self.is_named:
            return self.order

        def error(order: int) -> float:
            """From single inputs."""
            spec, probe = EnsembleSpec(order + 1, wanted), self.probe._replace(layers=self.network.layers[:layer])
            pairs = Pairs(probe, ensemble_kernel(spec), spec.order, wanted == TANGENT_COVARIANCE)
            return _next_terms(pairs.alone(lambda states: terms_of([*states][-1], spec)), order)

        with self.computing(tracks=False):
            orders = range(min(max(self.order, len(wanted[0]) - 1), most - 1), most)
            return _lowest(error, orders, _FLUCTUATION_LIMIT, what)

    def fluctuation(self, layer: int, wanted: tuple[Colours, ...], most: int, what: str) -> Tensor:
        spec = EnsembleSpec(self.fluctuation_order(layer, wanted, most, what), wanted)
        with self.computing():
            return _finite(whole_cumulant(self.up_to(layer), spec)).to(self.like)


def _pairs(network: Network, order: int, has_tangents: bool, memo: Memo | None = None) -> Pairs:
    kernel = ensemble_kernel(EnsembleSpec(order, (("tt" if has_tangents else "zz",),)))
    return Pairs(network, kernel, order, has_tangents, memo)


def _next_terms(terms: Tensor, order: int) -> float:
    """Their norms over that of the sum through `order`."""
    terms = terms.flatten(1) / terms.abs().max().clamp(min=1e-300)
    rest = terms[order + 1 :].norm(dim=1).sum()
    return float((rest / terms[: order + 1].sum(0).norm()).nan_to_num(torch.inf, torch.inf)) if rest else 0.0


def _lowest(error: Callable[[int], float], orders: range, limit: float, what: str) -> int:
    errors: dict[int, float] = {}
    for order in orders:
        errors[order] = error(order)
        if errors[order] < limit:
            return order
        if errors[order] > max(1, errors.get(order - 1, 1e3)):  # the series has turned
            break
    best = min(errors, key=errors.__getitem__)
    raise AccuracyError(
        f"depth over width is too large for the series in 1/width: the estimated error of {what} is at best "
        f"{errors[best]:.1%}, at order {best}, and the limit is {limit:.0%}. Use wider or fewer layers, or name an "
        "order, which is not checked."
    )


def _finite(values: Tensor) -> Tensor:
    if not all(end.isfinite() for end in values.detach().aminmax()):
        raise ValidityError("the series overflows: lower the scales, the depth or the inputs")
    return values


class Ensemble:
    """The pre-activations of one linear layer, over random weights. P is the number of inputs.

    With no order named, the tangent kernel and the fluctuations take further orders where they need them.
    """

    def __init__(self, series: WidthSeries, layer: int) -> None:
        self._series, self._layer = series, layer

    @property
    def order(self) -> int:
        return self._series.order

    @property
    def error(self) -> float:
        """The kernel's estimated relative error, in Frobenius norm."""
        return self._series.error(self._layer, self.order)

    @cached_property
    def layers(self) -> list["Ensemble"]:
        """One for each linear layer, up to this one."""
        return [*(Ensemble(self._series, layer) for layer in range(self._layer)), self]

    @cached_property
    def kernel_terms(self) -> Tensor:
        """(order + 1, P, P): the part of each power of 1/width."""
        return self._terms(self.order, has_tangents=False)

    @cached_property
    def kernel(self) -> Tensor:
        """(P, P): E[z[a] z[b]] of one unit."""
        return self._sum(self.kernel_terms)

    @cached_property
    def ntk_terms(self) -> Tensor:
        series, order = self._series, self.order
        require_at_most(order, _MOST_FOR_NTK, "the order of the tangent kernel")
        if not series.is_named:
            orders = range(order, _MOST_FOR_NTK)
            order = _lowest(lambda k: series.error(self._layer, k, True), orders, _NTK_LIMIT, "the tangent kernel")
        return self._terms(order, has_tangents=True)

    @cached_property
    def ntk(self) -> Tensor:
        """(P, P): the mean tangent kernel of one unit, by parameters that are standard normal."""
        return self._sum(self.ntk_terms)

    def cumulant(self, m: int) -> Tensor:
        """(P, P) * m: of the empirical kernel, which is a unit's covariance given the layer before."""
        if whole_number(m, "m", most=MOST_ORDER + 1) == 1:
            return self.kernel
        return self._series.fluctuation(self._layer, (("zz",) * m,), MOST_ORDER, f"cumulant {m}")

    @cached_property
    def ntk_cov(self) -> Tensor:
        """(P, P, P, P): the covariance of one unit's tangent kernel."""
        what = "the tangent kernel's covariance"
        return self._series.fluctuation(self._layer, TANGENT_COVARIANCE, _MOST_FOR_NTK_COV, what)

    def _terms(self, order: int, has_tangents: bool) -> Tensor:
        with self._series.computing():
            return self._series.means(self._layer, order, has_tangents).to(self._series.like)

    def _sum(self, terms: Tensor) -> Tensor:
        with self._series.computing():
            return terms.sum(0) if len(terms) > 1 else terms[0]

    def __repr__(self) -> str:
        return f"Ensemble(inputs={len(self._series.network.inputs)}, depth={self._layer}, order={self.order})"
