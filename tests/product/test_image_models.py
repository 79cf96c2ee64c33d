"""What takes a model takes one whose linear maps are never matrices."""

import numpy as np
import pytest
import torch
from example_models import randomised
from torch import nn

import cumulantnet as cn
from cumulantnet import machines
from cumulantnet.runtime.frontend.maps import Operator
from cumulantnet.runtime.frontend.network import read_network

SHAPE = (1, 17, 17)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(1, 2, 5, 4), nn.Conv2d(2, 2, 1), nn.Linear(8, 2)

    def forward(self, x):
        hidden = self.first(x.float())
        hidden = nn.functional.gelu(hidden * self.second(hidden))
        return self.head(nn.functional.max_pool2d(hidden, 2).flatten(1))


@pytest.fixture
def model():
    model = randomised(Classifier()).float()
    assert isinstance(read_network(model, 289, SHAPE)[0], Operator)
    return model


@pytest.fixture
def images():
    return torch.randn(400, *SHAPE, generator=torch.Generator().manual_seed(0))


def test_compare_takes_the_shape_of_noisy_images(model, images):
    result = cn.compare(model, cn.noisy(images[:1], 0.1), backend="torch", count=5000)
    assert result.layers[0].cov_error < 2 * result.layers[0].cov_standard_error
    assert result.output.mean_error < 0.05 and result.output.cov_error < 0.1


def test_explain(model, images):
    outputs = model(images).detach()
    model.head.bias.data -= outputs.median(0).values
    labels = model(images).argmax(1)
    labels[:100] = 1 - labels[:100]
    assert cn.explain(model, images, labels, order=2, rank=5, components=2).samples.accuracy == 0.75


def test_signs_count_only_activations(model, images):
    hidden = model.first(images)
    fields = (hidden * model.second(hidden)).flatten(1).detach().numpy()
    signs = machines.measure_signs(model, images, sets=[[0], [1, 5]])
    assert signs.values == pytest.approx([np.sign(fields[:, 0]).mean(), np.sign(fields[:, 1] * fields[:, 5]).mean()])


def test_required_orders_of_a_loaded_model(tmp_path):
    cn.save_model(nn.Sequential(nn.Conv2d(1, 2, 3), cn.Quadratic()), tmp_path / "net", input_shape=SHAPE)
    assert cn.required_orders(cn.load_model(tmp_path / "net")) == (2, 4)
