import weakref

import numpy as np
import torch

from cumulantnet.runtime.training.loop import run_steps
from cumulantnet.runtime.training.trainers import Outcome


class Counter:
    """Its loss and its weight are the number of the step."""

    def __init__(self):
        self.weight, self.given, self.most_kept = torch.zeros(1), [], 0

    def advance(self, steps, is_last):
        self.most_kept = max(self.most_kept, sum(array() is not None for array in self.given))
        losses = self.weight.item() + np.arange(float(steps))
        self.weight += steps
        self.given.append(weakref.ref(losses))
        return Outcome(losses, False, None)


def test_the_record_keeps_no_array_of_earlier_chunks():
    """Kept arrays pin the heap: 4000 steps on MNIST then take 1.6 GB more than they use."""
    trainer = Counter()
    losses, snapshots = run_steps(lambda: trainer, trainer.weight.numpy().copy, 50, False, 3, "samples")
    assert losses.tolist() == list(range(50))
    assert snapshots[:, 0].tolist() == list(range(0, 50, 3))
    assert trainer.most_kept == 1
