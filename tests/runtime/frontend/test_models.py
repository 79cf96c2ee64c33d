import math

import pytest
import sympy
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.frontend.network import read_network


def test_mlp_has_the_thesis_initialisation():
    model = cn.mlp([400, 900, 100], seed=0)
    assert [type(layer) for layer in model] == [nn.Linear, cn.Quadratic, nn.Linear]
    assert model[1].alpha == 0.5
    assert model[0].weight.std().item() == pytest.approx(0.75 / 20, rel=0.01)
    assert model[2].weight.std().item() == pytest.approx(0.75 / 30, rel=0.01)
    assert model[0].bias.std().item() == pytest.approx(0.75, rel=0.1)


def test_mlp_has_its_own_generator():
    state = torch.get_rng_state()
    first, again, other, unseeded, unseeded_again = (
        cn.mlp([2, 3, 1], seed=seed)[0].weight for seed in (1, 1, 2, None, None)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert not torch.equal(unseeded, unseeded_again)
    assert torch.equal(cn.mlp([2, 3, 1], seed=1, dtype=torch.float64)[0].weight.float(), first)


def test_polynomials_evaluate():
    z = torch.tensor([-2.0, 0.0, 3.0])
    assert cn.Quadratic(0.5)(z).tolist() == [0, 0, 7.5]
    assert cn.Polynomial([1, 0, 2, -1, 0])(z).tolist() == [17, 1, -8]
    assert cn.Polynomial([4])(z).tolist() == [4, 4, 4]


def test_relu_polynomial_is_the_taylor_series():
    z = sympy.Symbol("z")
    series = sympy.series(z / (1 + sympy.exp(-3 * z)), z, 0, 7).removeO()
    expected = [float(series.coeff(z, power)) for power in range(7)]
    assert cn.relu_polynomial(6, gamma=3).coefficients == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cn.mlp([3]), "widths"),
        (lambda: cn.mlp([3, 0, 1]), "widths"),
        (lambda: cn.mlp(3), "widths"),
        (lambda: cn.mlp([2, 2], torch.relu), "must be a module .* or a name"),
        (lambda: cn.mlp([2, 2], seed=-1), "seed"),
        (lambda: cn.mlp([2, 2], weight_std=-1), "negative"),
        (lambda: cn.mlp([2, 2], dtype=torch.int64), "dtype"),
        (lambda: cn.mlp([10**7, 10**7]), "weights"),
        (lambda: cn.Quadratic(math.nan), "alpha"),
        (lambda: cn.Quadratic(nn.Parameter(torch.tensor(0.5))), "cannot be trained"),
        (lambda: cn.Polynomial([]), "at least one"),
        (lambda: cn.Polynomial("12"), "finite number"),
        (lambda: cn.relu_polynomial(0), "degree"),
        (lambda: cn.relu_polynomial(gamma=0), "gamma"),
        (lambda: cn.Elementwise(lambda z: z.softmax(-1)), "each entry alone"),
        (lambda: cn.Elementwise(math.sin), "float64 tensor"),
        (lambda: cn.Elementwise(torch.abs, kinks=0.0), "list of numbers"),
        (lambda: read_network(cn.Elementwise(nn.PReLU().double()), 2), "trainable"),
        (lambda: read_network("net.safetensors", 2), "must be a torch"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        make()
