"""Prints `KERNEL`, by which the runtime finds a module's stages and what they cost."""

from collections.abc import Iterator, Sequence

from cumulantnet.codegen.affine import Repeats, is_full, slice_stages
from cumulantnet.codegen.costs import Count, SymbolicCost, adjoint_costs, forward_costs, multiplications
from cumulantnet.codegen.listing import Listing, Loop, StageListing
from cumulantnet.codegen.printers.printing import indent, shape_text, size_lines, tuple_text
from cumulantnet.diagrams.diagram import letters


def description(listing: Listing, slices: Sequence[Repeats]) -> list[list[str]]:
    """`slices` are those whose stages the module holds itself."""
    maps = (stage for repeats in slices for stage in slice_stages(repeats))
    return [*map(cost, [*listing.stages, *maps]), [*map(_slice, slices), *_kernel(listing)]]


def slice_names(repeats: Repeats) -> list[str]:
    """What a module defines for a slice: its description, its map, and perhaps its arrangement."""
    indices = letters(repeats)
    return [f"SLICE_{indices.upper()}", f"slice_{indices}", *([] if is_full(repeats) else [f"arrange_{indices}"])]


def described(name: str) -> str:
    return f"Stage({name}, _{name}_cost)"


def _slice(repeats: Repeats) -> str:
    name, *stages = slice_names(repeats)
    return f'{name} = Slice("{letters(repeats)}", {", ".join(map(described, stages))})'


def _kernel(listing: Listing) -> list[str]:
    fields = [f"slices={tuple_text(slice_names(repeats)[0] for repeats in listing.slices)},"]
    fields += [f"{stage.name}={described(stage.name)}," for stage in listing.stages]
    if listing.spec.family is None:
        return ["KERNEL = LinearKernel(", *indent(fields), ")"]
    statements = sum(
        multiplications(instruction) for instruction in listing.stages[0].instructions if isinstance(instruction, Loop)
    )
    fields += [f"statements={statements},"]
    fields += [f"pooled={listing.pooled},"] if listing.pooled else []
    fields += [f"vertices=VertexCounts{listing.vertices},"] if listing.vertices else []
    return ["KERNEL = ActivationKernel(", *indent(fields), ")"]


def cost(stage: StageListing) -> list[str]:
    """The function that gives a stage's cost from the shapes of its inputs."""
    parts = [f"[{', '.join(shape_text(array.axes) for array in stage.outputs)}],"]
    for costs in (forward_costs(stage), adjoint_costs(stage)):
        parts += ["[", *indent(f"Cost({', '.join(_arguments(cost))})," for cost in costs), "],"]
    body = ["return StageCost(", *indent(parts), ")"]
    sizes = [line.replace(".shape[", "[") for line in size_lines(stage, body)]
    parameters = ", ".join(f"{array.name}: Shape" for array in stage.inputs)
    return [f"def _{stage.name}_cost({parameters}) -> StageCost:", *indent([*sizes, *body])]


def _arguments(cost: SymbolicCost) -> Iterator[str]:
    yield from (f'"{cost.label}"', _polynomial(cost.operations))
    for field, value in vars(cost).items():
        if value and field not in ("label", "operations"):
            yield f"{field}={value if field in ('operands', 'serves') else _polynomial(value)}"


def _polynomial(count: Count) -> str:
    monomials = ([*([str(n)] if n > 1 or not axes else []), *(axis.name for axis in axes)] for n, axes in count)
    return " + ".join(map(" * ".join, monomials)) or "0"
