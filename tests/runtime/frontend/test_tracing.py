"""What is read is the model that runs, and reading changes nothing."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from example_models import Custom, randomised
from faithful import assert_faithful, custom
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import cumulantnet as cn
from cumulantnet.runtime.frontend.network import Reader, read_network


def frozen_first(self, x):
    with torch.no_grad():
        features = self.a(x).tanh()
    return self.b(features)


def frozen_weight(self, x):
    with torch.no_grad():
        weight = self.a.weight * 2
    return F.linear(self.b(x), weight)


def inferred(self, x):
    with torch.inference_mode():
        features = F.max_pool1d(self.a(x)[:, None], 1)[:, 0]
    return self.b(features.clone())


def overwritten_constant(self, x):
    scale = self.gain * 2
    first = x * scale
    scale += 1
    return first + self.a.bias


def logging(self, x):
    self.largest = x.sort(1).values.log()
    return self.a(x)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, by_output):
        (x,) = ctx.saved_tensors
        return by_output * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, by_output: -by_output)


FORWARDS = {
    "isinstance": lambda self, x: x * 3 if isinstance(x, torch.Tensor) and torch.is_tensor(self.gain) else x,
    "parameters()": lambda self, x: F.linear(x, *list(self.a.parameters())),
    "made in forward": lambda self, x: nn.ReLU()(x) + torch.ones(4, device=x.device) + torch.tensor([1.0]),
    "no_grad": frozen_first,
    "no_grad on a weight": frozen_weight,
    "inference_mode": inferred,
    "detach": lambda self, x: self.b((h := self.a(x).tanh()) + 2 * h.detach()) + F.linear(x, self.a.weight.data),
    "overwritten constant": overwritten_constant,
    "unread results": logging,
    "weights into Python": lambda self, x: self.a(x) * self.b.bias.detach().max().item(),
    "function in place": lambda self, x: cn.Elementwise(nn.ReLU6(inplace=True), [0, 6])(h := self.a(x)) + h,
    "own backward": lambda self, x: Swish.apply(self.a(x)),
    "constant output": lambda self, x: torch.cat([x, self.a.bias.expand(len(x), 4)], 1)[:, 4:],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_values_and_gradients_are_the_models(forward):
    model = custom(forward)
    assert_faithful(model, (4,))
    reader, samples = Reader(model, 4), torch.linspace(-2, 2, 12, dtype=torch.float64).view(3, 4)
    with torch.no_grad():
        reader()
        for parameter in model.parameters():
            parameter.mul_(-1.5)
    rows = samples
    for operation in reader():
        rows = operation(rows)
    torch.testing.assert_close(rows, model(samples))
    assert rows.requires_grad == model(samples).requires_grad


def test_a_detached_branch_has_the_gradient_that_samples_give():
    model = custom(lambda self, x: 3 * (h := self.a(x)) + h.detach())
    samples = torch.randn(50, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    out = cn.propagate(model, cn.Cumulants(samples.mean(0), samples.T.cov()), backend="torch")
    ours, real = (torch.autograd.grad(cov.sin().sum(), model.a.weight) for cov in (out.cov, model(samples).T.cov()))
    torch.testing.assert_close(ours, real)


class ReversedView(Reversal):
    forward = staticmethod(lambda ctx, x: x.view_as(x))


class Clipping(Reversal):
    backward = staticmethod(lambda ctx, by_output: by_output.clamp(-100, 100))


def hooked(self, x):
    hidden = self.a(x)
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return self.b(hidden)


def with_backward_hook(self, x):
    with self.b.register_full_backward_hook(lambda module, by_input, by_output: (2 * by_input[0],)):
        return self.b(self.a(x))


@pytest.mark.parametrize(
    "forward",
    [
        *(lambda self, x, kind=kind: kind.apply(self.a(x)) for kind in (Reversal, ReversedView, Clipping)),
        lambda self, x: self.b(x) + 1e-9 * Reversal.apply(self.a(x)),
        lambda self, x: x * Reversal.apply(self.a.bias),
        hooked,
        with_backward_hook,
    ],
)
def test_a_backward_that_is_no_derivative_is_refused(forward):
    model, x = custom(forward), cn.noisy(torch.ones(1, 4).double(), 1.0)
    with pytest.raises(cn.CumulantNetError, match="not the derivative of its forward"):
        cn.propagate(model, x, 2, "torch")
    reader = Reader(model, 4)
    with torch.no_grad():
        torch.testing.assert_close(cn.propagate(model, x, 2, "torch").mean, model(x.mean))
        reader()
    with pytest.raises(cn.CumulantNetError, match="not the derivative"):
        reader()


@pytest.mark.parametrize(
    "forward",
    [frozen_first, lambda self, x: self.a(x) + x.data, lambda self, x: self.a(Reversal.apply(x))],
)
def test_a_gradient_by_an_input_that_the_model_stops_is_refused(forward):
    model, mean = custom(forward), torch.ones(1, 4).double()
    assert cn.propagate(model, cn.noisy(mean, 1.0), 2, "torch").mean.requires_grad
    with pytest.raises(cn.CumulantNetError, match="gradient by the input"):
        cn.propagate(model, cn.noisy(mean.requires_grad_(), 1.0), 2, "torch")


@pytest.mark.parametrize("activation", [torch.tanh, torch.relu])
def test_a_detached_hidden_layer_has_the_gradient_that_samples_give(activation):
    model = custom(lambda self, x: self.b(h := activation(self.a(x.expand(-1, 4)))) - 2 * h.detach())
    points = torch.linspace(-8, 8, 20_001, dtype=torch.float64)[:, None]
    sampled = model(points).T.cov(aweights=(-points[:, 0].square() / 2).exp(), correction=0)
    out = cn.propagate(model, cn.noisy(torch.zeros(1, 1).double(), 1.0), 2, "torch")
    ours, real = (torch.autograd.grad(cov.sum(), model.a.weight) for cov in (out.cov, sampled))
    torch.testing.assert_close(ours, real, rtol=5e-3, atol=5e-3)


def test_a_subclass_that_overrides_call():
    class Shifted(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) + 1

    assert_faithful(randomised(nn.Sequential(Shifted(3, 2))), (3,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model():
    assert_faithful(torch.jit.script(cn.mlp([3, 4, 2], seed=0, dtype=torch.float64)), (3,))


def test_reading_leaves_the_model_and_the_random_state():
    def forward(self, x):
        self.gain.add_(1)
        self.calls += 1
        self.b.weight.data = self.b.weight.data.clamp(max=0.1)
        self.seen.append(x)
        self.last = F.dropout(x) + torch.randn(4, generator=self.generator)
        self.total = self.total + x.sum()
        return self.b(self.a(x)) * self.gain * self.calls

    model = custom(forward).train()
    model.a, model.calls, model.seen = parametrizations.spectral_norm(model.a), 0, []
    model.generator = torch.Generator()
    model.register_buffer("total", torch.zeros(()))
    before, state = copy.deepcopy(model), torch.get_rng_state()
    (step,) = read_network(model, 4)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.calls, model.seen, hasattr(model, "last")) == (0, [], False)
    samples = torch.eye(4, dtype=torch.float64)
    torch.testing.assert_close(step(samples), before(samples))


def test_a_refused_model_is_left_too():
    model = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(cn.CumulantNetError):
        read_network(model, 4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_threads_read_at_once():
    meeting = threading.Barrier(2, timeout=30)

    def forward(self, x):
        hidden = self.a(x)
        meeting.wait()
        return self.b(cn.Quadratic()(hidden))

    models = [randomised(Custom(forward), seed) for seed in (0, 1)]
    shared = custom(logging)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_faithful, models, [(4,)] * 2))
        list(pool.map(read_network, [shared] * 8, [4] * 8))
    assert not hasattr(shared, "largest")


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_fit_records_once_and_leaves_frozen_weights(backend):
    runs = []
    model, hooked = custom(lambda self, x: runs.append(1) or frozen_first(self, x)), cn.mlp([4, 3, 4], seed=0).double()
    hooked[0].weight.register_hook(torch.zeros_like)
    stats = cn.Statistics(
        cn.Cumulants(torch.eye(4).double(), torch.eye(4).double().expand(4, 4, 4)), [1] * 4, torch.eye(4)
    )
    for network, frozen, trained in ((model, model.a, model.b), (hooked, hooked[0], hooked[2])):
        before = frozen.weight.clone(), trained.weight.clone()
        cn.fit(network, stats, 12, 1e-2, backend=backend, check=False)
        assert torch.equal(frozen.weight, before[0]) and not torch.equal(trained.weight, before[1])
    assert len(runs) <= 4


def test_only_the_fewest_entries_pass_a_vertex():
    def bypass(forward, shape):
        return [step.bypass for step in assert_faithful(custom(forward), shape)[1::2]]

    def wide(self, x):  # three functions of x are read later, and x itself is fewer
        first, second = self.a(x), self.b(x)
        return torch.cat([x.tanh() + first, x.relu()[:, :1] + second, x], 1)

    def steps(self, x):  # each step needs only the later rows of one product
        given, state = self.a(x), 0
        for row in given.unbind(1):
            state = torch.tanh(row + state)
        return state

    assert bypass(wide, (4,)) == [4]
    assert bypass(lambda self, x: x.tanh() + x.sum(1, keepdim=True), (4,)) == [1]
    assert bypass(steps, (4, 4)) == [12, 8, 4, 0]


def test_torch_func_reaches_the_parameters():
    model = custom(lambda self, x: x + self.b(cn.Quadratic()(self.a(x))))
    x = cn.Cumulants(torch.ones(4, dtype=torch.float64), torch.eye(4, dtype=torch.float64))

    class Variance(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self):
            return cn.propagate(self.model, x).cov.trace()

    whole = Variance()
    ours = torch.func.grad(lambda given: torch.func.functional_call(whole, given, ()))(dict(whole.named_parameters()))
    torch.testing.assert_close(ours["model.a.weight"], torch.autograd.grad(whole(), model.a.weight)[0])
    means = torch.stack([x.mean, 2 * x.mean])
    mean_of = lambda mean: cn.propagate(model, cn.Cumulants.from_packed([mean, x.cov])).mean  # noqa: E731
    torch.testing.assert_close(
        torch.func.jacrev(mean_of)(means[1]), torch.autograd.functional.jacobian(mean_of, means[1])
    )


def random_wiring(seed):
    """Slices, sums, matrices and activations of earlier values, in a random graph."""

    def forward(self, x):
        choice, values = random.Random(seed).choice, [x]
        for _ in range(25):
            a, b = choice(values), choice(values[-4:])
            ways = (
                self.a(a),
                a + b,
                b.tanh(),
                b.relu() - a,
                torch.cat([a[:, 2:], b[:, :2]], 1),
                a.mean(1, True).expand_as(b),
            )
            values.append(choice(ways))
        return values[-1] + choice(values) + choice(values)[:, :1]

    return custom(forward)


@pytest.mark.parametrize("seed", range(12))
def test_any_wiring(seed):
    assert_faithful(random_wiring(seed), (4,))


def test_autocast_and_inference_mode_change_nothing():
    model = custom(lambda self, x: x + self.a(x).relu()).float()
    expected = read_network(model, 4)
    for mode in (torch.autocast("cpu"), torch.inference_mode()):
        with mode:
            operations = read_network(model, 4)
        torch.testing.assert_close(operations[0].weight, expected[0].weight)
