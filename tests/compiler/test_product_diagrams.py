"""The diagrams of y = a b, against set partitions, a published formula and the quadratic's own expansion."""

import itertools

import pytest
import sympy
from sympy.utilities.iterables import multiset_partitions

import cumulantnet as cn


def is_connected(blocks, order):
    reached = {"r"}
    for _ in range(order):
        reached.update(*({leg[1] for leg in block} for block in blocks if any(leg[1] in reached for leg in block)))
    return len(reached) == order


@pytest.mark.parametrize(("order", "input_order"), [(1, 2), (2, 4), (3, 2), (3, 6), (4, 3)])
def test_the_terms_are_the_connected_partitions_of_the_legs(order, input_order):
    """Leonov and Shiryaev's theorem."""
    legs = [colour + index for index in "rstu"[:order] for colour in "ab"]
    expected = [
        sorted("".join(sorted(block, key=legs.index)) for block in blocks)
        for blocks in multiset_partitions(legs)
        if max(map(len, blocks)) <= input_order and is_connected(blocks, order)
    ]
    terms = cn.derive(order, "product", input_order).terms
    assert sorted(sorted(term.factors) for term in terms) == sorted(expected)
    assert len(terms) == len(expected)
    assert {term.weight for term in terms} == {1}


def test_the_covariance_of_gaussian_products():
    """Bohrnstedt and Goldberger's formula."""
    mu, sigma = cn.symbols.mu, cn.symbols.Sigma
    a, b, c, d = sympy.symbols("a_r b_r a_s b_s", integer=True)
    linear = sum(
        mu[x] * mu[u] * sigma[y, v] for (x, y), (u, v) in itertools.product([(a, b), (b, a)], [(c, d), (d, c)])
    )
    assert cn.derive(2, "product", 2).expr == linear + sigma[a, c] * sigma[b, d] + sigma[a, d] * sigma[b, c]


def test_ids_are_distinct_and_the_first_factor_is_dashed():
    expansion = cn.derive(3, "product")
    assert len({diagram.id for diagram in expansion.diagrams}) == len(expansion.diagrams)
    assert cn.derive(1, "product").svg("p:ar.br").count("stroke-dasharray") == 1


@pytest.mark.parametrize("options", [{"alpha_order": 1}, {"budget": 2}, {"dressed": True}, {"order": 7}])
def test_what_a_product_refuses(options):
    with pytest.raises(cn.CumulantNetError, match="a product"):
        cn.derive(**{"order": 2, "activation": "product"} | options)
