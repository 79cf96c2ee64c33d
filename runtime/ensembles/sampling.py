"""Random networks, to set beside the series."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cumulantnet._base.progress import tracked
from cumulantnet._support.ensemble_pairs import Network

_ENTRIES_AT_ONCE = 2**20


def sampled_kernels(network: Network, count: int, seed: int) -> Iterator[Tensor]:
    """The empirical kernels of `count` networks, in batches (networks, layers, P, P).

    Given its kernel a layer is Gaussian, so with few inputs no weight is drawn.
    """
    generator, inputs = torch.Generator().manual_seed(seed), network.inputs.detach()
    widest = max([len(inputs), *(layer.width for layer in network.layers)])
    step = max(_ENTRIES_AT_ONCE // (len(inputs) * widest), 1)
    first = network.first_kernel(inputs @ inputs.T, False)["zz"].detach()
    for start in tracked(range(0, count, step), "Sampling networks"):
        kernels = [first.expand(min(step, count - start), -1, -1)]
        for function, width, weight_std, bias_std in network.layers:
            strengths, directions = torch.linalg.eigh(kernels[-1].nan_to_num(0, 0, 0))
            normals = torch.randn(len(strengths), len(inputs), width, generator=generator, device="cpu").double()
            y = function.phi((directions * strengths.clamp(min=0).sqrt()[:, None]) @ normals)
            kernels.append((bias_std**2 + weight_std**2 / width * y @ y.mT).detach())
        yield torch.stack(kernels, 1)
