"""The default truncation: exact, or the cheapest expansion that a pilot sample confirms, or a refusal."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet.runtime.base.modes import is_functorch_active
from cumulantnet.runtime.frontend.vertices import on_samples
from cumulantnet.runtime.propagation.arguments import Joint
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.outcomes import Layer, valid_layers, valid_loss, valid_output
from cumulantnet.runtime.propagation.truncation import Truncation
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.pilot import COV_LIMIT, LIKELIHOOD_LIMIT, LOSS_LIMIT, Claim, Pilot, Verdict
from cumulantnet.runtime.sampling.precision import sampled_model
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, LIKELIHOOD, sample_losses
from cumulantnet.runtime.statistics.statistics import Statistics

Result = TypeVar("Result")
Run = Evaluation

_CANDIDATES = (
    *(Truncation(2, components=count) for count in (3, 9, 27, 81)),
    *(Truncation(3, wide=True, components=count) for count in (1, 3, 9)),
)
_MOST_COST = 100  # times that of order 2
_FREE_OPERATIONS = 1e9  # a small network spends its time in Python, whatever its plan
_CALLS, _ROWS_A_CALL = 16, 64
DEEP_LIKELIHOOD = (
    "higher cumulants give the likelihood exactly only at depth 1 and order 4, and cannot be drawn from to check it: "
    "describe the data by Gaussian components, or name a truncation"
)
_WAYS_ON = "Use cn.predict, which samples to a stated error, or name a truncation, which is not checked."


def checked_output(run: Evaluation) -> tuple[Run, Cumulants]:
    """`run` has order 2. Also gives the evaluation that was chosen."""
    run, (output,) = _checked_cumulants(run, lambda run: {"the output": valid_output(run)}, lambda run: [])
    return run, output


def checked_layers(run: Evaluation) -> tuple[Run, list[Layer]]:
    names: list[str] = []

    def sides(run: Run) -> dict[str, Cumulants]:
        *layers, output = valid_layers(run)
        names[:] = [layer.name for layer in layers]
        found = {}
        for position, layer in enumerate(layers):
            found[f"the input of layer {position}, {layer.name},"] = layer.before
            found[f"layer {position}, {layer.name},"] = layer.after
        return {**found, "the output": output.after}

    def steps(run: Run) -> list[Any]:
        return [step for pair in zip(run.operands.maps, run.operands.vertices, strict=False) for step in pair]

    run, (*hidden, output) = _checked_cumulants(run, sides, steps)
    return run, [*map(Layer, names, hidden[::2], hidden[1::2]), Layer("output", output, output)]


def checked_loss(run: Evaluation, objective: str) -> tuple[Run, Tensor]:
    stats, schedule = run.given, run.lowered.schedule
    assert isinstance(stats, Statistics)
    # The cross-entropy takes the logits as Gaussian, which they are only without a vertex.
    has_no_closure = objective != CROSS_ENTROPY or (not schedule.blocks and stats.cumulants.order <= 2)
    if run.like.is_meta or (schedule.is_exact and has_no_closure):
        return run, valid_loss(run)
    _require_checkable(run, stats.cumulants)
    if objective == LIKELIHOOD and stats.cumulants.order > 2:
        raise AccuracyError(DEEP_LIKELIHOOD)
    gaussian = stats.truncated(2)
    forward, inputs = _sampled(run, gaussian.cumulants)
    width, targets = stats.cumulants.width, stats.targets.detach().to(inputs.mean)

    def losses(rows: Tensor, groups: Tensor) -> Tensor:
        outputs = forward(rows[..., :width])
        wanted = rows[..., width:] if stats.joint else targets[groups, None, None].expand(*rows.shape[:3], -1)
        return sample_losses(outputs.flatten(0, 2), wanted.flatten(0, 2), objective).view(*rows.shape[:3], 1)

    pilot = Pilot(losses, Inputs.of(gaussian.joint, forward.like) if gaussian.joint else inputs, [1], run.like.dtype)
    shares = stats.weights.detach()
    size = float(shares.to(targets) @ targets.square().sum(1)) + run.target_variance
    rounding = 64 * torch.finfo(run.like.dtype).eps * size

    def judge(value: Tensor) -> Verdict:
        return pilot.judge_loss(
            value.detach(), shares, rounding, LIKELIHOOD_LIMIT if objective == LIKELIHOOD else LOSS_LIMIT
        )

    if stats.cumulants.order <= 2:
        return _cheapest(run, valid_loss, judge)[:2]
    with torch.no_grad():
        part = _cheapest(run.on(gaussian), valid_loss, judge, candidates=())[1]
    value = valid_loss(run)
    _require_small_change("the loss", (value.detach() - part).abs() / (part + rounding), LOSS_LIMIT)
    return run, value


def _checked_cumulants(
    run: Run, results: Callable[[Run], dict[str, Cumulants]], hidden_steps: Callable[[Run], Sequence[Any]]
) -> tuple[Run, list[Cumulants]]:
    """`results` gives the cumulants after each of the `hidden_steps`, and then those of the output."""
    given = run.given
    assert isinstance(given, Cumulants)
    if run.like.is_meta:
        return run, list(results(run).values())
    if run.lowered.schedule.is_exact:
        return run, [each.replace(error=each.mean.new_zeros(each.batch_shape)) for each in results(run).values()]
    _require_checkable(run, given)
    gaussian = given.truncated(2)
    forward, inputs = _sampled(run, gaussian)

    def judge(found: dict[str, Cumulants]) -> Verdict:
        if isinstance(run.model, Joint) and len(found) == 1:
            return _judge_parts(run.model, found["the output"], forward, inputs)
        claims = [_claim(name, each) for name, each in found.items()]
        widths = [each.width for each in found.values()]
        return Pilot(_states(run, forward, hidden_steps(run)), inputs, widths, run.like.dtype).judge(claims)

    if given.order <= 2:
        run, found, verdict = _cheapest(run, results, judge)
    else:
        with torch.no_grad():
            _, part, verdict = _cheapest(run.on(gaussian), results, judge, candidates=())
        found = results(run)
        if (output := found["the output"]).order > 1:
            cov = part["the output"].cov
            change = torch.linalg.matrix_norm(output.cov.detach() - cov) / torch.linalg.matrix_norm(cov)
            _require_small_change("the covariance of the output", change, COV_LIMIT)
    pairs = zip(found.values(), verdict.errors, strict=True)
    return run, [each.replace(error=error.to(each.mean).reshape(each.batch_shape)) for each, error in pairs]


def _judge_parts(joint: Joint, whole: Cumulants, forward: Forward, inputs: Inputs) -> Verdict:
    """Each output on its own scale, and then all of them with any inputs, each part in its own standard deviations."""
    parts = {
        f"output {place if name is None else name!r}": span for place, (name, span, _) in enumerate(joint.parts) if span
    }
    claims = [_claim(name if len(parts) > 1 else "the output", whole.selected(span)) for name, span in parts.items()]
    mean, cov = _claim("", whole)[1:]
    variances = torch.ones_like(mean) if cov is None else cov.diagonal(dim1=1, dim2=2)
    sizes = [*map(len, parts.values()), *[whole.width - joint.parts[-1].span.stop] * joint.cross]
    totals = torch.stack([part.sum(1) for part in variances.split(sizes, 1)], 1)
    scales = totals.rsqrt().nan_to_num(0, 0).repeat_interleave(torch.tensor(sizes, device=mean.device), 1)
    claims.append(
        Claim("the joint output", mean * scales, None if cov is None else cov * scales[..., None] * scales[:, None])
    )

    def observe(rows: Tensor, groups: Tensor) -> Tensor:
        outputs = forward(rows)
        return torch.cat([outputs[..., : joint.parts[-1].span.stop], outputs * scales[groups, None, None]], 3)

    verdict = Pilot(observe, inputs, [claim.mean.shape[1] for claim in claims], mean.dtype).judge(claims)
    if verdict.objection is not None:
        return verdict
    shares = totals[:, : len(parts)].T.cpu()
    squares = (torch.stack(list(verdict.errors[:-1])) ** 2 * shares).sum(0) / shares.sum(0)
    return Verdict(None, [squares.nan_to_num(0).sqrt()])


@torch.no_grad()
def _sampled(run: Run, gaussian: Cumulants) -> tuple[Forward, Inputs]:
    """Weights that `forward` draws are shared by a batch. That shows in how the calls differ on one repeated row."""
    forward, inputs = sampled_model(run.model, run.shape, gaussian, seed=0)
    if forward.is_random:
        row = inputs[:1].rows(inputs.mean.new_ones(1, 1, inputs.dimensions))
        outputs = forward(row.expand(1, _CALLS, _ROWS_A_CALL, -1))[0]
        between, within = outputs.mean(1).var(0).sum(), outputs.var(1).mean(0).sum() / _ROWS_A_CALL
        forward.draws_once_a_call = bool(between > 3 * within)
    return forward, inputs


def _claim(name: str, result: Cumulants) -> Claim:
    width = result.width
    cov = result.cov.detach().reshape(-1, width, width) if result.order > 1 else None
    return Claim(name, result.mean.detach().reshape(-1, width), cov)


def _states(run: Run, forward: Forward, steps: Sequence[Any]) -> Callable[[Tensor, Tensor], Tensor]:
    """The state after each step, side by side with the real model's output."""
    generator = torch.Generator(run.like.device).manual_seed(0)

    def observe(rows: Tensor, groups: Tensor) -> Tensor:
        state, states = rows.flatten(0, 2).to(run.like), []
        for step in steps:
            states.append(state := on_samples(step, state, generator))
        return torch.cat([*(each.view(*rows.shape[:3], -1) for each in states), forward(rows)], 3)

    return observe


def _cheapest(
    run: Run,
    result_of: Callable[[Run], Result],
    judge: Callable[[Result], Verdict],
    candidates: Sequence[Truncation] = _CANDIDATES,
) -> tuple[Run, Result, Verdict]:
    objections = []
    for attempt in _by_cost(run, candidates):
        try:
            verdict = judge(result := result_of(attempt))
        except CumulantNetError as error:
            if attempt is run and not isinstance(error, AccuracyError):
                raise
            verdict = Verdict(str(error) if attempt is run else "")
        if verdict.objection is None:
            return attempt, result, verdict
        objections.append(verdict.objection)
    others = f", and {len(objections) - 1} finer expansions fail too" if objections[1:] else ""
    raise AccuracyError(f"a pilot sample confirms no expansion: at order 2 {objections[0]}{others}. {_WAYS_ON}")


def _by_cost(run: Run, candidates: Sequence[Truncation]) -> Iterator[Run]:
    yield run
    others = []
    for truncation in candidates:
        with contextlib.suppress(CumulantNetError):  # not every vertex passes order 3
            others.append(run.with_truncation(truncation))
    most = max(_MOST_COST * run.plan.operations, _FREE_OPERATIONS)
    yield from sorted((each for each in others if each.plan.operations <= most), key=lambda each: each.plan.operations)


def _require_checkable(run: Run, given: Cumulants) -> None:
    if is_functorch_active():
        raise AccuracyError("order 2 is not exact here, and torch.func hides what a check needs: name a truncation")
    if given.order > 2 and not run.lowered.schedule.starts_exactly:
        raise AccuracyError(
            f"the first layer is not exact for cumulants up to order {given.order}, and they cannot be drawn from to "
            "check it: name a truncation, which is not checked, or describe the input by Gaussian components"
        )


def _require_small_change(what: str, change: Tensor, limit: float) -> None:
    """Later layers see the input's higher cumulants only in part, so a check without them holds if they do little."""
    if (worst := float(change.nan_to_num(0).max())) > limit:
        raise AccuracyError(
            f"the input's higher cumulants change {what} by {worst:.0%}, and later layers drop them, which no pilot "
            "sample can check: name a truncation, or describe the input by Gaussian components"
        )
