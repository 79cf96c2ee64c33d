"""From operands to a Program: one passage a block, and then what the objective asks for."""

from dataclasses import dataclass, replace
from typing import Any, Generic

from cumulantnet.runtime.backends.kernels import activation_kernel
from cumulantnet.runtime.frontend.network import Activation
from cumulantnet.runtime.propagation.components.carrier import Carrier
from cumulantnet.runtime.propagation.objectives import Course, Objective, Results, Visit
from cumulantnet.runtime.propagation.operands import Operands
from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Program, Slot
from cumulantnet.runtime.propagation.rules.joint import JOINT_PASSAGES
from cumulantnet.runtime.propagation.rules.passage import Passage
from cumulantnet.runtime.propagation.rules.tiles import pass_any_activation
from cumulantnet.runtime.propagation.schedule import Mask, Schedule, schedule
from cumulantnet.runtime.propagation.storage.inputs import input_state
from cumulantnet.runtime.propagation.storage.state import State, Through
from cumulantnet.runtime.propagation.storage.whole import Whole
from cumulantnet.runtime.propagation.truncation import Rule
from cumulantnet.runtime.propagation.validity import nearest_valid

PASSAGES: dict[type, Passage] = {Activation: pass_any_activation, **JOINT_PASSAGES}
_MOST_REMEMBERED = 128


@dataclass(frozen=True, eq=False)
class Lowered(Generic[Results]):
    """`program` gives the results at once. Each of `later` gives one that is costly and rarely read."""

    schedule: Schedule
    results: Results
    program: Program
    later: dict[Slot, Program]
    widest: int


_remembered: dict[object, Lowered[Any]] = {}


def lowered(operands: Operands, rule: Rule, mask: Mask, objective: Objective[Results]) -> Lowered[Results]:
    """`lower`, remembered for networks of one outline."""
    outline = operands.outline() if mask is None else None
    if outline is None:
        return lower(operands, rule, mask, objective)
    key = outline, rule, objective
    if (found := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = lower(operands, rule, mask, objective)
    return found


def lower(operands: Operands, rule: Rule, mask: Mask, objective: Objective[Results]) -> Lowered[Results]:
    source = operands.source
    planned = schedule(operands.vertices, source.cumulants.order, rule, mask, objective.order(rule))
    builder = Builder(operands, source.like)
    is_shallow = len(planned.blocks) == len(planned.specs) == 1
    pooled = activation_kernel(planned.specs[0]).pooled if is_shallow and objective.pools else ()
    state, visits = input_state(builder, pooled, objective.skips_constant_inputs), []
    carrier = Carrier(builder, planned, rule.components)
    for block in planned.blocks:
        builder.block = block.position
        through = Through(builder, state.width, block.position)
        before = carrier.pooled(state)
        after, entering_cov = PASSAGES[type(block.vertex)](block, carrier.entering(block, state, through), through)
        after = _projected(builder, after) if objective.project else after
        visits.append(Visit(block, before, through, entering_cov, carrier.pooled(after)))
        state = after
    builder.block = len(visits)
    readout = Through(builder, state.width, len(visits))
    is_pooled = bool(pooled) and source.groups > 1
    results = objective.lower(Course(builder, planned, visits, carrier.pooled(state), readout, is_pooled))

    everything = builder.program()
    at_once = everything.towards(results.now)
    later = {
        slot: everything.towards([slot], at_once.filled | {f.slot for f in everything.feeds}) for slot in results.later
    }
    program = everything.towards([*results.now, *(slot for part in later.values() for slot in part.borrowed)])
    widest = max(through.outputs for through in (*(visit.through for visit in visits), readout))
    return Lowered(planned, results, program, later, widest)


def _projected(builder: Builder, state: State) -> State:
    """With the nearest valid covariance. Forms other than the whole one are valid as they are."""
    if state.order < 2 or not isinstance(form := state.forms[1], Whole):
        return state
    cov = builder.compute("project", nearest_valid, form.cumulant, shape=form.cumulant.shape)
    return replace(state, forms=(state.forms[0], replace(form, cumulant=cov), *state.forms[2:]))
