"""What one can do with a derived formula: substitute in it, evaluate it, and print it."""

import itertools
import json
import math
import pickle
import re

import finite_oracle
import numpy as np
import pytest
import sympy
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet._support.gaussian_series import SERIES_TOLERANCE
from cumulantnet.cli import main
from cumulantnet.symbols import G3, W1, W2, Sigma, alpha, b1, b2, k, mu, n0, n1, r, s, t, v

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.normal(size=(5, 2)) * 0.7  # a distribution of equally likely points
MEAN, COV = np.array([0.3, -0.5, 0.1]), np.array([[1.0, 0.4, -0.3], [0.4, 2.0, 0.5], [-0.3, 0.5, 0.6]])


def cumulants_of(points, highest):
    chances = torch.full(points.shape[:-1], 1 / points.shape[-2], dtype=torch.float64)
    return finite_oracle.cumulants_of(torch.as_tensor(points), chances, highest)


def cumulant_of(points, order):
    return cumulants_of(points, order)[-1]


SIXTH = cumulants_of(POINTS, 6)


def with_numbers(expr):
    numbers = {mu[index]: MEAN[i] for i, index in enumerate((r, s, t))}
    numbers |= {Sigma[a, b]: COV[i, j] for (i, a), (j, b) in itertools.product(enumerate((r, s, t)), repeat=2)}
    return expr.xreplace(numbers)


def test_cumulants_are_symmetric():
    covariance = cn.derive(2)
    assert covariance.indices == (r, s)
    assert sympy.expand(covariance.expr - covariance.expr.subs({r: s, s: r}, simultaneous=True)) == 0
    assert cn.derive(2, input_order=2).expr.subs(Sigma[s, r], 0) == 0
    assert covariance.expr.subs(s, r).coeff(G3[r, r, r]) == 2 * alpha + 4 * alpha**2 * mu[r]
    assert pickle.loads(pickle.dumps(Sigma))[s, r] == Sigma[r, s]


def test_plain_symbols_are_found():
    plain, vertex = map(sympy.IndexedBase, ("Sigma", "v"))
    dressed = cn.derive(2, input_order=2, dressed=True).expr
    assert dressed.subs(plain[s, r], 0) == 0
    assert dressed.xreplace({vertex[1, r]: 2, vertex[1, s]: 3, vertex[2, r]: 0, plain[r, s]: 5}) == 30
    assert cn.derive(3, "relu", input_order=2).expr.subs({vertex[1, r]: 0, v[1, s]: 0}) == 0


def test_a_vertex_has_one_spelling():
    expansion = cn.derive(2, "general", input_order=3)
    vertices = {each for each in expansion.expr.atoms(sympy.Indexed) if each.base not in (Sigma, G3)}
    assert {v[k, r], v[1, s], v[2, r]} <= vertices and {each.base for each in vertices} == {v}
    assert not re.search(r"v\d", expansion.text())


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("relu", nn.ReLU()),
        ("leaky_relu(0.2)", nn.LeakyReLU(0.2)),
        ("tanh", nn.Tanh()),
        ("sigmoid", nn.Sigmoid()),
        ("gelu", nn.GELU()),
        ("silu", nn.SiLU()),
        ("softplus(2)", nn.Softplus(2)),
        ("elu(0.5)", nn.ELU(0.5)),
    ],
)
def test_named_vertices_and_their_numbers_agree_with_torch(name, module):
    u = np.linspace(-9, 9, 18_001)
    weights = np.exp(-u * u / 2) / np.exp(-u * u / 2).sum()
    phi = module(torch.tensor(MEAN[1] + math.sqrt(COV[1, 1]) * u)).numpy()
    expansion = cn.derive(2, name, input_order=3)
    for legs in (1, 2, 4):
        expected = weights @ (phi * np.polynomial.HermiteE.basis(legs)(u)) / COV[1, 1] ** (legs / 2)
        (value,) = (
            with_numbers(value.subs(k, legs)) for key, value in expansion.vertices.items() if key.indices == (k, s)
        )
        for integral in value.atoms(sympy.Integral):
            integrand = sympy.lambdify(integral.variables, integral.function, ["scipy", "numpy"])
            value = value.xreplace({integral: integrand(u).sum() * (u[1] - u[0])})
        assert float(value) == pytest.approx(expected, abs=1e-6)
    assert cn.derive(1, name).evaluate([MEAN, COV])[1] == pytest.approx(weights @ phi, abs=1e-6)
    assert expansion.evaluate([MEAN, COV])[1, 1] == pytest.approx(weights @ (phi - weights @ phi) ** 2, abs=1e-6)
    assert r"\phi(z) = " in expansion.latex()


def test_activations_differ_and_relu_is_in_closed_form():
    relu, tanh = (cn.derive(3, name, input_order=2) for name in ("relu", "tanh"))
    assert relu.expr != tanh.expr and tanh.explicit.has(sympy.Integral) and not relu.explicit.has(sympy.Integral)
    assert float(with_numbers(relu.explicit)) == pytest.approx(relu.evaluate([MEAN, COV])[0, 1, 2], abs=1e-12)
    assert float(with_numbers(cn.derive(1, "relu").explicit)) == pytest.approx(0.5667612421, abs=1e-9)
    dressed = cn.derive(2, "cubic", 3, dressed=True)
    assert sympy.expand(dressed.explicit - cn.derive(2, "cubic", 3).expr) == 0


def test_any_function_gives_the_lognormal_covariance():
    means = np.exp(MEAN + COV.diagonal() / 2)
    covariance = cn.derive(2, "general").evaluate([MEAN, COV], np.exp)
    np.testing.assert_allclose(covariance, np.outer(means, means) * np.expm1(COV), rtol=1e-10)


def test_general_diagrams_give_what_propagate_gives_at_repeated_indices_too():
    given = cn.Cumulants(*cumulants_of(RANDOM.exponential(size=(40, 3)), 3))
    propagated = cn.propagate(nn.Sequential(nn.Tanh()), given, 3, "torch")
    for order in (1, 2, 3):
        # That is where propagate cuts its series.
        allowed = SERIES_TOLERANCE * float(propagated.cov.norm()) if order > 1 else 1e-7
        np.testing.assert_allclose(cn.derive(order, "tanh", 3).evaluate(given), propagated[order], atol=allowed)


@pytest.mark.parametrize("dressed", [False, True])
@pytest.mark.parametrize(("order", "activation"), [(1, "cubic"), (2, "cubic"), (3, "z + alpha z^2 + beta")])
def test_a_polynomial_evaluates_to_the_cumulant_of_its_values(order, activation, dressed):
    values = POINTS + 0.3 * POINTS**2 - 0.2 * (POINTS**3 if activation == "cubic" else 1)
    evaluated = cn.derive(order, activation, dressed=dressed).evaluate(SIXTH, alpha=0.3, beta=-0.2)
    np.testing.assert_allclose(evaluated, cumulant_of(values, order), atol=1e-12)


def test_a_product_evaluates_for_each_group():
    groups = RANDOM.normal(size=(2, 6, 4))
    expected = cumulant_of(groups[..., :2] * groups[..., 2:], 2)
    np.testing.assert_allclose(cn.derive(2, "product").evaluate(cumulants_of(groups, 4)), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("activation", "arguments", "couplings", "cause"),
    [
        ("quadratic", [[MEAN, COV]], {}, "give a number for alpha"),
        ("relu", [[MEAN, COV]], {"alpha": 1}, "no coupling"),
        ("general", [[MEAN, COV]], {}, "function of NumPy arrays"),
        ("z^2", [[MEAN, COV[:2]]], {}, "has the shape"),
        ("z^2", [None], {}, "expected Cumulants"),
    ],
)
def test_evaluation_names_what_is_missing(activation, arguments, couplings, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.derive(2, activation).evaluate(*arguments, **couplings)


def test_latex_keeps_its_terms_at_any_width():
    def content(latex):
        return re.sub(r"\\displaybreak\[0\]|\\\\|\\quad|\\times|\\left|\\right|\\,|[&\s]", "", latex)

    expansion = cn.derive(3, "(a + b - c + d - e + f - g + h) z + z^2", input_order=3)
    narrow, wide = (expansion.latex(width=width, environment="align*", notes=False) for width in (150, 2000))
    assert content(narrow) == content(wide)
    assert narrow.count(r"\displaybreak[0]\\") > 5 * wide.count(r"\\") and r"\quad\times" in narrow
    numbered = expansion.latex(environment="align")
    assert numbered.count(r"\notag") == numbered.count(r"\\")


def test_the_short_form_can_be_asked_for(capsys):
    assert cn.derive(2).latex(short=True).count(r"\,[2]") == 3 and "[2]" not in cn.derive(2).latex()
    assert main(["derive", "--order", "2", "--short"]) == 0
    assert capsys.readouterr().out.count(" [2] ") == 3


@pytest.mark.parametrize(
    ("arguments", "is_truncated", "conditions"),
    [
        ({"order": 2}, False, []),
        ({"order": 2, "input_order": 2}, False, ["for Gaussian $z$"]),
        ({"order": 2, "alpha_order": 2}, False, []),
        ({"order": 3, "input_order": 3, "alpha_order": 1}, True, ["above order $3$", "$1$ nonlinear vertex"]),
        ({"order": 2, "activation": "general", "input_order": 2}, False, ["distinct units $r, s$"]),
        ({"order": 2, "activation": "general"}, True, ["distinct units", "budget $1$"]),
        ({"order": 3, "activation": "relu", "input_order": 2}, True, ["distinct units $r, s, t$", "budget $2$"]),
        ({"order": 1, "depth": 2, "truncation": 2}, False, ["summed over"]),
        ({"order": 2, "depth": 2, "truncation": 2, "input_order": 2}, True, ["order $2$ between layers"]),
    ],
)
def test_a_formula_says_when_it_holds(arguments, is_truncated, conditions):
    expansion = cn.derive(**arguments)
    latex = expansion.latex(width=1000)
    assert (r"\approx{}" in latex, "={}" not in latex, "\ntruncated " in expansion.text()) == (is_truncated,) * 3
    assert all(condition in latex for condition in conditions) and (r"\text" in latex) == bool(conditions)
    assert json.loads(expansion.json())["truncated"] == is_truncated


def test_messages_are_true(monkeypatch):
    assert "phi(z) = 0" not in cn.derive(3, "general", budget=1).text()
    assert "reads the input up to order 2, budget 1" in repr(cn.derive(2, "general"))
    monkeypatch.setattr("cumulantnet.diagrams.enumeration._MAX_CANDIDATES", 100)
    with pytest.raises(cn.CumulantNetError, match="within the budget 11; lower the budget"):
        cn.derive(5, "relu", budget=11)


def test_a_diagram_shows_itself_in_a_notebook():
    expansion = pickle.loads(pickle.dumps(cn.derive(2)))
    assert expansion.diagrams[1]._repr_svg_() == expansion.svg("r.rs")
    assert expansion == cn.derive(2)
    assert cn.derive(2, "relu")._repr_html_().count("$") == 4


def network(widths, activation):
    return cn.mlp(widths, activation, seed=3, dtype=torch.float64)


@pytest.mark.parametrize(
    ("order", "depth", "activation", "module", "highest"),
    [
        (1, 2, "quadratic(0.4)", cn.Quadratic(0.4), 4),
        (2, 1, "1 - z/2 + z^3", cn.Polynomial([1, -0.5, 0, 1]), 6),
        (3, 1, "quadratic(0.4)", cn.Quadratic(0.4), 6),
    ],
)
def test_a_network_evaluates_to_the_cumulant_of_its_outputs(order, depth, activation, module, highest):
    model = network([2, *[3] * depth, 2], module)
    expected = cumulant_of(model(torch.tensor(POINTS)).detach().numpy(), order)
    np.testing.assert_allclose(cn.derive(order, activation, depth=depth).evaluate(SIXTH[:highest], model), expected)


@pytest.mark.parametrize(
    ("depth", "orders", "cuts", "truncation"),
    [
        (2, (1, 2), {"input_order": 4}, "exact"),
        (3, (1,), {"input_order": 2, "truncation": 2}, 2),
        (2, (2, 3), {"input_order": 3, "truncation": 3, "alpha_order": 1}, cn.Truncation(3, alpha_order=1)),
    ],
)
@pytest.mark.filterwarnings("ignore::cumulantnet.CumulantNetWarning")
def test_a_network_agrees_with_propagate(depth, orders, cuts, truncation):
    model, given = network([2, *[3] * depth, 2], cn.Quadratic(0.4)), cn.Cumulants(*SIXTH[: cuts["input_order"]])
    propagated = cn.propagate(model, given, truncation, "torch", allow_invalid=True)
    for order in orders:
        derived = cn.derive(order, depth=depth, **cuts).evaluate(given, model, alpha=0.4)
        np.testing.assert_allclose(derived, propagated[order].detach(), rtol=0, atol=1e-12)


def test_a_network_in_sympy():
    inner = [W1[0, 0] * mu[0] + W1[0, 1] * mu[1] + b1[0]]
    inner.append(W1[0, 0] ** 2 * Sigma[0, 0] + 2 * W1[0, 0] * W1[0, 1] * Sigma[0, 1] + W1[0, 1] ** 2 * Sigma[1, 1])
    expected = b2[r] + W2[r, 0] * (inner[0] + alpha * inner[0] ** 2 + alpha * inner[1])
    assert sympy.expand(cn.derive(1, depth=1).expr.subs({n0: 2, n1: 1}).doit() - expected) == 0


def test_composed_diagrams_are_distinct_and_their_terms_are_counted():
    one, whole = cn.derive(3, depth=1), cn.derive(3)
    assert sorted((d.weight, d.multiplicity) for d in one.diagrams) == sorted(
        (d.weight, d.multiplicity) for d in whole.diagrams
    )
    expansion = cn.derive(2, input_order=2, depth=2, truncation=2)
    assert len({diagram.id for diagram in expansion.diagrams}) == len(expansion.diagrams)
    assert len(list(expansion.terms)) == len(expansion.terms) > len(expansion.diagrams)
    assert [diagram.id for diagram in cn.derive(1, depth=1).diagrams] == ["n:0", "n:(1)", "n:(11)", "n:(aa)"]


def test_a_network_is_printed_and_drawn(tmp_path, capsys):
    assert main(["derive", "--order", "1", "--depth", "1"]) == 0
    assert "+ alpha*W2[r,i1]*W1[i1,a1]*W1[i1,a2]*Sigma[a1,a2]" in capsys.readouterr().out
    out = tmp_path / "one.tex"
    assert main(["render", "--order", "1", "--depth", "2", "--diagram", "n:((aa)(aa))", "--out", str(out)]) == 0
    assert (out.read_text().count(".. controls"), out.read_text().count(r"{$\alpha$}")) == (7, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"order": 2, "depth": 3}, r"at least [\d,]+ products"),
        ({"order": 1, "depth": 8, "truncation": 1}, r"at least 10\^\d+ products"),
        ({"order": 1, "depth": 10**9}, "from 1 to 8"),
        ({"order": 3, "depth": 2, "truncation": 2}, "truncation must be an integer of at least 3"),
        ({"order": 1, "truncation": 2}, "needs a depth"),
        ({"order": 1, "depth": 2, "activation": "relu"}, "only polynomials"),
    ],
)
def test_refusals_of_a_network(arguments, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.derive(**arguments)
