"""The real model as a function of rows. Its own random draws come from a seed, and leave torch's state alone."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.frontend.layers import SeveralOutputsError, arguments_advice
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.sampling.inputs import Inputs

_ROWS_A_CALL, _PROBE_ROWS = 2048, 4
_LARGEST_COPY = 2**25  # entries of a model's weights


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def require_finite_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise CumulantNetError(f"the model's parameter {name} has no values yet: run the model once")
        if parameter.numel() and not parameter.is_meta and not math.isfinite(parameter.detach().abs().max()):
            raise CumulantNetError(f"the model's parameter {name} holds NaN or infinity")


class Forward:
    """`like` has the model's dtype and device."""

    output_dtype: torch.dtype

    def __init__(self, model: nn.Module, shape: Sequence[int], like: Tensor, inputs: Inputs, seed: int) -> None:
        require_separate_samples(model)
        self.model, self.shape, self.like = model, tuple(shape), like
        self._seeds = np.random.default_rng(seed)
        self._weights: dict[str, Tensor] | None = None  # in place of the model's own
        self.draws_once_a_call = False  # as a layer that draws its weights does

        normals = torch.randn(1, _PROBE_ROWS, inputs.dimensions, generator=private_generator(seed), device="cpu")
        self._probe = inputs[:1].rows(normals)[0]
        with self._seeded(0):
            untouched = self._random_state()
            self._answer = self._call(self._probe.clone())
            self.is_random = not torch.equal(untouched, self._random_state())
            self._has_own_generator = not self.is_random and not self._gives_the_answer()
            self.is_random |= self._has_own_generator
            if not self.is_random:
                self._require_no_mixing()
        self.outputs = self._answer.shape[1]
        tensors = tensors_of(model)
        self.size = sum(tensor.numel() for tensor in tensors.values())
        self._copies = {name: t.detach().clone() for name, t in tensors.items()} if self.size <= _LARGEST_COPY else {}

    def __call__(self, rows: Tensor) -> Tensor:
        """(groups, replicates, points, width) to (groups, replicates, points, outputs)."""
        if not self.is_random:
            return self.of_rows(rows.flatten(0, 2)).reshape(*rows.shape[:3], -1)
        # No call serves two replicates, so they are independent whatever a call shares among its rows.
        calls = rows.permute(1, 2, 0, 3).flatten(0, 1) if self.draws_once_a_call else rows.permute(1, 2, 0, 3)
        with self._seeded(int(self._seeds.integers(2**63))):
            outputs = torch.stack([self.of_rows(part.flatten(0, -2)) for part in calls])
        return outputs.view(*rows.shape[1:3], len(rows), -1).permute(2, 0, 1, 3)

    def of_rows(self, rows: Tensor) -> Tensor:
        return cat_rows(map(self._call, rows.split(_ROWS_A_CALL)), len(rows))

    def as_it_was(self, seed: int) -> "Forward":
        """The model of the first call, though it may have been trained since."""
        earlier = copy.copy(self)
        earlier._seeds = np.random.default_rng(seed)
        require_separate_samples(self.model)
        for earlier._weights in (None, self._copies):
            with self._seeded(0), contextlib.suppress(CumulantNetError):
                if self._has_own_generator or earlier._gives_the_answer():
                    return earlier
        raise CumulantNetError("the model has changed since predict was called: call predict again")

    def _call(self, rows: Tensor) -> Tensor:
        samples = rows.to(self.like.dtype).reshape(len(rows), *self.shape)
        try:
            if self._weights:
                outputs = torch.func.functional_call(self.model, self._weights, samples)
            else:
                outputs = self.model(samples)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise CumulantNetError(
                f"the model fails on samples of shape {self.shape}: {error}{arguments_advice(self.model)}"
            ) from error
        if not isinstance(outputs, Tensor) or outputs.is_complex():
            kind = SeveralOutputsError if isinstance(outputs, tuple | list | dict) else CumulantNetError
            raise kind(f"the model must return one tensor of real numbers, not {outputs!r:.60}")
        if len(rows) > 1 and outputs.shape[:1] != (len(rows),):
            raise CumulantNetError(f"the model gives the shape {tuple(outputs.shape)} for {len(rows)} samples")
        self.output_dtype = outputs.dtype if outputs.is_floating_point() else torch.float64
        return outputs.reshape(len(rows), -1).to(rows.dtype)

    def not_finite(self) -> CumulantNetError:
        require_finite_parameters(self.model)
        return CumulantNetError(f"on samples of this input the model's output is NaN, or overflows {self.like.dtype}")

    def _gives_the_answer(self) -> bool:
        found = self._call(self._probe.clone())
        rounding = 0 if self.like.is_cpu else 8 * torch.finfo(self.like.dtype).eps * float(self._answer.abs().max())
        return found.shape == self._answer.shape and torch.allclose(found, self._answer, 0, rounding, equal_nan=True)

    def _require_no_mixing(self) -> None:
        change = (self._call(self._probe[:2].clone()) - self._answer[:2]).abs().max()
        rounding = max(1e-3, torch.finfo(self.like.dtype).eps ** 0.5) * self._answer.abs().max()
        if change > rounding:
            raise CumulantNetError("the model's output for one sample depends on the other samples of its batch")

    def _generator(self) -> torch.Generator:
        device = self.like.device
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    def _random_state(self) -> Tensor:
        return torch.cat([torch.default_generator.get_state(), self._generator().get_state()])

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        states = {generator: generator.get_state() for generator in (torch.default_generator, self._generator())}
        try:
            for generator in states:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in states.items():
                generator.set_state(state)


def require_separate_samples(model: nn.Module) -> None:
    """Before any call, which would change the running statistics."""
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and layer.training:
            raise CumulantNetError(f"the batch norm {name!r} mixes the samples of a batch: call model.eval() first")
