"""Steps of Adam in torch, on any device, and what all trainers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.propagation.outcomes import Loss


@dataclass(frozen=True)
class Outcome:
    """The loss before each good step. After a failure the model holds the last good weights."""

    losses: NDArray[np.float64]
    failed: bool
    negative_at: str | None  # None where the failure is a loss that is not finite


class Trainer(Protocol):
    def advance(self, steps: int, is_last: bool) -> Outcome: ...


class Batches:
    """Shuffled epochs, one after another, so that every batch is full."""

    def __init__(self, samples: Tensor, targets: Tensor, size: int, seed: int) -> None:
        self.samples, self.targets, self.size = samples, targets, min(size, len(samples))
        self._random, self._waiting = np.random.default_rng(seed), np.empty(0, np.int64)

    def rows(self, steps: int) -> NDArray[np.int64]:
        count = steps * self.size
        epochs = -(-max(count - len(self._waiting), 0) // len(self.samples))
        if epochs:
            self._waiting = np.concatenate(
                [self._waiting, *(self._random.permutation(len(self.samples)) for _ in range(epochs))]
            )
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken.reshape(steps, self.size)


class TorchTrainer:
    """No step waits for the device: failures are noted there, and read once a chunk."""

    def __init__(
        self, evaluate: Callable[[Any], Loss], parameters: list[Tensor], lr: float, batches: Batches | None
    ) -> None:
        self._evaluate, self._parameters, self._batches = evaluate, parameters, batches
        # The fused kernel ignores strides.
        fused = all((p.is_cpu or p.is_cuda) and p.is_contiguous() for p in parameters)
        self._optimiser = torch.optim.Adam(parameters, float(lr), fused=fused)
        self._last_good = [parameter.detach().clone() for parameter in parameters]
        self._healthy = torch.ones((), dtype=torch.bool, device=parameters[0].device)

    def step(self, rows: Tensor | None, update: bool) -> tuple[Loss, Tensor]:
        """The loss before the step, and for the loss and each margin whether it was good."""
        self._optimiser.zero_grad()
        with torch.set_grad_enabled(update):
            result = self._evaluate(rows)
        value = result.value.detach()
        verdicts = torch.stack([value.isfinite(), *(~(margin < 0) for margin in result.margins.values())])
        self._healthy = self._healthy & verdicts.all()
        for parameter, good in zip(self._parameters, self._last_good, strict=True):
            torch.where(self._healthy, parameter.detach(), good, out=good)
        if update and (not value.is_cpu or self._healthy):
            if not result.value.requires_grad:
                raise CumulantNetError("the loss depends on no parameter that requires a gradient")
            result.value.backward(inputs=self._parameters)
            self._optimiser.step()
            self._optimiser.zero_grad()
        return Loss(value, result.margins), verdicts

    def advance(self, steps: int, is_last: bool) -> Outcome:
        count, device = steps + is_last, self._healthy.device
        rows = torch.from_numpy(self._batches.rows(count)).to(device) if self._batches else [None] * count
        taken = []
        for step in range(count):
            taken.append(self.step(rows[step], step < steps))
            if device.type == "cpu" and not taken[-1][1].all():
                break
        losses = torch.stack([result.value for result, _ in taken]).cpu().double().numpy()
        verdicts = torch.stack([verdict for _, verdict in taken]).cpu().numpy()
        if verdicts.all():
            return Outcome(losses[:steps], False, None)
        with torch.no_grad():
            for parameter, good in zip(self._parameters, self._last_good, strict=True):
                parameter.copy_(good)
        step, check = np.argwhere(~verdicts)[0]
        return Outcome(losses[:step], True, [None, *taken[step][0].margins][check])
