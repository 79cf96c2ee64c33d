import numpy as np
import pytest
import torch
from finite_oracle import assert_close
from torch.utils.data import TensorDataset

import cumulantnet as cn

SAMPLES = np.random.default_rng(0).gamma(2, size=(9000, 3))
TARGETS = np.stack([SAMPLES[:, 0] ** 2, np.sin(SAMPLES[:, 1])], 1)


def test_the_joint_cumulants_are_those_of_inputs_and_targets_side_by_side():
    stats = cn.estimate(SAMPLES, targets=TARGETS, order=3)
    both = torch.tensor(np.hstack([SAMPLES, TARGETS]))
    centred = both - both.mean(0)
    third = torch.einsum("ni,nj,nk->ijk", centred, centred, centred) / len(both)
    assert_close([form[0] for form in stats.joint], [both.mean(0), both.T.cov(correction=0), third])
    assert_close([stats.targets[0], stats.cumulants[3][0]], [both.mean(0)[3:], third[:3, :3, :3]])
    assert stats.truncated(2).joint.order == 2


def test_a_rank_reduces_the_inputs_alone():
    stats = cn.estimate(SAMPLES, targets=TARGETS, order=3, rank=2, components=2).by_class(3)
    assert_close(stats.cumulants, cn.estimate(SAMPLES, order=3, rank=2).cumulants)
    assert_close([stats.joint[3][:, 3:, 3:, 3:]], [cn.estimate(TARGETS, order=3).cumulants[3]])


def test_components_do_not_depend_on_the_unit_of_the_targets():
    weights = [cn.estimate(SAMPLES[:300], targets=unit * TARGETS[:300], components=3).weights for unit in (1, 1e-9)]
    assert_close(weights[:1], weights[1:], 1e-6)


def test_streams_carry_their_targets():
    data = TensorDataset(torch.tensor(SAMPLES[:600]), torch.tensor(TARGETS[:600]))
    expected = cn.estimate(SAMPLES[:600], targets=TARGETS[:600], rank=2)
    assert_close(cn.estimate(data, targets=True, rank=2).joint, expected.joint)


def test_draws_come_with_their_targets():
    samples, targets = cn.sample(cn.estimate(SAMPLES, targets=SAMPLES @ [1, 2, 3] + 4), 20)
    assert_close([targets[:, 0]], [samples @ torch.tensor([1.0, 2, 3]).double() + 4], 1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"targets": TARGETS[1:]}, "8999 targets for 9000"),
        ({"targets": np.tile(TARGETS, (2, 1))}, "18000 targets for 9000"),
        ({"targets": np.where(np.arange(9000) == 7, np.nan, 1)}, r"NaN at \[7\]"),
        ({"targets": ["a"] * 9000}, "real numbers"),
        ({"targets": TARGETS, "labels": [0] * 9000}, "not both"),
        ({"targets": TARGETS, "rank": 4}, "3 inputs"),
        ({"targets": TARGETS, "target_names": ["a"]}, "1 target names for 2"),
        ({"targets": True}, "stream"),
    ],
)
def test_bad_targets_are_refused(options, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.estimate(SAMPLES, **options)
