import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cumulantnet import CumulantNetError, machines
from cumulantnet.cli import main
from cumulantnet.machines._decoders import output_by_count, truth_table
from cumulantnet.machines._learning import train_epoch
from cumulantnet.machines._simulation import _mean_over_sets


@pytest.mark.parametrize("name", ["parity", "and", "committee"])
@pytest.mark.parametrize("by_count", [True, False])
def test_a_step_moves_to_the_cheapest_legal_state_on_the_sphere(name, by_count):
    generator = np.random.default_rng(0)
    states = np.array(list(itertools.product((1, -1), repeat=5)))
    table = truth_table(name, 5, (1, -1))
    for target in np.tile(np.int8([[1], [-1]]), (20, 1)):
        couplings = generator.standard_normal((5, 16), dtype=np.float32)
        couplings *= 4 / np.linalg.norm(couplings, axis=1, keepdims=True)
        pattern = generator.choice(np.int8([1, -1]), (1, 5, 16))
        fields = (couplings * pattern[0]).sum(axis=1)
        nearest = min(states[table == target], key=lambda tau: (fields[tau * fields < 0] ** 2).sum())
        decoder = output_by_count(name, 5) if by_count else table
        mistakes = train_epoch(couplings, pattern, target, np.arange(1), decoder, by_count, 0.1)
        assert mistakes == any(nearest * fields < 0)
        np.testing.assert_array_equal(np.sign((couplings * pattern[0]).sum(axis=1)), nearest)
        np.testing.assert_allclose((couplings**2).sum(axis=1), 16, rtol=1e-5)


def test_mean_over_sets_equals_enumeration():
    signs = np.random.default_rng(0).choice([1, -1], (50, 7))
    expected = [
        np.mean([signs[:, units].prod(axis=1) for units in itertools.combinations(range(7), n)]) for n in range(1, 8)
    ]
    np.testing.assert_allclose(_mean_over_sets((signs < 0).sum(axis=1), 7), expected, atol=1e-14)
    assert _mean_over_sets(np.array([301]), 301).tolist() == [(-1) ** n for n in range(1, 302)]


def test_a_committee_stores_a_low_load_and_fails_beyond_capacity():
    result = machines.simulate("committee", 3, [1, 6], inputs_per_unit=50, runs=3, epochs=300)
    assert result.solved.tolist() == [1, 0]
    assert result.training_error[0] == 0 < result.training_error[1]
    # The majority of three is (tau_1 + tau_2 + tau_3 - tau_1 tau_2 tau_3) / 2, and its mean is 1 - 2 errors.
    np.testing.assert_allclose(result.correlations @ [1.5, 0, -0.5], 1 - 2 * result.training_error)
    assert result.correlations[0, 1] < -3 * result.error[0, 1] < 0


def test_any_decoder_and_both_outputs():
    parity = machines.simulate(math.prod, 2, 0.5, output=-1, runs=2)
    assert parity.correlations[0, -1] == -1
    both = machines.simulate("and", 3, 0.5)
    assert both.solved == 1
    np.testing.assert_allclose(both.correlations[0], machines.correlations("and", 3, load=0.5), atol=0.1)


def test_a_result_depends_on_its_own_load_and_seed_only():
    def last(loads, seed):
        return machines.simulate("committee", 5, loads, inputs_per_unit=20, runs=1, seed=seed).correlations[-1]

    assert last([0.5, 1], 0).tolist() == last(1, 0).tolist() != last(1, 1).tolist()


@pytest.mark.parametrize(
    ("loads", "message"),
    [([], "at least one"), (0, "a pattern"), (math.inf, "finite"), ("2", "a number"), (1e13, "limit")],
)
def test_bad_loads(loads, message):
    with pytest.raises(CumulantNetError, match=message):
        machines.simulate("committee", 3, loads)


def test_command_sets_simulation_beside_theory(capsys):
    arguments = ["machine", "parity", "--units", "2", "--simulate", "0.5"]
    assert main([*arguments, "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["simulations"]
    assert result["correlations"][1] == result["theory"][1] == result["solved"] == 1
    assert main(arguments) == 0
    assert "theory at this load" in capsys.readouterr().out


def test_study(tmp_path):
    from cumulantnet.studies import engel
    from cumulantnet.studies.study import Context

    with ThreadPoolExecutor(1) as executor:
        findings = engel.run(Context(tmp_path, tmp_path / "runs", executor, quick=True, seed_count=2))
    assert {"-1/50", "3/1150", "0.2134"} <= {finding.ours for finding in findings}
    for name in ("committee-25", "simulation"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert len((tmp_path / f"{name}.csv").read_text().splitlines()) > 20
