"""The operations that are read from a model must do to samples what the model does."""

import math

import torch
from example_models import Custom, randomised

from cumulantnet.runtime.frontend.maps import LinearMap
from cumulantnet.runtime.frontend.network import read_network


def assert_faithful(model, shape):
    """Values and gradients agree with the model's own. Returns the operations."""
    samples = torch.randn(6, *shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    operations = read_network(model, math.prod(shape), shape)
    assert [isinstance(op, LinearMap) for op in operations] == [True, False] * (len(operations) // 2) + [True]
    result = samples.flatten(1)
    for operation in operations:
        result = operation(result)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def with_gradients(output):
        wanted = parameters if output.requires_grad else []
        return [
            output,
            *(torch.autograd.grad(output.sin().sum(), wanted, materialize_grads=True) if wanted else ()),
        ]

    ours = with_gradients(result)
    for got, expected in zip(ours, with_gradients(model(samples.clone()).reshape(6, -1)), strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)
    return operations


def custom(forward):
    return randomised(Custom(forward))
