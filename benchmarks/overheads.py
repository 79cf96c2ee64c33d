"""Small calls beside what they replace: `python -m benchmarks.overheads`."""

import functools
import time

import torch
from torch import Tensor, nn

import cumulantnet as cn
from benchmarks.digit_networks import pooling
from benchmarks.timing import interleaved, processor

_STEPS, _NOISE, _SECONDS = 20, 0.1, 3.0


class Dynamics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = cn.mlp([6, 32, 4], nn.Tanh(), seed=0)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return state + 0.1 * self.net(torch.cat([state, action], 1))


def rollout(with_gradient: bool) -> str:
    model, actions = Dynamics().requires_grad_(with_gradient), torch.randn(_STEPS, 2)
    start = cn.Cumulants(torch.zeros(4), 0.1 * torch.eye(4))

    def roll(step: nn.Module | functools.partial) -> None:
        state = start
        for action in actions:
            state = step((state, action))
        if with_gradient:
            state.cov.sum().backward()
            with torch.no_grad():  # as in training, each rollout has new weights
                model.net[0].bias += 1e-3

    steps = cn.compile(model, (start, actions[0]), 2), functools.partial(cn.propagate, model, truncation=2)
    compiled, plain = interleaved([functools.partial(roll, step) for step in steps], _SECONDS, time.process_time)
    title = f"A rollout{' with its gradient' * with_gradient}"
    return f"{title}: {1e3 * compiled / _STEPS:.2f} ms a step; propagate takes {plain / compiled:.0f} times as long"


@torch.no_grad()
def chances(name: str, model: nn.Module, image: Tensor, tolerance: float) -> str:
    def ours() -> Tensor:
        return cn.predict(model, cn.noisy(image, _NOISE), tolerance).probabilities

    def plain() -> tuple[Tensor, ...]:
        outputs = model(image + _NOISE * torch.randn(round(tolerance**-2), *image.shape[1:]))
        return outputs.mean(0), outputs.T.cov(), outputs.argmax(1).bincount()

    own, theirs = interleaved([ours, plain], _SECONDS, time.process_time)
    return f"Chances, {name}, at {tolerance}: {1e3 * own:.0f} ms, {own / theirs:.2f} times plain sampling of as many"


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{processor()}, 1 thread, in CPU time")
    print(rollout(False), rollout(True), sep="\n", flush=True)
    layers = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(400, 10)
    stages = [(nn.Conv2d(*channels, 3), nn.ReLU(), nn.MaxPool2d(2)) for channels in ((1, 16), (16, 32))]
    models = {
        "8 x 8, pooled": pooling(),
        "28 x 28, strided": nn.Sequential(*layers),
        "28 x 28, pooled": nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(800, 10)),
    }
    for (name, model), shape in zip(models.items(), [(8, 8), (1, 28, 28), (1, 28, 28)], strict=True):
        for tolerance in (0.02, 0.01):
            print(chances(name, model, torch.rand(1, *shape), tolerance), flush=True)


if __name__ == "__main__":
    main()
