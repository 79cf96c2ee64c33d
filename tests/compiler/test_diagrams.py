"""The enumerator and `derive`, against counts, a set-partition oracle and the published equations."""

import itertools
import json
import math
import subprocess
import sys
from collections import Counter

import networkx as nx
import numpy as np
import pytest
import sympy
from sympy.utilities.iterables import multiset_partitions

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.diagrams.diagram import Diagram, Rules
from cumulantnet.diagrams.enumeration import general_diagrams
from cumulantnet.diagrams.selfcheck import checks

alpha, beta, z = sympy.symbols("alpha beta z")


def cumulant(indices):
    name = {1: "mu", 2: "Sigma"}.get(len(indices), f"G{len(indices)}")
    return sympy.IndexedBase(name)[tuple(sympy.Symbol(index, integer=True) for index in sorted(indices))]


def is_connected(blocks, outputs):
    reached = {outputs[0]}
    for _ in outputs:
        reached = reached.union(*(block for block in blocks if reached & set(block)))
    return len(reached) == len(outputs)


def partitions(legs):
    for blocks in multiset_partitions(len(legs)) if legs else [[]]:
        yield tuple(sorted("".join(legs[leg] for leg in block) for block in blocks))


def from_set_partitions(order, polynomial, input_order):
    """Leonov and Shiryaev: a cumulant of products is the sum over the connected partitions of all legs."""
    outputs, coefficients, total = "rstu"[:order], sympy.Poly(polynomial, z).as_dict(), []
    for powers in itertools.product(coefficients, repeat=order):
        legs = "".join(index * power for index, (power,) in zip(outputs, powers, strict=True))
        couplings = sympy.Mul(*(coefficients[power] for power in powers))
        for blocks, count in Counter(partitions(legs)).items():
            if is_connected(blocks, outputs) and max(map(len, blocks), default=0) <= (input_order or len(legs)):
                total.append(sympy.Mul(count, couplings, *map(cumulant, blocks)))
    return sympy.Add(*total)


@pytest.mark.parametrize(
    ("order", "counts"),
    [
        (1, [(3, 3), (3, 3), (3, 3)]),
        (2, [(4, 5), (7, 10), (7, 10)]),
        (3, [(4, 13), (18, 58), (21, 65)]),
        (4, [(4, 51), (47, 583), (64, 718)]),
    ],
)
def test_counts(order, counts):
    expansions = [cn.derive(order, input_order=input_order) for input_order in (2, 4, None)]
    assert [(len(each.diagrams), len(each.terms)) for each in expansions] == counts
    assert [len(set(each.terms)) for each in expansions] == [terms for _, terms in counts]


def test_order_six_is_counted_without_listing_terms(monkeypatch):
    monkeypatch.delattr(Diagram, "terms")
    expansion = cn.derive(6)
    assert len(expansion.terms) == 241_643
    assert "241,643 terms" in expansion.text()
    assert sum(diagram["multiplicity"] for diagram in json.loads(expansion.json())["diagrams"]) == 241_643


def test_terms_are_a_sequence():
    terms = cn.derive(3).terms
    listed = list(terms)
    assert [terms[position] for position in range(-65, 65)] == listed * 2
    assert terms[5:40:7] == listed[5:40:7]
    with pytest.raises(IndexError):
        terms[65]


@pytest.mark.parametrize(
    ("order", "text", "polynomial", "input_order"),
    [
        *[(order, "quadratic", z + alpha * z**2, None) for order in (1, 2, 3, 4)],
        (4, "quadratic", z + alpha * z**2, 3),
        (2, "cubic", z + alpha * z**2 + beta * z**3, None),
        (3, "cubic", z + alpha * z**2 + beta * z**3, 4),
        (2, "cubic(1/3, 0)", z + z**2 / 3, None),
        (1, "2 - z/3 + beta z^5", 2 - z / 3 + beta * z**5, None),
        (2, "2 + (alpha - 1) z^2 - 0.1 z^4", 2 + (alpha - 1) * z**2 - z**4 / 10, None),
        (3, "z^2", z**2, 2),
        (2, "quadratic", z + alpha * z**2, 1),
    ],
)
def test_enumerator_agrees_with_set_partitions(order, text, polynomial, input_order):
    derived = cn.derive(order, text, input_order).expr
    assert sympy.expand(derived - from_set_partitions(order, polynomial, input_order)) == 0


@pytest.mark.parametrize(
    ("order", "text", "polynomial", "selectors"),
    [
        (1, "quadratic", z + alpha * z**2, {}),
        (3, "quadratic", z + alpha * z**2, {}),
        (4, "quadratic", z + alpha * z**2, {"input_order": 2}),
        (2, "quadratic", z + alpha * z**2, {"input_order": 4, "alpha_order": 1}),
        (2, "cubic", z + alpha * z**2 + beta * z**3, {}),
        (2, "1 + z^4", 1 + z**4, {"input_order": 3}),
    ],
)
def test_dressed_expands_into_bare(order, text, polynomial, selectors):
    vertices = {
        sympy.IndexedBase("v")[legs, sympy.Symbol(index, integer=True)]: from_set_partitions(
            1, polynomial.diff(z, legs), selectors.get("input_order")
        ).xreplace({sympy.Symbol("r", integer=True): sympy.Symbol(index, integer=True)})
        for legs in range(5)
        for index in "rstu"
    }
    dressed, bare = (cn.derive(order, text, dressed=flag, **selectors) for flag in (True, False))
    assert len(dressed.diagrams) < len(bare.diagrams)
    assert sympy.expand(dressed.expr.xreplace(vertices) - bare.expr) == 0


def test_summed_edge_gives_the_lognormal_covariance():
    """For phi = exp and standard normal units, every vertex is sqrt(e) and the covariance e (e^rho - 1)."""
    (series,) = sympy.Add.make_args(cn.derive(2, "general").expr)
    values = {each: 0.3 if each.base.name == "Sigma" else math.exp(0.5) for each in series.atoms(sympy.Indexed)}
    (lines, first, _), summand = series.limits[0], series.function.xreplace(values)
    total = sum(float(summand.subs(lines, count)) for count in range(first, 20))
    assert total == pytest.approx(math.e * np.expm1(0.3))


def test_budget_bounds_the_cost():
    assert [diagram.id for diagram in cn.derive(3, "relu").diagrams] == ["g:rs.rt", "g:rst"]
    assert max(diagram.cost for diagram in cn.derive(3, "tanh", budget=4).diagrams) == 4
    assert [diagram.id for diagram in cn.derive(2, input_order=2, budget=1).diagrams] == [
        "rs",
        "r.rs",
        "r.s.rs",
    ]


def legs_less_one(node):
    return len("".join(node).replace("o", "")) - 1


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_power_counting_is_an_argument(order):
    """The cumulants of exp(K), where that of K of order j is (j + 1) / n^(j - 1), as series in 1 / n."""
    small, budget = sympy.Symbol("small"), 3
    rules = Rules("general", "k:", absorbed=1, counting=legs_less_one)
    derived = sum(
        d.multiplicity * d.weight * small**d.cost * math.prod(sum(legs) + 1 for legs in d.cumulants)
        for d in general_diagrams(order, budget, rules=rules)
    )
    exponents = [sum((j + 1) * small ** (j - 1) * p**j / math.factorial(j) for j in range(2, 5)) for p in (1, 2, 3)]
    m1, m2, m3 = (sum(exponent**n / math.factorial(n) for n in range(budget + 1)) for exponent in exponents)
    difference = sympy.expand([m1, m2 - m1**2, m3 - 3 * m2 * m1 + 2 * m1**3][order - 1] - derived)
    assert [difference.coeff(small, power) for power in range(budget + 1)] == [0] * (budget + 1)


def test_a_vertex_may_have_several_outer_lines():
    """Outputs r and s leave one vertex and t another. A covariance joins the two."""
    rules = Rules("general", "k:", absorbed=1, counting=legs_less_one, links="i", outgoing="o")
    nodes = (("i", "i", "", "o", ""), ("", "", "i", "", "o"), ("", "", "", "z", "z"))
    diagram = Diagram(3, nodes, rules).canonical()
    assert (diagram.cost, diagram.weight, diagram.legs, diagram.multiplicity) == (2, 1, (1, 1), 3)
    assert [term.canonical() for term in diagram.terms()] == [diagram] * 3
    assert nx.is_tree(diagram.graph())


def test_ids_are_stable_and_ignore_labels():
    ids = [diagram.id for order in (1, 2) for diagram in cn.derive(order).diagrams]
    assert ids == ["r", "r.r", "rr", "rs", "r.rs", "r.s.rs", "rs.rs", "rrs", "s.rrs", "rrss"]
    gaussian = [diagram.id for diagram in cn.derive(3, input_order=2).diagrams]
    assert gaussian == ["rs.rt", "r.rs.st", "rs.rt.st", "s.t.rs.rt"]
    assert [diagram.id for diagram in cn.derive(2, "product", 2).diagrams][:2] == ["p:br.bs.aras", "p:as.br.arbs"]
    assert {"n:(0(11))", "n:((a1)(a))", "n:((aa)(1))"} < {diagram.id for diagram in cn.derive(1, depth=2).diagrams}
    diagrams = cn.derive(4).diagrams
    assert len({diagram.id for diagram in diagrams}) == len(diagrams)
    assert all(term.canonical().id == term.id == diagram.id for diagram in diagrams for term in diagram.terms())


def test_graphs_are_connected_and_distinct():
    graphs = [diagram.graph() for diagram in cn.derive(3).diagrams]
    assert all(map(nx.is_connected, graphs))
    same_kind = nx.isomorphism.categorical_node_match("kind", None)
    assert not any(nx.is_isomorphic(*pair, node_match=same_kind) for pair in itertools.combinations(graphs, 2))


@pytest.mark.parametrize("activation", ["quadratic", "z - (alpha + beta/2) z^2 - 0.3 z^3", "relu"])
def test_text_reads_back_as_the_expression(activation):
    expansion = cn.derive(2, activation, input_order=3)
    names = {each.base.name: each.base for each in expansion.expr.atoms(sympy.Indexed)}
    names |= {index: sympy.Symbol(index, integer=True) for index in "rsk"} | {"beta": beta}
    lines = expansion.text().split("] =\n")[1].splitlines()
    read = sympy.Add(*(sympy.parse_expr(line.split("#")[0].strip(), names) for line in lines))
    assert sympy.expand(read - expansion.expr) == 0


def test_long_formulas_are_short_unless_asked():
    expansion = cn.derive(4)
    assert expansion.latex().count(r"\,[12]") == sum(d.multiplicity == 12 for d in expansion.diagrams)
    assert expansion.text(all_terms=True).count("\n  + ") == 718
    assert sum(len(each["terms"]) for each in json.loads(expansion.json(all_terms=True))["diagrams"]) == 718


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"order": 0}, "from 1 to 12"),
        ({"order": 10**9}, "from 1 to 12"),
        ({"order": 2.0}, "integer"),
        ({"order": 2, "input_order": 0}, "input_order"),
        ({"order": 2, "alpha_order": -1}, "alpha_order"),
        ({"order": 2, "activation": "relu", "alpha_order": 1}, "no alpha"),
        ({"order": 2, "activation": "relu", "budget": 10**9}, "budget"),
        ({"order": 2, "dressed": True, "budget": 1}, "bare"),
        ({"order": 12}, "too many"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.derive(**arguments)


def test_an_expression_that_cannot_fit_is_refused():
    with pytest.raises(cn.CumulantNetError, match="too many to write out"):
        _ = cn.derive(12, input_order=2).expr


def test_selfcheck_passes(capsys):
    assert main(["selfcheck"]) == 0
    table = capsys.readouterr().out
    assert all(name in table for name in ("Eq. 20", "Eq. 21", "Eq. 22", "Eq. 92", "Eq. 97", "Eq. 141d", "Engel"))


def test_selfcheck_fails_on_a_wrong_symmetry_factor(monkeypatch, capsys):
    def forgets_identical_vertices(term):
        return math.prod(math.factorial(legs) for row in term.cumulants for legs in row)

    monkeypatch.setattr(Diagram, "symmetry", property(forgets_identical_vertices))
    failed = {check.equation for check in checks() if check.difference != 0}
    assert failed == {"Eq. 20", "Eq. 21", "Eq. 22", "Eq. 97", "Eq. 141a"}
    assert main(["selfcheck"]) == 1
    assert "derived - published = 2*alpha**2*Sigma[r, s]**2" in capsys.readouterr().out


def test_derive_command_prints_json_and_loads_no_torch():
    script = (
        "import sys; from cumulantnet.cli import main;"
        "main(['derive', '--order', '3', '--input-order', '4', '--format', 'json']);"
        "assert not {'torch', 'numba', 'matplotlib'} & set(sys.modules)"
    )
    printed = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert (printed["diagram_count"], printed["term_count"]) == (18, 58)
    assert printed["diagrams"][0]["text"] == "2*alpha*Sigma[r,s]*Sigma[r,t]"
