"""From operands to a Program: one rule a block, and then what the objective asks for."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from cumulantnet.runtime.backends.backends import UncapturableError
from cumulantnet.runtime.backends.kernels import activation_kernel
from cumulantnet.runtime.backends.ops import KernelStage
from cumulantnet.runtime.frontend.network import Activation
from cumulantnet.runtime.frontend.vertices import AddedNoise, Gate, Power, Product, Rows
from cumulantnet.runtime.propagation.capture import CapturedProgram
from cumulantnet.runtime.propagation.components import Components
from cumulantnet.runtime.propagation.objectives import LoweredBlock, LoweredNetwork, Objective, Results
from cumulantnet.runtime.propagation.operands import Operands
from cumulantnet.runtime.propagation.program import Builder, Program, Value
from cumulantnet.runtime.propagation.rules.activation import activation_rule
from cumulantnet.runtime.propagation.rules.gate import gate_rule
from cumulantnet.runtime.propagation.rules.noise import added_noise_rule
from cumulantnet.runtime.propagation.rules.power import power_rule
from cumulantnet.runtime.propagation.rules.product import product_rule
from cumulantnet.runtime.propagation.rules.rows import rows_rule
from cumulantnet.runtime.propagation.rules.rule import VertexRule
from cumulantnet.runtime.propagation.schedule import Mask, Schedule, schedule
from cumulantnet.runtime.propagation.storage.inputs import input_state
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State
from cumulantnet.runtime.propagation.storage.whole import Whole
from cumulantnet.runtime.propagation.truncation import Truncation
from cumulantnet.runtime.propagation.validity import nearest_valid

RULES: dict[type, VertexRule] = {
    Activation: activation_rule,
    Product: product_rule,
    Gate: gate_rule,
    AddedNoise: added_noise_rule,
    Rows: rows_rule,
    Power: power_rule,
}
_JOINT_TOLERANCE = 1e-8  # of summed edges, where nothing else is neglected
_MOST_REMEMBERED, _MOST_CAPTURED_BYTES = 128, 2**26

# Rough seconds on one core. What numba saves in each run:
_ON_A_STAGE, _ON_A_STATEMENT, _ON_AN_OPERATION, _ON_A_PRODUCT, _ON_VERTICES = 1.3e-4, 3e-6, 5e-10, 3e-12, 8e-4
_WITH_THE_GRADIENT = 3
# What compiling costs. The code is kept on disk, so one call is charged about a quarter of the real time.
_TO_COMPILE, _FOR_VERTICES, _FOR_A_STATEMENT = 1.5, 3.0, 5e-4
_LONG_KERNEL = 20_000  # statements; past these, the time grows as a square


@dataclass(frozen=True, eq=False)
class Lowered:
    """`program` gives the results at once. Each of `later` gives one that is costly and rarely read."""

    schedule: Schedule
    results: Results
    program: Program
    later: dict[Value, Program]
    widest: int

    @cached_property
    def captured(self) -> CapturedProgram | None:
        try:
            return CapturedProgram(self.program)
        except UncapturableError:
            return None

    @cached_property
    def break_even(self) -> float:
        """The number of runs from which numba repays its compilation. It follows from the Program alone."""
        kernels = {kernel.activate: kernel for kernel in map(activation_kernel, self.schedule.specs)}
        lengths = [kernel.statements for kernel in kernels.values()]
        cost = _TO_COMPILE + _FOR_A_STATEMENT * sum(length * max(1, length / _LONG_KERNEL) for length in lengths)
        cost += _FOR_VERTICES * any(kernel.vertices for kernel in kernels.values())
        saving = 0.0
        for call in self.program.calls:
            if isinstance(call.op, KernelStage) and not call.op.needs_torch and not call.outputs[0].key:
                own = _ON_A_STAGE
                for step in call.cost.forward:
                    own += (step.in_torch or step.operations) * (_ON_A_PRODUCT if step.operands else _ON_AN_OPERATION)
                if kernel := kernels.get(call.op.stage):
                    own += _ON_A_STATEMENT * kernel.statements + _ON_VERTICES * bool(kernel.vertices)
                saving += own * (_WITH_THE_GRADIENT if call.outputs[0].tracked else 1)
        return cost / saving if saving else math.inf


# It saves time and changes no number: an entry is what `lower` would give again.
_remembered: dict[object, Lowered] = {}


def lowered(operands: Operands, truncation: Truncation, mask: Mask, objective: Objective) -> Lowered:
    """`lower`, remembered for operands of one signature."""
    if mask is not None or operands.signature is None:
        return lower(operands, truncation, mask, objective)
    key = operands.signature, truncation, objective
    if (found := _remembered.get(key)) is None:
        captures = [vars(each).get("captured") for each in list(_remembered.values())]
        if len(captures) >= _MOST_REMEMBERED or sum(each.nbytes for each in captures if each) > _MOST_CAPTURED_BYTES:
            _remembered.clear()
        found = _remembered[key] = lower(operands, truncation, mask, objective)
    return found


def lower(operands: Operands, truncation: Truncation, mask: Mask, objective: Objective) -> Lowered:
    source = operands.source
    planned = schedule(operands.vertices, source.cumulants.order, truncation, mask, objective.order(truncation))
    if objective.is_joint and planned.is_exact and source.like.dtype == torch.float64:
        planned = replace(planned, blocks=tuple(replace(block, tolerance=_JOINT_TOLERANCE) for block in planned.blocks))
    builder = Builder(operands, source.like)
    is_shallow = len(planned.blocks) == len(planned.specs) == 1
    pooled = (
        activation_kernel(planned.specs[0]).pooled if is_shallow and objective.pools and objective.shortcuts else ()
    )
    state, blocks = input_state(builder, pooled, objective.shortcuts), []
    components = Components(builder, planned, truncation.components)
    for block in planned.blocks:
        builder.block = block.position
        linear = LoweredMap(builder, state.width, block.position)
        before = components.pooled(state)
        after, entering_cov = RULES[type(block.vertex)](block, components.entering(block, state, linear), linear)
        after = _projected(builder, after) if objective.project else after
        blocks.append(LoweredBlock(block, before, linear, entering_cov, components.pooled(after)))
        state = after
    builder.block = len(blocks)
    readout = LoweredMap(builder, state.width, len(blocks))
    is_pooled = bool(pooled) and source.groups > 1
    results = objective.lower(LoweredNetwork(builder, planned, blocks, components.pooled(state), readout, is_pooled))

    everything = builder.program()
    at_once = everything.towards(results.now)
    later = {
        value: everything.towards([value], at_once.filled | {each.value for each in everything.inputs})
        for value in results.later
    }
    program = everything.towards([*results.now, *(value for part in later.values() for value in part.borrowed)])
    widest = max(linear.outputs for linear in (*(each.linear for each in blocks), readout))
    return Lowered(planned, results, program, later, widest)


def _projected(builder: Builder, state: State) -> State:
    """With the nearest valid covariance. Forms other than the whole one are valid as they are."""
    if state.order < 2 or not isinstance(stored := state.formats[1], Whole):
        return state
    cov = builder.compute("project", nearest_valid, stored.cumulant, shape=stored.cumulant.shape)
    return replace(state, formats=(state.formats[0], replace(stored, cumulant=cov), *state.formats[2:]))
