"""The summed edge in torch, against the same sum left to autograd."""

import pytest
import torch

from cumulantnet._support import torch_series
from cumulantnet._support.torch_series import series


def plain(rho, left, right):
    return sum(left[:, j, :, None] * right[:, j, None, :] * rho ** (j + 1) for j in range(left.shape[1]))


@pytest.fixture(autouse=True, params=["at once", "term by term", "in blocks", "by bent units"])
def sizes(request, monkeypatch):
    if request.param != "at once":
        monkeypatch.setattr(torch_series, "_is_small", lambda *_: False)
    if request.param in ("in blocks", "by bent units"):
        monkeypatch.setattr(torch_series, "_CACHED_ENTRIES", 6)
    if request.param == "by bent units":
        monkeypatch.setattr(torch_series, "LEAST_SIFTED_WIDTH", 0)
        monkeypatch.setattr(torch_series, "_COPY_TERMS", -4)


def inputs(terms):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 3, 3), (2, terms, 3), (2, terms, 3)]
    rho, left, right = (torch.rand(shape, dtype=torch.float64, generator=generator) for shape in shapes)
    left[0, 2:, 1:] = left[1, 2:, 0] = right[0, 2:] = right[1, 2:, 1] = 0  # linear units
    return [x.requires_grad_() for x in (rho, left, right)]


@pytest.mark.parametrize("terms", [1, 2, 5])
def test_derivatives_up_to_the_fourth(terms):
    def derivatives(function):
        variables = inputs(terms)
        found = [function(*variables)]
        for _ in range(4):
            total = sum(part.sin().sum() for part in found[-3:])
            found += torch.autograd.grad(total, variables, create_graph=True)
        return found

    torch.testing.assert_close(derivatives(series), derivatives(plain))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_and_batches():
    def hessians(function):
        def total(*variables):
            return function(*variables).sin().sum()

        variables = tuple(inputs(4))
        vectorised = torch.autograd.functional.hessian(total, variables, vectorize=True)
        return torch.func.hessian(total, argnums=(0, 1, 2))(*variables), vectorised

    torch.testing.assert_close(hessians(series), hessians(plain))


def test_what_is_kept_for_the_gradient_has_no_matrix_for_each_term():
    def matrices_kept(terms):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            variables = inputs(terms)
            torch.autograd.grad(series(*variables).sum(), variables, create_graph=True)
        return shapes.count((2, 3, 3))

    assert 0 < matrices_kept(100) == matrices_kept(10)
