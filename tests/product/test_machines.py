import itertools
import json
import math
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from scipy.special import ndtr

from cumulantnet import CumulantNetError, machines
from cumulantnet.cli import main
from cumulantnet.machines import _identities

DECODERS = {
    "parity": math.prod,
    "and": min,
    "committee": lambda tau: 1 if sum(tau) > 0 else -1,
}
SIZES = [(name, k) for name in DECODERS for k in range(1, 14) if k % 2 or name != "committee"]


def asymmetric(tau):
    return 1 if tau[0] == 1 or tau[1] == tau[2] == 1 else -1


def all_states(units):
    return list(itertools.product((1, -1), repeat=units))


def enumerated(decoder, units, output):
    """The letter's rule, state by state: legal states next to an illegal one share the illegal weight."""
    legal = {tau for tau in all_states(units) if decoder(tau) == output}
    boundary = {tau for tau in legal if any((*tau[:k], -tau[k], *tau[k + 1 :]) not in legal for k in range(units))}
    prior = Fraction(1, 2**units)
    weights = [Fraction(0), prior, prior + (1 - len(legal) * prior) / len(boundary)]
    return {tau: weights[(tau in legal) + (tau in boundary)] for tau in all_states(units)}


def moments(distribution):
    denominator = math.lcm(*{p.denominator for p in distribution.values()})
    counts = np.array([p.numerator * (denominator // p.denominator) for p in distribution.values()])
    return [Fraction(int(total), denominator) for total in counts @ np.cumprod(list(distribution), axis=1)]


@pytest.mark.parametrize(("name", "units"), SIZES)
def test_closed_forms_equal_enumeration(name, units):
    expected = {output: enumerated(DECODERS[name], units, output) for output in (1, -1)}
    expected["both"] = {tau: (p + expected[-1][tau]) / 2 for tau, p in expected[1].items()}
    for output, distribution in expected.items():
        assert machines.distribution(name, units, output=output) == distribution
        assert machines.correlations(name, units, output=output) == moments(distribution)


def test_published_values():
    assert machines.correlations("committee", 3) == [Fraction(5, 12), Fraction(-1, 6), Fraction(-3, 4)]
    assert list(map(str, machines.correlations("committee", 5))) == [
        "23/80",
        "-1/10",
        "-13/80",
        "1/10",
        "11/16",
    ]
    assert machines.correlations("parity", 4) == [0, 0, 0, 1]
    assert machines.correlations("and", 6) == [Fraction(1, 2) - Fraction(n, 6 * 2**6) for n in range(1, 7)]


@pytest.mark.parametrize("name", DECODERS)
def test_a_thousand_units(name):
    units = 1001
    weights = [p * math.comb(units, m) for m, p in enumerate(machines.distribution_by_count(name, units))]
    values = machines.correlations(name, units)
    assert all(type(value) is Fraction for value in values)
    assert sum(weights) == 1
    assert values[0] == sum(weight * (units - 2 * m) for m, weight in enumerate(weights)) / units
    assert values[-1] == sum(weight * (-1) ** m for m, weight in enumerate(weights))


@pytest.mark.parametrize("n", [0.5, 1.0, 3.7, 11.25, 24.5])
def test_gamma_forms_at_real_n(n):
    gamma, k = math.gamma, 25
    common = gamma(1 - k / 2) / math.sqrt(math.pi) / gamma((n - k + 1) / 2)
    printed = {
        8: common * gamma(n / 2) * gamma(k) / 2**k / gamma((k + 1) / 2) ** 2,
        11: common * gamma(n / 2 + 1) / 2 * (2 / k),
        14: common * gamma(n / 2) * (gamma(k) / 2**k / gamma((k + 1) / 2) ** 2 + n / (2 * k)),
        13: gamma((n + 1) / 2) * gamma(-k / 2) / (2 * math.sqrt(math.pi) * gamma((n - k) / 2)) if n != 1 else 0,
    }
    for equation, value in printed.items():
        assert machines.gamma_form(n, k, equation=equation) == pytest.approx(value, rel=1e-11, abs=0)


def test_gamma_forms_do_not_overflow():
    exact = np.array(machines.correlations("committee", 1001), dtype=float)
    n = np.arange(1, 1002)
    np.testing.assert_allclose(machines.gamma_form(n[1::2], 1001, equation=13), exact[1::2], rtol=1e-9)
    np.testing.assert_allclose(machines.gamma_form(n[::2], 1001, equation=14), exact[::2], rtol=1e-9)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("units", [2001, 2003])
def test_large_k_limits(name, units):
    exact = machines.correlations(name, units)
    for n in [*range(1, 6), *range(units - 4, units + 1)]:
        next_term = 1.3 * min(n, units - n + 1) / math.sqrt(units)
        assert machines.large_k_limit(name, n, units) == pytest.approx(exact[n - 1], rel=next_term, abs=0)


def test_identities_pass_and_can_fail(monkeypatch):
    assert all(passed for _, passed in _identities.identities())
    monkeypatch.setattr(_identities, "correlations", lambda name, units: list(range(units)))
    monkeypatch.setattr(_identities, "gamma_form", lambda n, units, equation: 7.0)
    assert not any(passed for _, passed in _identities.identities())


@pytest.mark.parametrize("name", DECODERS)
def test_eq4_approaches_the_closed_forms(name):
    exact = np.array(list(machines.distribution(name, 5).values()), dtype=float)
    gaps = []
    for q in (1, 4, 1e3, 1e12, 1e300, math.inf):
        result = machines.distribution(DECODERS[name], 5, output="both" if name == "and" else 1, Q=q, points=2**14)
        gap = np.abs(list(result.values()) - exact)
        assert sum(result.values()) == pytest.approx(1, abs=1e-12)
        gaps.append(gap.max())
        if q >= 1e3:
            assert np.all(gap <= 5 * np.array(list(result.error.values())) + 1e-5)
            assert gap.max() < 1e-3
    if name != "parity":  # which is the same at every Q
        assert gaps[0] > gaps[1] > gaps[2]


@pytest.mark.parametrize("output", [1, -1])
def test_eq4_against_quadrature(output):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    t = np.stack(np.meshgrid(nodes, nodes, nodes), axis=-1)
    measure = np.einsum("i,j,k->ijk", weights, weights, weights) / weights.sum() ** 3
    legal = {tau: ndtr(-1.2 * t * tau).prod(-1) for tau in all_states(3) if asymmetric(tau) == output}
    trace = sum(legal.values())
    for tau, probability in machines.distribution(asymmetric, 3, output=output, Q=1.2).items():
        assert probability == pytest.approx((measure * legal.get(tau, 0) / trace).sum(), abs=2e-5)


def test_the_asymmetric_example():
    result = machines.distribution(asymmetric, 3, output=+1)
    probability, error = result[1, -1, -1], result.error[1, -1, -1]
    assert round(probability, 4) == 0.2134
    assert abs(probability - (1 + 2**-0.5) / 8) < 4 * error < 2e-4
    assert result[-1, -1, 1] == 0


def test_truth_tables_and_averages():
    def result(decoder, output="both"):
        return machines.distribution(decoder, 3, output=output, points=256)

    table = {tau: asymmetric(tau) for tau in all_states(3)}
    values = list(table.values())
    both = result(asymmetric)
    assert both == result(table) == result(values) == result(np.reshape(values, (2, 2, 2)))
    assert both == pytest.approx({tau: (p + result(table, -1)[tau]) / 2 for tau, p in result(table, 1).items()})
    products = [sum(p * math.prod(tau[:n]) for tau, p in both.items()) for n in (1, 2, 3)]
    assert machines.correlations(table, 3, output="both", points=256) == pytest.approx(products)


def test_capacity():
    assert machines.capacity("committee", 1) == pytest.approx(2, rel=1e-9)
    # Two-unit parity flips the smaller field, whose mean square is 1 - 2/pi, in half of all patterns.
    assert machines.capacity("parity", 2) == pytest.approx(2 / (1 - 2 / math.pi), rel=1e-9)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("output", [1, -1])
def test_capacity_against_sampled_least_action(name, output):
    t = np.random.default_rng(0).normal(size=(50_000, 5))
    legal = [tau for tau in all_states(5) if DECODERS[name](tau) == output]
    action = np.min([(t**2 * (t * tau < 0)).sum(axis=1) for tau in legal], axis=0)
    error = action.std() / len(action) ** 0.5
    assert 1 / machines.capacity(name, 5, output=output) == pytest.approx(action.mean(), abs=4 * error)


def test_load_solves_gardners_equation():
    """AND with output +1 is K perceptrons, each of which carries K times the load."""
    from cumulantnet.machines._theory import _q_at_load

    t, weights = np.polynomial.hermite_e.hermegauss(80)
    q = 0.6
    x = math.sqrt(q / (1 - q)) * t
    load = q / (1 - q) / (weights @ (np.exp(-(x**2) / 2) / ndtr(-x)) ** 2 / weights.sum() / (2 * math.pi))
    assert _q_at_load("and", 2, (1,), load / 2, seed=0) == pytest.approx(math.sqrt(q / (1 - q)), rel=2e-3)


def test_load_runs_from_equal_weights_to_saturation():
    first = [machines.correlations("committee", 3, load=load, points=2**14)[0] for load in (0, 2, 4, 9)]
    assert first[0] == pytest.approx(1 / 2)
    assert first[0] > first[1] > first[2]
    assert first[2:] == pytest.approx([5 / 12, 5 / 12], abs=2e-3)


@pytest.mark.parametrize(
    ("decoder", "units", "options", "message"),
    [
        ("committee", 4, {}, "odd"),
        ("parity", 0, {}, "at least 1"),
        (asymmetric, -1, {}, "at least 1"),
        ("and", 2.5, {}, "whole number"),
        ("xor", 3, {}, "unknown machine"),
        ("committee", 10**9 + 1, {}, "K = "),
        (lambda tau: 1, 3, {"output": -1}, "never gives the output -1"),
        (lambda tau: -1, 3, {"output": "both"}, r"never gives the output \+1"),
        (lambda tau: sum(tau), 2, {}, "gives 2 for"),
        (asymmetric, 2, {}, "failed on"),
        (math.prod, 17, {}, "largest K .* is 16"),
        ([1, -1, 1], 2, {}, "needs 4 entries"),
        ({(1,): 1, (0,): -1}, 1, {}, "no entry"),
        (None, 1, {}, "a function or a truth table"),
        ("and", 3, {"output": 0}, "output must be"),
        ("and", 3, {"Q": math.nan}, "Q must be"),
        ("and", 3, {"Q": 1, "load": 1}, "not both"),
        ("and", 3, {"Q": 1, "points": 1}, "points"),
        ("and", 12, {"load": 1}, "up to K = 11"),
        (asymmetric, 3, {"load": 1}, "named machine"),
    ],
)
def test_refusals(decoder, units, options, message):
    for function in (machines.correlations, machines.distribution):
        with pytest.raises(CumulantNetError, match=message):
            function(decoder, units, **options)


def test_exact_forms_load_nothing_heavy():
    script = (
        "import sys; from cumulantnet.cli import main; main(['machine', 'committee', '--units', '3']);"
        "assert not {'torch', 'numba', 'scipy'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "5/12" in result.stdout


def test_command_prints_json(capsys):
    assert main(["machine", "committee", "--units", "3", "--output", "-1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["fractions"] == ["-5/12", "-1/6", "3/4"]
    assert result["correlations"] == [-5 / 12, -1 / 6, 3 / 4]


def test_command_prints_what_floats_and_str_cannot_hold(capsys):
    from cumulantnet.cli.commands.machine import _fraction

    assert _fraction(Fraction(-1, 10**5000)) == "-1/1" + "0" * 5000
    assert main(["machine", "committee", "--units", "3001"]) == 0
    middle = capsys.readouterr().out.splitlines()[1501].split()
    assert middle[0] == "1500"
    assert 0 < Decimal(middle[1]) < Decimal("1e-400")


@pytest.mark.parametrize(
    "arguments", ["committee --units 4", "and --units 0", "or --units 3", "and --units 3 --output 2"]
)
def test_command_refuses(arguments, capsys):
    assert main(["machine", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert len(printed.err.splitlines()) == 1
