"""The one translation from diagrams to kernels, and the self-check that sees it."""

from fractions import Fraction

import pytest
import sympy

import cumulantnet as cn
from cumulantnet._base.activation_text import parse_activation
from cumulantnet._base.family import GENERAL, QUADRATIC
from cumulantnet._base.spec import KernelSpec
from cumulantnet.cli import main
from cumulantnet.codegen.polynomial import polynomial_ir, read_back
from cumulantnet.diagrams import reduction
from cumulantnet.diagrams.diagram import GAUSSIAN, Diagram
from cumulantnet.diagrams.formulas import formula


def test_selfcheck_fails_on_a_wrong_term_in_the_kernels(monkeypatch, capsys):
    """A top vertex of 3 alpha turns 2 alpha^2 Sigma^2 into 9/2 alpha^2 Sigma^2, in the kernels alone."""
    monkeypatch.setattr(reduction, "top_vertex", lambda family, unit: 3 * sympy.Symbol("alpha"))
    activate = polynomial_ir(KernelSpec(QUADRATIC, 2, 2)).stages[0]
    assert activate.instructions[-1].assigns[0].terms[-1].weight == Fraction(9, 2)
    assert main(["selfcheck"]) == 1
    printed = capsys.readouterr().out
    assert "Eq. 22, covariance, Gaussian input: kernel - published = 5*alpha**2*Sigma[r, s]**2/2" in printed
    assert "derived - published" not in printed


@pytest.mark.parametrize(
    ("text", "input_order", "order", "alpha_order"),
    [
        ("quadratic", 6, 3, None),
        ("quadratic", 4, 3, 2),
        ("cubic", 4, 2, None),
        ("2 + (alpha - beta/2) z^2 - (alpha + 1) z^3", 3, 2, None),
        ("z^4", 1, 1, None),
    ],
)
def test_a_kernel_reads_back_as_the_bare_expansion(text, input_order, order, alpha_order):
    ir = polynomial_ir(KernelSpec(parse_activation(text).family, input_order, order, alpha_order))
    assert sympy.expand(read_back(ir, order) - cn.derive(order, text, input_order, alpha_order).expr) == 0


@pytest.mark.parametrize("lines", [2, 3, 7])
def test_the_summed_edge_is_the_sum_of_its_diagrams(lines):
    series = formula(Diagram(2, (("z", "z"),), GAUSSIAN), GENERAL).expr()
    parallel = formula(Diagram(2, (("z", "z"),) * lines, GAUSSIAN), GENERAL).expr()
    summand = series.function.subs(series.variables[0], lines)
    assert summand.as_coeff_Mul()[0] == parallel.as_coeff_Mul()[0] == 1 / sympy.factorial(lines)
