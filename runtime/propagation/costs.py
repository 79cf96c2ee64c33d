"""What a propagation will cost, from the tables that each kernel carries and the sizes at hand."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from cumulantnet._base.spec import KernelSpec, linear_spec
from cumulantnet.runtime.base.memory import format_bytes
from cumulantnet.runtime.kernels.kernels import LINEAR, load_kernel
from cumulantnet.runtime.propagation.states import is_whole
from cumulantnet.runtime.statistics.packing import packed_size

# The length of a summed edge is chosen from the correlations, which a plan does not know. This is a usual one.
_SERIES_TERMS = 16
_INDEX_BYTES = 8
# The holes that torch's freed temporaries leave in the heap are about as large as the live ones.
_ALLOCATOR_SLACK = 2


@dataclass(frozen=True)
class Problem:
    """All that the cost depends on."""

    specs: tuple[KernelSpec, ...]
    widths: tuple[int, ...]
    groups: int
    itemsize: int
    order: int
    for_loss: bool
    gradient: bool
    input_order: int
    rank: int | None = None
    pooled: tuple[int, ...] = ()


@dataclass(frozen=True)
class Step:
    block: int  # an affine map and its activation, counted from 0 as in a mask
    name: str
    operations: int
    nbytes: int


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps of one evaluation. `operations` counts each multiplication and addition."""

    backend: str
    steps: tuple[Step, ...]
    operations: int
    peak_bytes: int

    def __repr__(self) -> str:
        rows = [("block", "step", "operations", "memory")]
        rows += [(str(s.block), s.name, f"{s.operations:,}", format_bytes(s.nbytes)) for s in self.steps]
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{row[0]:>{a}}  {row[1]:<{b}}  {row[2]:>{c}}  {row[3]:>{d}}" for row in rows]
        total = f"{self.operations:,} operations, peak memory {format_bytes(self.peak_bytes)}, backend {self.backend}"
        return "\n".join([*lines, total])


@dataclass(frozen=True)
class _Call:
    layer: int
    spec: KernelSpec
    stage: str
    sizes: dict[str, int]
    adjoint: str | None = "adjoint"


def _value(formula: str, sizes: dict[str, int]) -> int:
    def factor(word: str) -> int:
        size, _, order = word.rpartition("_")
        return int(word) if word.isdigit() else packed_size(sizes[size], int(order)) if order.isdigit() else sizes[word]

    return sum(math.prod(map(factor, monomial.split())) for monomial in formula.split(" + ") if monomial)


def whole_cumulants(order: int) -> tuple[KernelSpec, Sequence[tuple[int, str]]]:
    """The kernel and the demand that map every order up to this one."""
    spec = linear_spec(max(order, LINEAR.order))
    return spec, load_kernel(spec, "torch").SLICES[:order]


def _calls(problem: Problem) -> Iterator[_Call]:
    ranks: list[int] = []
    for layer, (n, m) in enumerate(zip(problem.widths, problem.widths[1:], strict=False)):
        before = problem.specs[layer - 1] if layer else None
        sizes = {"groups": problem.groups, "n": n, "m": m, "terms": _SERIES_TERMS}
        adjoint = "adjoint" if layer else "first adjoint"
        if layer < len(problem.specs):
            spec, demand = problem.specs[layer], load_kernel(problem.specs[layer], "torch").SLICES
        elif problem.for_loss and before:
            yield from (_Call(layer, LINEAR, stage, sizes) for stage in ("mean_loss", "variance_loss")[: problem.order])
            return
        else:
            spec, demand = whole_cumulants(2 if before and before.factored else problem.order)
        if not layer and problem.rank:
            yield _Call(layer, LINEAR, "slice_rs", {**sizes, "groups": 1}, adjoint)
            sizes["n"] = problem.rank
        for order, indices in demand:
            own = {**sizes, "groups": 1} if not layer and order in problem.pooled else sizes
            if before and before.factored and order == 3:
                yield _Call(layer, LINEAR, "open_factors", own)
                yield from (_Call(layer, LINEAR, "carry_factors", {**own, "rank": rank}) for rank in ranks)
                ranks.append(n)
            elif before and before.trace and order == 4:
                yield from [_Call(layer, LINEAR, "trace_slices", own)] if indices == "rrss" else []
            elif order <= (before.order if before else problem.input_order):
                if not is_whole(indices):
                    yield _Call(layer, spec, f"arrange_{indices}", own, adjoint if layer else None)
                yield _Call(layer, spec, f"slice_{indices}", own, adjoint)
        if spec.family:
            ranks += [packed_size(sizes["n"], 2)] if spec.factored and not layer and problem.input_order > 2 else []
            powers, legs, series_powers = load_kernel(spec, "torch").VERTEX_COUNTS or (0, 0, 0)
            yield _Call(
                layer,
                spec,
                "activate",
                {**sizes, "powers": powers, "legs": legs + 1, "series_powers": series_powers},
            )


@lru_cache(maxsize=256)
def estimate_plan(problem: Problem, backend: str) -> Plan:
    steps: list[Step] = []
    backward: list[Step] = []
    tables: dict[tuple[str, int], int] = {}
    kept = scratch = carried = 0
    layer_bytes: dict[int, int] = {}
    for call in _calls(problem):
        costs, made = load_kernel(call.spec, "torch").COSTS, {"forward": 0, "adjoint": 0}
        temporaries = 0
        parts = {
            "forward": "forward",
            **({"adjoint": call.adjoint} if problem.gradient and call.adjoint else {}),
        }
        for direction, part in parts.items():
            for label, *formulas in costs[call.stage, part]:
                operations, entries, table, saved, live = (_value(formula, call.sizes) for formula in formulas)
                if backend == "torch" and direction == "forward":
                    entries += saved * problem.gradient
                    temporaries = max(temporaries, _ALLOCATOR_SLACK * live * problem.itemsize)
                made[direction] += entries * problem.itemsize
                tables[label, table] = table * _INDEX_BYTES
                step = Step(call.layer, f"{call.stage}: {label}", operations, entries * problem.itemsize)
                (steps if direction == "forward" else backward).append(step)
        kept += made["forward"]
        scratch = max(scratch, made["adjoint" if problem.gradient else "forward"] + temporaries)
        # With no gradient, what outlives a stage is its result; factors last through the whole network.
        result = _value(costs[call.stage, "forward"][-1][2], call.sizes) * problem.itemsize
        layer_bytes[call.layer] = layer_bytes.get(call.layer, 0) + (
            made["forward"] // 2 if "factors" in call.stage else result
        )
        carried = max(carried, layer_bytes[call.layer] + layer_bytes.get(call.layer - 1, 0))
    steps += sorted(backward, key=lambda step: -step.block)
    peak = (kept if problem.gradient else carried) + scratch + sum(tables.values())
    listed = tuple(step for step in steps if step.operations)
    return Plan(backend, listed, sum(step.operations for step in listed), peak)


@lru_cache(maxsize=256)
def statement_count(spec: KernelSpec) -> int:
    """The multiplications written out in a kernel's activation. numba's compile time grows with them."""
    rows = load_kernel(spec, "torch").COSTS["activate", "forward"]
    return sum(int(operations.split()[0]) for label, operations, *_ in rows if label.startswith("loop"))
