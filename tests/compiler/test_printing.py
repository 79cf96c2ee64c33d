"""Generated modules read like the derivation."""

import ast
import functools
import re

import numpy as np
import pytest
import torch
from finite_oracle import assert_close, cumulants_of, random_distribution

import cumulantnet as cn
from cumulantnet._base.activation_text import parse_activation
from cumulantnet._base.family import QUADRATIC
from cumulantnet._base.spec import Couplings, Fourth, KernelSpec, Third, general_spec
from cumulantnet._support.numba_executor import Executor
from cumulantnet._support.numba_lanes import VECTOR_BYTES, lane_count, lane_sum, load, view, zero_lanes
from cumulantnet._support.numba_tracing import RunningSum, traced
from cumulantnet.codegen.compiler import check_mask, runtime_source
from cumulantnet.codegen.printers.printing import wrapped
from cumulantnet.codegen.shipped import SHIPPED

SPECS = [
    *SHIPPED,
    general_spec(4, 4),
    general_spec(4, 3, third=Third.FACTORS, fourth=Fourth.TRACE),
    KernelSpec(QUADRATIC, 3, 3, couplings=Couplings.PER_UNIT, mask=("r.rs",)),
    KernelSpec(parse_activation("1 - z - a_coupling_with_a_name_as_long_as_this_one z^3").family, 3, 2),
]
each_backend = pytest.mark.parametrize("backend", ["torch", "numba"])
source = functools.cache(runtime_source)


def statements(text):
    """The assignments of `activate` and of its loops, each with the id that it carries or None."""
    lines = text.splitlines()
    for function in ast.parse(text).body:
        if re.fullmatch(r"activate|_activate_(?!cost).*", getattr(function, "name", "")):
            for node in ast.walk(function):
                if isinstance(node, ast.Assign | ast.AugAssign):
                    yield ast.unparse(node), lines[node.lineno - 1].partition("  # ")[2] or None


@each_backend
@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec.family], ids=lambda spec: spec.name)
def test_each_term_carries_an_id_that_a_mask_accepts(spec, backend):
    listed = list(statements(source(spec, backend)))
    check_mask({name for _, name in listed if name}, [spec])
    # A cumulant or a vertex is multiplied only in a diagram, in a dressed vertex's value and in the correlation.
    symbol = re.compile(r"\b(mu|S|Sigma|G\d*|v\d+(_power\d)?|edge\d+)(_[r-y]+)?\b")
    terms = [(code, name) for code, name in listed if symbol.search(code.partition("=")[2])]
    assert any(name for _, name in terms)
    for code, name in terms:
        is_read = re.search(r"= [\w.]+[(\[]|\.shape\[|lane_sum", code)
        assert name or is_read or re.match(r"v\d|rho|d_mu|d_S_rr|d_G_r+\b|d_alpha", code), code


@each_backend
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_lines_are_short_and_plain(spec, backend):
    text = source(spec, backend)
    assert max(map(len, text.splitlines())) <= 120
    assert not re.findall(r"[-+*] -|[-+]= -|(?<![\w/] )\b1 \* ", text)
    # A bare name stands on the right only as the term of a diagram, which has a comment.
    assert not re.findall(r"^ +\w+ = [A-Za-z_]\w*$", text, re.MULTILINE)
    assert not re.findall(r"^ +(\w+) = \1(?:  #.*)?$", text, re.MULTILINE)


def test_a_dressed_id_masks_its_statements_and_no_others():
    spec = KernelSpec(QUADRATIC, 3, 3)
    whole = [statement for statement in statements(source(spec, "torch")) if statement[1]]
    masked = statements(source(KernelSpec(QUADRATIC, 3, 3, mask=("v:rrs",)), "torch"))
    assert {statement for statement in masked if statement[1]} == {each for each in whole if each[1] != "v:rrs"}

    x, model = cn.Cumulants(*cumulants_of(*random_distribution(0, 3), 2)), cn.Quadratic(0.5)
    slope = 1 + x.mean
    assert_close([cn.propagate(model, x, 2, "torch", mask=["v:rs.rs"]).cov], [torch.outer(slope, slope) * x.cov])


@pytest.mark.parametrize(
    "line",
    [
        "total -= " + " * ".join(["factor_rs"] * 30) + "  # v:rs",
        "total = -" + " + ".join(["f(a, b) * (c + 1)"] * 12),
        "a, b = " + ", ".join(["sizes[0]"] * 20),
        "(z,) = call(" + ", ".join(['"a, (b"'] * 20) + ", (" + ", ".join(["inner"] * 40) + "), adding=True)",
        "return (" + ", ".join(["result"] * 30) + ")",
        "total = (a + b) * " + " * ".join(["factor"] * 30) + " * (c + d)",
        "def f(" + ", ".join(["x: Sequence[Any] = ()"] * 9) + ") -> tuple[Any, ...]: pass",
    ],
    ids=range(7),
)
def test_a_broken_line_means_the_same(line):
    lines = list(wrapped([line]))
    assert len(lines) > 2 and max(map(len, lines)) <= 120
    assert ast.dump(ast.parse("\n".join(lines))) == ast.dump(ast.parse(line))
    assert lines[0].partition("#")[2] == line.partition("#")[2]


@traced
def _row_sums(first, step, sizes, data, _):
    m = sizes[0]
    sums, x = view(data[0], (m,)), view(data[1], (m * (m + 1) // 2,))
    zero = zero_lanes(data[0], VECTOR_BYTES)
    for r in range(first, m, step):
        total = RunningSum(zero)
        for s in range(0, r + 1, lane_count(zero)):
            x_rs = load(zero, x, (r * (r + 1) // 2 + s,), r + 1 - s)
            total += 1 / 2 * x_rs * x_rs
            total -= 3 * x_rs - data[2][0] * x_rs
        sums[r] += lane_sum(total)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_traced_loop_does_what_it_says(dtype):
    x, sums = np.tril(np.random.default_rng(0).standard_normal((37, 37))).astype(dtype), np.ones(37, dtype)
    Executor(np.dtype(dtype)).launch(_row_sums, (37,), (sums, x[np.tril_indices(37)], np.array(0.25, dtype)), 0)
    np.testing.assert_allclose(sums, 1 + (x * x / 2 - 2.75 * x).sum(1), atol=300 * np.finfo(dtype).eps)
