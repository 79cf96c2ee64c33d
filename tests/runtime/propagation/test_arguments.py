"""Several arguments and outputs, and the covariance of input and output."""

import collections
import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from quadrature_oracle import hidden_covariance, pair
from torch import nn
from torch.testing import assert_close

import cumulantnet as cn

PHI = {"relu": lambda z: np.maximum(z, 0), "tanh": np.tanh}


def gaussian(width, seed, batch=()):
    generator = torch.Generator().manual_seed(seed)
    root = torch.randn(*batch, width, width, generator=generator, dtype=torch.float64) / width**0.5
    return cn.Cumulants(torch.randn(*batch, width, generator=generator, dtype=torch.float64), root @ root.mT)


class Dynamics(nn.Module):
    def __init__(self, activation="tanh", hidden=(8,), pack=lambda following, reward: (following, reward)):
        super().__init__()
        self.net = cn.mlp([5, *hidden, 4], activation, seed=0, weight_std=1.3, dtype=torch.float64)
        self.pack = pack

    def forward(self, state, action, dt=1.0):
        y = self.net(torch.cat([state, action], -1))
        return self.pack(state + dt * y[:, :3], 1e-3 * y[:, 3])


STATE, ACTION = gaussian(3, 0), gaussian(2, 1)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("activation", PHI)
def test_joint_and_cross_covariances_against_quadrature(activation, backend):
    model = Dynamics(activation)
    first, bias, last, _ = (p.detach().numpy() for p in model.parameters())
    mean, cov = np.r_[STATE.mean, ACTION.mean], torch.block_diag(STATE.cov, ACTION.cov).numpy()
    z, inner = first @ mean + bias, first @ cov @ first.T
    std, own = np.sqrt(inner.diagonal()), np.sqrt(cov.diagonal())
    across = [
        [pair(lambda x: x, PHI[activation], (mean[i], z[r]), (own[i], std[r]), c) for r, c in enumerate(row)]
        for i, row in enumerate(cov @ first.T)
    ]
    whole = np.block([[cov, np.array(across)], [np.array(across).T, hidden_covariance(PHI[activation], z, std, inner)]])
    readout = np.hstack([np.diag([1, 1, 1, 0, 0])[:4], last]) * np.array([[1], [1], [1], [1e-3]])

    out = cn.propagate(model, (STATE, ACTION), backend=backend, cross=True)
    assert out.cov.detach().numpy() == pytest.approx(readout @ whole @ readout.T, abs=1e-7)
    assert out.cross.detach().numpy() == pytest.approx(whole[:5] @ readout.T, abs=1e-9)
    assert out.part(1).cov.item() == pytest.approx(readout[3] @ whole @ readout[3], rel=1e-6)
    assert float(out.error) == 0 and out.part(0).cross.shape == (5, 3)


Named = collections.namedtuple("Named", "following reward")


def test_dicts_and_named_tuples_are_tuples_with_names():
    plain = cn.propagate(Dynamics(), (STATE, ACTION))
    for pack in (Named, lambda a, b: {"following": a, "reward": b}):
        out = cn.propagate(Dynamics(pack=pack), {"action": ACTION, "state": STATE})
        assert_close((out.part("reward").cov, out.part(0).mean), (plain.cov[3:, 3:], plain.mean[:3]))
    with pytest.raises(cn.CumulantNetError, match="'following', 'reward'"):
        out.part("cost")


def test_one_input_and_an_lstms_nested_outputs():
    model, x = nn.LSTM(2, 3, num_layers=2, batch_first=True).double(), cn.noisy(torch.ones(1, 2, 2).double(), 1e-4)
    out, (outputs, (hidden, cell)) = cn.propagate(model, x, 2), model(torch.ones(1, 2, 2).double())
    assert_close(out.part(0).mean, outputs.flatten(1), atol=1e-6, rtol=0)
    assert_close(out.part(1).mean[0], torch.cat([hidden.flatten(), cell.flatten()]), atol=1e-6, rtol=0)
    assert_close(cn.predict(model, x).part(1).mean, out.part(1).mean.detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(2,), (1, 2)])
def test_an_argument_without_noise_is_a_point_with_a_gradient(shape):
    action, point = (ACTION.mean.reshape(shape).clone().requires_grad_() for _ in range(2))
    out = cn.propagate(Dynamics(), (STATE, action, 0.5), cross=True)
    same = cn.propagate(Dynamics(), (STATE, cn.Cumulants(point.flatten()), torch.tensor(0.5)), cross=True)
    assert_close((out.mean, out.cov, out.cross), (same.mean, same.cov, same.cross[:3]))
    assert_close(torch.autograd.grad(out.cov.sum(), action), torch.autograd.grad(same.cov.sum(), point))


class Chosen(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2, dtype=torch.float64)
        self.dynamics = Dynamics()

    def forward(self, state, choice):
        return self.dynamics(state, self.table(choice))


def test_each_group_has_its_own_action_or_index():
    model, choices = Chosen(), torch.tensor([3, 0, 2])
    states, actions = cn.noisy(STATE.cov, 0.3), model.table(choices).detach()
    by_action, by_index = (
        cn.propagate(m, (states, a), cross=True) for m, a in ((model.dynamics, actions), (model, choices))
    )
    assert_close((by_action.mean, by_action.cov, by_action.cross), (by_index.mean, by_index.cov, by_index.cross))
    assert_close(by_action.cov[2:], cn.propagate(model.dynamics, (cn.noisy(STATE.cov[2:], 0.3), actions[2])).cov)
    assert_close(cn.predict(model, (states, choices), 0.005).mean, by_action.mean.detach(), atol=0.02, rtol=0)


def test_the_check_holds_a_small_output_on_its_own_scale():
    class Lopsided(nn.Module):
        def forward(self, x):
            return 1e3 * x, (5 - 100 * x.relu().sum(1)).sigmoid()

    x = cn.noisy(torch.zeros(1, 2).double(), 1.0)
    truth = cn.predict(Lopsided(), x, 0.002).part(1)
    assert (cn.propagate(Lopsided(), x, 2).part(1).mean - truth.mean).abs() > 0.15 * truth.cov.sqrt()
    with pytest.raises(cn.AccuracyError, match="the mean of output 1"):
        cn.propagate(Lopsided(), x)


def test_a_deep_model_is_checked_and_compared():
    model, given = Dynamics(hidden=(24, 24)), (STATE, ACTION)
    out, truth = cn.propagate(model, given, cross=True), cn.predict(model, given, 0.005)
    assert 0 < float(out.error) < 0.1 and (out.mean - truth.mean).norm() < 0.1 * truth.cov.trace().sqrt()
    assert cn.compare(model, given, count=20_000).output.mean_error < 0.1
    assert len(cn.propagate_layers(model, given, 2)) == 3 and cn.plan(model, given).operations > 0


def test_a_compiled_rollout_follows_new_actions_and_settings():
    model, actions = Dynamics(), torch.linspace(-1, 1, 6).double().view(3, 2).requires_grad_()
    step, found = cn.compile(model, (STATE, actions[0], 0.5), backend="torch", cross=True), []
    for call in (step, lambda given: cn.propagate(model, given, cross=True)):
        state = STATE
        for action, dt in zip(actions, (0.5, 0.5, 0.2), strict=True):
            state = call((state, action, dt)).part(0)
        found.append((state.cov, state.cross, torch.autograd.grad(state.cov.trace(), [actions, model.net[0].weight])))
    assert_close(*found)
    assert list(step.state_dict()) == [f"model.{name}" for name in model.state_dict()]
    with pytest.raises(cn.CumulantNetError, match="compile again"):
        step((STATE, actions, 0.5))
    plain = cn.compile(model, (STATE, ACTION), backend="torch")
    assert_close(copy.deepcopy(plain)((STATE, ACTION)).cov, plain((STATE, ACTION)).cov)


def test_higher_orders_of_independent_arguments():
    class Sum(nn.Module):
        def forward(self, a, b):
            return a + 2 * b

    a, b = (cn.Cumulants([0.0], [[1.0]], [[[skew]]]) for skew in (0.5, 0.25))
    assert cn.propagate(Sum(), (a, b), 3)[3].item() == pytest.approx(2.5)
    assert cn.propagate(Sum(), (a, b.truncated(2)), 3)[3].item() == pytest.approx(0.5)


@pytest.mark.parametrize("call", [cn.propagate, cn.predict, cn.compile, cn.compare, cn.sensitivity])
def test_a_missing_argument_is_named(call):
    with pytest.raises(cn.CumulantNetError, match="takes state, action") as refusal:
        call(Dynamics(), STATE)
    assert "input_shape" not in str(refusal.value)
    with pytest.raises(cn.CumulantNetError, match="do not fit"):
        call(Dynamics(), {"state": STATE, "act": ACTION})


def test_groups_that_differ_are_refused():
    with pytest.raises(cn.CumulantNetError, match="different groups"):
        cn.propagate(Dynamics(), (gaussian(3, 0, (2,)), gaussian(2, 0, (3,))))


@pytest.mark.parametrize("batch", [1, 4, "n"])
def test_an_onnx_file_with_two_inputs_and_two_outputs(batch, tmp_path):
    weight = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")
    nodes = [
        helper.make_node("Concat", ["state", "action"], ["both"], axis=1),
        helper.make_node("MatMul", ["both", "weight"], ["z"]),
        helper.make_node("Tanh", ["z"], ["following"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, size]) for name, size in side.items()]
        for side in ({"state": 3, "action": 2}, {"following": 3, "z": 3})
    ]
    graph = helper.make_graph(nodes, "step", *ends, [numpy_helper.from_array(weight, "weight")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), tmp_path / "m.onnx")
    model, rows = cn.load_model(tmp_path / "m.onnx"), torch.randn(1 if batch == 1 else 4, 5)
    given = {"action": rows[:, 3:], "state": rows[:, :3]}
    expected = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {k: v.numpy() for k, v in given.items()})
    assert_close(model(**given), tuple(map(torch.from_numpy, expected)))
    out = cn.propagate(model, {"action": ACTION, "state": STATE})
    assert_close(
        out.part("z").cov, torch.tensor(weight.T @ torch.block_diag(STATE.cov, ACTION.cov).numpy() @ weight).float()
    )
    assert_close(
        cn.predict(model, (STATE, ACTION), 0.005).part("following").mean, out.part(0).mean.detach(), atol=0.02, rtol=0
    )
    with pytest.raises(cn.CumulantNetError, match="takes state, action"):
        cn.propagate(model, STATE)


def test_explain_tells_a_regressor_what_to_use():
    x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    with pytest.raises(cn.CumulantNetError, match="regression"):
        cn.explain(cn.mlp([2, 4, 1], seed=0), x, x[:, 0] * x[:, 1])
