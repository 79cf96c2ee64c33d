"""What each step costs, as products of sizes. The runtime fills in the numbers before it allocates anything."""

from collections.abc import Iterable, Iterator

from cumulantnet.codegen.plan import (
    Array,
    Axis,
    Contract,
    Descend,
    Gather,
    Loop,
    Product,
    Series,
    Stage,
    Step,
    Table,
    writes,
)

# What is computed; operations; entries of new arrays and of index tables; then, for torch alone, the entries of the
# temporaries that autograd keeps, and of those that live at once.
Cost = tuple[str, str, str, str, str, str]
# The sum so far, a partial product and the next one.
_LIVE_TEMPORARIES = 3


def _monomial(count: int, axes: Iterable[Axis]) -> str:
    return " ".join([str(count), *(axis.name for axis in axes)])


def _entries(arrays: Iterable[Array]) -> str:
    shapes = [array.axes for array in arrays]
    return " + ".join(_monomial(shapes.count(axes), axes) for axes in dict.fromkeys(shapes))


def _work(step: Step) -> tuple[str, str]:
    match step:
        case Loop():
            axes = [axis for _, axis in step.nest]
            products = sum(max(len(term.factors), 1) for a in step.assigns for term in a.terms)
            return _monomial(products, axes), ""
        case Contract():
            sides = (step.left, step.right)
            axis = {letter: a for side in sides for letter, a in zip(side.letters, side.array.axes, strict=True)}
            return _monomial(2, axis.values()), ""
        case Gather():
            copy = step.source if step.scattering else step.target
            return _monomial(1, copy.axes), _monomial(1, copy.axes[1:])
        case Descend():
            old = step.weight.axes[0 if step.transposed else 1]
            return _monomial(2, (*step.target.axes, old)), _monomial(1, (old, step.target.axes[-1]))
        case Series():
            axes = [*step.target.axes, step.hermite.axes[2]]
            return _monomial(8 if step.cotangent else 3, axes), ""
        case Table():
            return "", ""


def _partial_products(term: Product, loop: Loop) -> int:
    """How many products on the way to this term span the whole nest."""
    factors = loop.ordered_factors(term)
    shortest = 2 if term.weight == 1 else 1  # a factor on its own is no new tensor
    return sum(loop.is_spanned_by(factors[:length]) for length in range(shortest, len(factors)))


def _temporaries(step: Step) -> tuple[str, str]:
    match step:
        case Loop():
            axes, packed = [axis for _, axis in step.nest], step.nest[-1][0]
            # Along a packed axis, a factor with fewer indices is copied out to the full length.
            factors = {factor for a in step.assigns for factor in a.factors if packed not in factor.indices}
            copies = sum(bool(set(factor.letters) & set(packed)) for factor in factors)
            partials = sum(_partial_products(term, step) for a in step.assigns for term in a.terms)
            return _monomial(copies + partials, axes), _monomial(copies + _LIVE_TEMPORARIES, axes)
        case Descend():
            old = step.weight.axes[0 if step.transposed else 1]
            spread = (*step.source.axes[:-1], old, step.target.axes[-1])
            # einsum copies the spread once more, and gives every order of the mapped indices.
            return _monomial(1, spread), f"{_monomial(2, spread)} + {_monomial(step.mapped + 1, step.target.axes)}"
        case Series():
            terms = step.hermite.axes[2]
            return _monomial(1, (*step.target.axes, terms)), _monomial(_LIVE_TEMPORARIES, step.target.axes)
        case _:
            return "", ""


def _costs(steps: Iterable[Step], known: set[Array]) -> Iterator[Cost]:
    for step in steps:
        new = [array for array in writes(step) if array not in known]
        known.update(new)
        operations, tables = _work(step)
        label = f"{type(step).__name__.lower()} {', '.join(array.name for array in writes(step))}"
        label = label if len(label) < 48 else f"{label[:44]} ..."
        yield label, operations, _entries(new), tables, *_temporaries(step)


def stage_costs(stage: Stage) -> dict[str, list[Cost]]:
    """The costs of the stage, of its adjoint, and of its adjoint by its first input alone."""
    by_first = [step for users, step in stage.adjoint if not users or stage.inputs[0] in users]
    return {
        "forward": list(_costs(stage.steps, set())),
        "adjoint": list(_costs((step for _, step in stage.adjoint), set())),
        "first adjoint": list(_costs(by_first, set())),
    }
