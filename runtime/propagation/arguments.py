"""Models of several arguments and outputs, as one function from a flat input to a flat output."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.frontend.layers import SeveralOutputsError, arguments_advice
from cumulantnet.runtime.frontend.network import sample_shape
from cumulantnet.runtime.frontend.tracing.sandbox import restored
from cumulantnet.runtime.frontend.tracing.tape import tensors_in
from cumulantnet.runtime.propagation.evaluation import shape_of_samples
from cumulantnet.runtime.sampling.forward import require_separate_samples, tensors_of
from cumulantnet.runtime.statistics.cumulants import Cumulants, DiagonalStorage, OutputPart
from cumulantnet.runtime.statistics.packing import pack
from cumulantnet.runtime.statistics.statistics import Statistics

Result = TypeVar("Result")
Key = int | str
Arguments = Cumulants | tuple[Any, ...] | Mapping[Any, Any]
_MOST_TRIES = 81


class Column(NamedTuple):
    """An argument that is part of the flat input. One of whole numbers has a `dtype` to go back to."""

    shape: tuple[int, ...]
    is_noisy: bool = True
    dtype: torch.dtype | None = None


class Fixed(NamedTuple):
    """An argument that all samples share. With `is_repeated`, it is one sample, and each row gets it."""

    value: Any
    is_repeated: bool = False


class Joint(nn.Module):
    """The outputs end to end. With `cross`, the noisy inputs follow them."""

    def __init__(self, model: nn.Module, arguments: dict[Key, Column | Fixed], cross: bool) -> None:
        super().__init__()
        self.model, self.arguments, self.cross, self.training = model, arguments, cross, model.training
        self.parts: list[OutputPart] = []
        self._batch_axes: list[int] = []

    @property
    def columns(self) -> dict[Key, Column]:
        return {key: each for key, each in self.arguments.items() if isinstance(each, Column)}

    def _call(self, x: Tensor) -> tuple[Any, list[Tensor]]:
        pieces = iter(x.split([math.prod(column.shape) for column in self.columns.values()], 1))
        given, noisy = {}, []
        for key, each in self.arguments.items():
            if isinstance(each, Column):
                piece = next(pieces)
                noisy += [piece] * each.is_noisy
                given[key] = piece.reshape(len(x), *each.shape).to(each.dtype or x.dtype).clone()
            elif isinstance(value := each.value, Tensor):
                value = value.to(x) if value.is_floating_point() else value
                given[key] = value.expand(len(x), *value.shape).contiguous() if each.is_repeated else value
            else:
                given[key] = value
        named = {key: value for key, value in given.items() if isinstance(key, str)}
        return self.model(*(value for key, value in given.items() if key not in named), **named), noisy

    def forward(self, x: Tensor) -> Tensor:
        output, noisy = self._call(x)
        tensors = zip(tensors_in((output,)), self._batch_axes, strict=True)
        flat = [(tensor.movedim(axis, 0) if len(x) > 1 else tensor).reshape(len(x), -1) for tensor, axis in tensors]
        return torch.cat([*(part.to(x.dtype) for part in flat), *noisy * self.cross], 1)

    def measure(self, row: Tensor) -> None:
        """Run it on two batches, to find each output's shape and batch axis."""
        sizes = {size for each in self.arguments.values() if isinstance(each, Fixed) for size in _shape(each.value)}
        sizes.update(size for column in self.columns.values() for size in column.shape)
        counts = list(itertools.islice((count for count in itertools.count(2) if count not in sizes), 2))
        with torch.no_grad(), torch.random.fork_rng([]), restored(self.model):
            first, second = (self._call(row.expand(count, -1))[0] for count in counts)
        self._batch_axes, shapes = [], []
        for one, other in zip(tensors_in((first,)), tensors_in((second,)), strict=True):
            axes = [axis for axis, sizes in enumerate(zip(one.shape, other.shape, strict=True)) if sizes[0] != sizes[1]]
            if len(axes) != 1 or one.shape[axes[0]] != counts[0] or one.is_complex():
                raise CumulantNetError(f"an output of shape {tuple(one.shape)} is not real with one part a sample")
            self._batch_axes.append(axes[0])
            shapes.append(tuple(one.movedim(axes[0], 0).shape[1:]))
        if not shapes:
            raise CumulantNetError(f"the model must return tensors, alone or in a tuple or dict, not {first!r:.60}")
        self.parts, start, remaining = [], 0, iter(shapes)
        for name, value in _named(first, getattr(self.model, "output_names", None)):
            own = list(itertools.islice(remaining, len(tensors_in((value,)))))
            span = range(start, start := start + sum(map(math.prod, own)))
            self.parts.append(OutputPart(name, span, own[0] if len(own) == 1 and len(own[0]) > 1 else None))

    def split(self, whole: Cumulants) -> Cumulants:
        """From the cumulants of `forward` to those that the user gets."""
        outputs = self.parts[-1].span.stop
        if not self.cross:
            return whole.replace(parts=self.parts)
        if whole.order < 2:
            raise CumulantNetError("cross=True gives a covariance, so it needs order 2 or more")
        return whole.selected(range(outputs)).replace(parts=self.parts, cross=whole.cov[..., outputs:, :outputs])


def _shape(value: Any) -> Sequence[int]:
    return value.shape if isinstance(value, Tensor) else ()


def _named(output: Any, names: Sequence[str] | None) -> list[tuple[Any, Any]]:
    if isinstance(output, Mapping):
        return list(output.items())
    values = output if isinstance(output, list | tuple) else [output]
    names = getattr(output, "_fields", names)
    return list(zip(names if names and len(names) == len(values) else [None] * len(values), values, strict=True))


def are_arguments(x: Any) -> bool:
    return isinstance(x, tuple | Mapping)


def by_key(x: Any) -> dict[Key, Any]:
    given = dict(x.items() if isinstance(x, Mapping) else enumerate(x if isinstance(x, tuple) else [x]))
    return {key: torch.as_tensor(value) if isinstance(value, np.ndarray) else value for key, value in given.items()}


def flattened(
    model: nn.Module, x: Any, input_shape: Any, call: Callable[[nn.Module, Cumulants, Any], Result]
) -> Result:
    """`call(model, cumulants, input_shape)`, on the joint function where the model needs one."""
    if not are_arguments(x) and getattr(x, "sample_shape", None) != ():
        with contextlib.suppress(SeveralOutputsError):
            return call(model, x, input_shape)
    return call(*bind(model, x, input_shape), None)


def bind(
    model: nn.Module,
    x: Any,
    input_shape: Any = None,
    cross: bool = False,
    for_loops: bool = False,
    dtypes: Mapping[Key, torch.dtype] | None = None,
) -> tuple[Joint, Cumulants]:
    """`for_loops` makes each real tensor that stands for a sample part of the input, so that calls may change it."""
    given = by_key(x)
    noisy = {key: value for key, value in given.items() if isinstance(value, Cumulants)}
    if not isinstance(model, nn.Module):
        raise CumulantNetError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not noisy or any(isinstance(value, Statistics | Distribution) for value in given.values()):
        kinds = ", ".join(type(value).__name__ for value in given.values())
        raise CumulantNetError(f"expected Cumulants among the arguments, and else what has no noise, not ({kinds})")
    _require_signature(model, given)
    require_separate_samples(model)
    batch, shapes = _batch_of(noisy), _sample_shapes(model, x, noisy, input_shape)
    if not are_arguments(x):
        given = {0: x.aligned(getattr(model, "input_names", None))}
    like = next((t for t in tensors_of(model).values() if t.is_floating_point()), next(iter(noisy.values())).mean)
    # A single number may come as (batch,) or as (batch, 1).
    choices: list[Sequence[Column | Fixed]] = [
        [Column(shape, True, (dtypes or {}).get(key)) for shape in dict.fromkeys([shapes[key], shapes[key] or (1,)])]
        if key in noisy
        else _readings(value, batch, for_loops)
        for key, value in given.items()
    ]
    failures: list[Exception] = []
    for chosen in itertools.islice(itertools.product(*choices), _MOST_TRIES):
        joint = Joint(model, dict(zip(given, chosen, strict=True)), cross)
        whole = joined(joint, given)
        try:
            joint.measure(whole.mean.detach().reshape(-1, whole.width)[0].to(like))
        except (CumulantNetError, RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            failures.append(error)
        else:
            return joint, whole
    found = ", ".join(map(str, shapes.values()))
    raise CumulantNetError(f"the model fails on samples of the shapes {found}: {failures[0]}") from failures[0]


def _require_signature(model: nn.Module, given: Mapping[Key, Any]) -> None:
    named = {key: None for key in given if isinstance(key, str)}
    try:
        inspect.signature(getattr(model, "function", model.forward)).bind(*[None] * (len(given) - len(named)), **named)
    except TypeError as error:
        raise CumulantNetError(f"the arguments do not fit the model: {error}{arguments_advice(model)}") from None
    except ValueError:  # a built-in function has no signature
        pass


def _batch_of(noisy: Mapping[Key, Cumulants]) -> torch.Size:
    try:
        first, *others = {each.batch_shape for each in noisy.values()} or [torch.Size()]
        return torch.Size(np.broadcast_shapes(first, *others)) if others else first
    except ValueError:
        shapes = ", ".join(str(tuple(each.batch_shape)) for each in noisy.values())
        raise CumulantNetError(f"the arguments have different groups: their batch shapes are {shapes}") from None


def _sample_shapes(
    model: nn.Module, x: Any, noisy: Mapping[Key, Cumulants], input_shape: Any
) -> dict[Key, tuple[int, ...]]:
    if not are_arguments(x) and x.sample_shape != ():
        return {0: sample_shape(model, x.width, shape_of_samples(model, x, input_shape))}
    if input_shape is not None and not (are_arguments(input_shape) and by_key(input_shape).keys() <= by_key(x).keys()):
        raise CumulantNetError("for several arguments, input_shape is a tuple or dict like them, of shapes and None")
    stated = by_key(input_shape or ())
    shapes = {key: stated.get(key) or each.sample_shape for key, each in noisy.items()}
    return {
        key: shape if shape == () else sample_shape(nn.Identity(), noisy[key].width, shape)
        for key, shape in shapes.items()
    }


def _readings(value: Any, batch: torch.Size, for_loops: bool) -> list[Column | Fixed]:
    """What an argument without noise may mean, the likeliest first."""
    if not isinstance(value, Tensor) or not value.ndim:
        return [Fixed(value)]
    is_real, found = value.is_floating_point(), list[Column | Fixed]()

    def one_sample(shape: Sequence[int]) -> Column | Fixed:
        return Column(tuple(shape), False) if for_loops and is_real else Fixed(value.reshape(shape), True)

    if batch.numel() > 1 and value.shape[: len(batch)] == batch:
        found.append(Column(value.shape[len(batch) :], False, None if is_real else value.dtype))
    if len(value) == 1:
        found.append(one_sample(value.shape[1:]))
    return [*found, Fixed(value), one_sample(value.shape)]


def joined(joint: Joint, given: Mapping[Key, Any]) -> Cumulants:
    """The independent arguments side by side. Beside a higher order, one of order 2 counts as Gaussian."""
    columns = joint.columns
    noisy = {key: given[key] for key, column in columns.items() if column.is_noisy}
    if len(columns) == 1:
        return next(iter(noisy.values())).replace(sample_shape=None, names=None)  # type: ignore[no-any-return]
    batch, like = _batch_of(noisy), next(iter(noisy.values())).mean
    widths = [math.prod(column.shape) for column in columns.values()]
    means = [
        noisy[key].mean if key in noisy else _rows(given[key].to(like), batch, width)
        for key, width in zip(columns, widths, strict=True)
    ]
    mean = torch.cat([each.expand(*batch, -1) for each in means] if batch else means, -1)
    is_gaussian = all(each.is_gaussian or each.order == 1 for each in noisy.values())
    spans = dict(zip(columns, _spans(widths), strict=True))
    stds = {key: each.noise_std for key, each in noisy.items() if each.order > 1}
    if stds and len(batch) == 1 and all(std is not None for std in stds.values()):
        std = mean.new_zeros(max(map(len, stds.values())), sum(widths))
        for key, own in stds.items():
            std[:, spans[key]] = own
        return Cumulants.stored(DiagonalStorage(mean, std)).replace(is_gaussian=True)
    orders = [each.order for each in noisy.values()]
    tensors = [mean]
    for order in range(2, min((order for order in orders if order > 2), default=max(orders)) + 1):
        require_memory(8 * batch.numel() * sum(widths) ** order, f"the arguments' joint cumulant of order {order}")
        whole = mean.new_zeros(*batch, *[sum(widths)] * order)
        for key, each in noisy.items():
            if each.order >= order:
                block: tuple[Any, ...] = (..., *[spans[key]] * order)
                whole[block] = each[order]
        tensors.append(pack(whole, order) if order > 2 else whole)
    return Cumulants.from_packed(tensors).replace(is_gaussian=is_gaussian)


def _rows(value: Tensor, batch: torch.Size, width: int) -> Tensor:
    return value.reshape(width) if value.numel() == width else value.reshape(*batch, width)


def _spans(widths: Sequence[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(widths, initial=0)))


def each_group(joint: Joint, x: Any) -> Iterator[tuple[Any, ...] | dict[Key, Any]]:
    """The arguments of one group after another, for those that cannot be units of the state, such as indices."""
    given = by_key(x)
    batch = _batch_of({key: value for key, value in given.items() if isinstance(value, Cumulants)})

    def own(key: Key, value: Any, group: tuple[int, ...]) -> Any:
        if not isinstance(value, Cumulants):
            return value[group][None] if key in joint.columns else value
        tensors = map(value.packed, range(1, value.order + 1))
        packed = [t.expand(*batch, *t.shape[len(value.batch_shape) :])[group] for t in tensors]
        return value.replace(storage=Cumulants.from_packed(packed).storage)

    for group in np.ndindex(batch):
        found = {key: own(key, value, group) for key, value in given.items()}
        yield found if isinstance(x, Mapping) else tuple(found.values())


def stacked(groups: Sequence[Cumulants], batch: torch.Size) -> Cumulants:
    """The results for `each_group` as one. It names the finest truncation among them."""

    def stack(tensors: Sequence[Any]) -> Any:
        return None if tensors[0] is None else torch.stack(list(tensors)).unflatten(0, batch)

    finest = max(
        groups, key=lambda group: (getattr(group.truncation, "order", 0), getattr(group.truncation, "components", 0))
    )
    tensors = [stack([group.packed(order) for group in groups]) for order in range(1, finest.order + 1)]
    extras = {name: stack([getattr(group, name) for group in groups]) for name in ("error", "cross")}
    return finest.replace(storage=Cumulants.from_packed(tensors).storage, **extras)
