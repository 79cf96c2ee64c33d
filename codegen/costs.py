"""What each step costs, as products of sizes. The runtime fills in the numbers before it allocates anything."""

from collections.abc import Iterable, Iterator

from cumulantnet.codegen.plan import (
    Array,
    Axis,
    Contract,
    Descend,
    Gather,
    Loop,
    Series,
    Stage,
    Step,
    Table,
    writes,
)

# What is computed; operations; entries of new arrays; entries of index tables; entries that autograd keeps.
Cost = tuple[str, str, str, str, str]


def _monomial(count: int, axes: Iterable[Axis]) -> str:
    return " ".join([str(count), *(axis.name for axis in axes)])


def _entries(arrays: Iterable[Array]) -> str:
    shapes = [array.axes for array in arrays]
    return " + ".join(_monomial(shapes.count(axes), axes) for axes in dict.fromkeys(shapes))


def _work(step: Step) -> tuple[str, str, str]:
    match step:
        case Loop():
            axes = [axis for _, axis in step.nest]
            products = sum(max(len(term.factors), 1) for a in step.assigns for term in a.terms)
            return _monomial(products, axes), "", _monomial(products, axes)
        case Contract():
            sides = (step.left, step.right)
            axis = {letter: a for side in sides for letter, a in zip(side.letters, side.array.axes, strict=True)}
            return _monomial(2, axis.values()), "", ""
        case Gather():
            copy = step.source if step.scattering else step.target
            return _monomial(1, copy.axes), _monomial(1, copy.axes[1:]), ""
        case Descend():
            old = step.weight.axes[0 if step.transposed else 1]
            spread = _monomial(1, (*step.source.axes[:-1], old, step.target.axes[-1]))
            return _monomial(2, (*step.target.axes, old)), _monomial(1, (old, step.target.axes[-1])), spread
        case Series():
            axes = [*step.target.axes, step.hermite.axes[2]]
            return _monomial(8 if step.cotangent else 3, axes), "", _monomial(2, axes)
        case Table():
            return "", "", ""


def _costs(steps: Iterable[Step], known: set[Array]) -> Iterator[Cost]:
    for step in steps:
        new = [array for array in writes(step) if array not in known]
        known.update(new)
        operations, tables, kept = _work(step)
        label = f"{type(step).__name__.lower()} {', '.join(array.name for array in writes(step))}"
        yield label if len(label) < 48 else f"{label[:44]} ...", operations, _entries(new), tables, kept


def stage_costs(stage: Stage) -> dict[str, list[Cost]]:
    """The costs of the stage, of its adjoint, and of its adjoint by its first input alone."""
    by_first = [step for users, step in stage.adjoint if not users or stage.inputs[0] in users]
    return {
        "forward": list(_costs(stage.steps, set())),
        "adjoint": list(_costs((step for _, step in stage.adjoint), set())),
        "first adjoint": list(_costs(by_first, set())),
    }
