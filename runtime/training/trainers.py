"""Steps of any torch optimiser, on any device, and what all trainers share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.propagation.outcomes import Loss
from cumulantnet.runtime.training.batches import Batches, DrawnBatches
from cumulantnet.runtime.training.descent import Descent


@dataclass(frozen=True)
class Outcome:
    """The loss before each good step. After a failure the model holds the last good weights."""

    losses: NDArray[np.float64]
    failed: bool
    negative_at: str | None  # None where the failure is a loss that is not finite


class Trainer(Protocol):
    def advance(self, steps: int, is_last: bool) -> Outcome: ...


class TorchTrainer:
    """No step waits for the device: failures are noted there, and read once a chunk.

    `batches(n)` gives what `evaluate` takes in each of the next n steps.
    """

    def __init__(
        self,
        evaluate: Callable[[Any], Loss],
        parameters: list[Tensor],
        descent: Descent,
        batches: Callable[[int], Iterable[Any]] = range,
    ) -> None:
        self._evaluate, self._parameters, self._batches, self._descent = evaluate, parameters, batches, descent
        self._optimiser, self._done = descent.start(parameters), 0
        self._last_good = [parameter.detach().clone() for parameter in parameters]
        self._healthy = torch.ones((), dtype=torch.bool, device=parameters[0].device)

    def step(self, batch: Any, update: bool) -> tuple[Loss, Tensor]:
        """The loss before the step, and for the loss and each margin whether it was good."""
        with torch.set_grad_enabled(update):
            result = self._evaluate(batch)
        value = result.value.detach()
        verdicts = torch.stack([value.isfinite(), *(~(margin < 0) for margin in result.margins.values())])
        self._healthy = self._healthy & verdicts.all()
        if not value.is_cpu or self._healthy:
            for parameter, good in zip(self._parameters, self._last_good, strict=True):
                good.copy_(parameter.detach() if value.is_cpu else torch.where(self._healthy, parameter.detach(), good))
            if update:
                self._update(batch, [result.value])
        return Loss(value, result.margins), verdicts

    def _update(self, batch: Any, evaluated: list[Tensor]) -> None:
        def closure() -> Any:  # L-BFGS calls it more than once
            value = evaluated.pop() if evaluated else self._evaluate(batch).value
            if not value.requires_grad:
                raise CumulantNetError("the loss depends on no parameter that requires a gradient")
            self._forget_gradients()
            value.backward(inputs=self._parameters)
            return value.detach()

        groups, factor = self._optimiser.param_groups, self._descent.factor(self._done)
        rates = [group["lr"] for group in groups]
        try:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate if rate is None else rate * factor
            self._optimiser.step(closure)
        finally:  # the optimiser may be the user's
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        self._forget_gradients()
        self._done += 1

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def advance(self, steps: int, is_last: bool) -> Outcome:
        taken = []
        for step, batch in enumerate(self._batches(steps + is_last)):
            taken.append(self.step(batch, step < steps))
            if self._healthy.is_cpu and not self._healthy:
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


def on_batches(
    model: nn.Module, objective: str, parameters: list[Tensor], descent: Descent, batches: Batches | DrawnBatches
) -> Trainer:
    return TorchTrainer(lambda batch: Loss(batch.loss(model, objective), {}), parameters, descent, batches)
