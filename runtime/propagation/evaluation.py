"""The driver: model -> operands -> Program -> backend, and then its cost or its values."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.backends.backends import NUMBA, TORCH, Backend, check_backend
from cumulantnet.runtime.base.memory import format_bytes, require_memory
from cumulantnet.runtime.base.parts import require_same_axes
from cumulantnet.runtime.frontend.network import Reader, sample_shape
from cumulantnet.runtime.frontend.stacks import read_stack
from cumulantnet.runtime.propagation.capture import CapturedProgram
from cumulantnet.runtime.propagation.costs import Plan, plan_of
from cumulantnet.runtime.propagation.lowering import Lowered, lowered
from cumulantnet.runtime.propagation.objectives import Objective
from cumulantnet.runtime.propagation.operands import InputSource, Operands, checked_like, tensors_of_map
from cumulantnet.runtime.propagation.program import Env
from cumulantnet.runtime.propagation.regression import carrying_targets, of_differences, target_variance
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.truncation import TruncationLike, as_truncation
from cumulantnet.runtime.sampling.forward import tensors_of
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics

# "auto" gives larger work to numba, which needs a fraction of torch's temporaries.
_MOST_BYTES_IN_TORCH = 2**31


class Evaluation:
    """A model, an input and an objective, ready to run. `repeats` is how often that is expected to happen."""

    def __init__(
        self,
        model: nn.Module,
        given: Cumulants | Statistics,
        objective: Objective,
        truncation: TruncationLike = 2,
        backend: str = "auto",
        input_shape: Sequence[int] | None = None,
        mask: Mask = None,
        repeats: int = 1,
    ) -> None:
        check_backend(backend)
        self.model, self.objective, self.truncation, self.mask = model, objective, as_truncation(truncation), mask
        self._backend_name, self._repeats = backend, repeats
        cumulants = given.cumulants if isinstance(given, Statistics) else given
        self.shape = sample_shape(model, cumulants.width, shape_of_samples(model, cumulants, input_shape))
        self._programs: dict[Hashable, Lowered] = {}
        # A traced model is judged by whether its input needs a gradient.
        self._readers: dict[bool, Reader] = {}
        self._lasting: Sequence[Any] | None = None
        network = self._network(cumulants)
        self.like = checked_like(network[::2], cumulants.mean)
        if repeats > 1 and _holds_the_parameters(network, model, self.shape):
            self._lasting = network
        self._take(given, network)

    def on(self, given: Cumulants | Statistics) -> Self:
        """For an input of the same width, and the model's weights as they are now."""
        other = self._copy()
        other._take(given, self._network(given.cumulants if isinstance(given, Statistics) else given))
        return other

    def with_truncation(self, truncation: TruncationLike) -> Self:
        """The model is not read again."""
        other = self._copy()
        other.truncation, other._programs = as_truncation(truncation), {}
        other._lower()
        other.backend = other._chosen_backend()
        return other

    def refresh(self) -> None:
        """Take the model's weights as they are now. What was prepared from the input stays."""
        source = self.operands.source
        self._bind(self._network(source.cumulants, has_new_weights=True), source)

    def _copy(self) -> Self:
        other = object.__new__(type(self))  # `copy.copy` would take a twentieth of a small call
        vars(other).update(vars(self))
        return other

    def _network(self, cumulants: Cumulants, has_new_weights: bool = False) -> Sequence[Any]:
        if self._lasting:
            return self._lasting
        is_tracked = any(isinstance(x, Tensor) and x.requires_grad for x in cumulants.storage.sources)
        if is_tracked not in self._readers:
            self._readers[is_tracked] = Reader(self.model, math.prod(self.shape), self.shape, is_tracked)
        return self._readers[is_tracked](has_new_weights)

    def _take(self, given: Cumulants | Statistics, network: Sequence[Any]) -> None:
        self.given, self._targets, self.target_variance = given, 0, 0.0
        if isinstance(given, Statistics) and given.joint:
            self._targets, self.target_variance, given = given.outputs, target_variance(given), of_differences(given)
        self._bind(network, InputSource(given, self.like))
        self.backend = self._chosen_backend()

    def _bind(self, network: Sequence[Any], source: InputSource) -> None:
        if self._targets:
            network = carrying_targets(network, math.prod(self.shape), self._targets, self.like)
        self.operands = Operands(network[::2], network[1::2], source)
        self._lower()

    def _lower(self) -> None:
        """A loop keeps its own Programs, and so their captures."""
        key: Hashable = None
        if self._lasting:
            key = self.operands.source.signature, torch.is_grad_enabled()
        elif self._repeats > 1:
            key = self.operands.signature
        found = self._programs.get(key)
        self.lowered = found or lowered(self.operands, self.truncation, self.mask, self.objective)
        self._is_kept = bool(found) or (self.operands.signature is not None and (self.mask is None or key is not None))
        if self._is_kept and not found and key:
            self._programs[key] = self.lowered

    def _chosen_backend(self) -> Backend:
        """It follows from this call alone, and not from what is compiled already: the backends round differently."""
        if self._backend_name == TORCH.name:
            return TORCH
        obstacle = NUMBA.obstacle(self.like)
        if self._backend_name == NUMBA.name:
            if obstacle:
                raise CumulantNetError(f"the numba backend {obstacle}")
            for block in self.lowered.schedule.blocks:
                if block.spec and block.vertex.function.torch_only:
                    raise CumulantNetError(f'{block.vertex.name} needs backend="torch" or "auto"')
            return NUMBA
        if obstacle:
            return TORCH
        pays = self._repeats >= self.lowered.break_even
        return NUMBA if pays or plan_of(self.lowered.program, TORCH).peak_bytes > _MOST_BYTES_IN_TORCH else TORCH

    @property
    def plan(self) -> Plan:
        return plan_of(self.lowered.program, self.backend)

    def capture(self) -> CapturedProgram | None:
        """It costs about eight runs, so it is for Programs that are kept."""
        return self.lowered.captured if self.backend is NUMBA and self._is_kept else None

    def run(self) -> Env:
        program, results, source = self.lowered.program, self.lowered.results, self.operands.source
        if captured := self.capture():
            captured.run(env := program.bind(self.operands), source)
        else:
            self.require_memory()
            env = program.run(self.backend, program.bind(self.operands), source)
        for value in (*results.now, *results.later):
            if value.key:  # an input that passes unchanged: the user must not get the cache's own tensor
                env[value.index] = env[value.index].clone()
        return env

    def require_memory(self) -> None:
        needed, like, schedule = self.plan.peak_bytes, self.like, self.lowered.schedule
        order = max((block.order for block in schedule.blocks), default=schedule.order)
        what = f"carrying order {order} through {self.lowered.widest} units"
        advice = "Use fewer units or groups, or a lower rank."
        if any(spec.order > 2 and not spec.factored for spec in schedule.specs):
            advice += " Order 2 and Truncation(3, wide=True) need far less."
        if like.is_cpu:
            require_memory(needed, what, advice)
        elif like.is_cuda and needed > torch.cuda.get_device_properties(like.device).total_memory:
            raise CumulantNetError(f"{what} needs {format_bytes(needed)}, more than the GPU has. {advice}")


def _holds_the_parameters(network: Sequence[Any], model: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether the maps are made of the model's own tensors and nothing else is learnt, so that one reading lasts."""
    held = {id(tensor) for step in network[::2] for tensor in tensors_of_map(step)}
    return held == set(map(id, tensors_of(model).values())) and read_stack(model, shape, math.prod(shape)) is not None


def shape_of_samples(model: nn.Module, cumulants: Cumulants, input_shape: Sequence[int] | None) -> Sequence[int] | None:
    """`input_shape` if it is given, else the shape that the input remembers, unless the model knows its own."""
    remembered = cumulants.sample_shape
    if remembered is None or input_shape is not None:
        require_same_axes(remembered, input_shape)
        return input_shape
    known = sample_shape(model, cumulants.width, None)
    if len(known) == 1 and getattr(model, "input_shape", None) is None:
        return remembered
    require_same_axes(remembered, known)
    return known
