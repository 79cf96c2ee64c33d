"""Prints the IR as torch: pairwise einsums and elementwise terms, which autograd differentiates to any order."""

from collections.abc import Callable, Iterable, Iterator

from cumulantnet.codegen.ir import (
    Access,
    Array,
    Assign,
    Contract,
    Einsum,
    Gather,
    Instruction,
    KernelIR,
    Loop,
    ModeProduct,
    Series,
    StageIR,
    Tabulate,
)
from cumulantnet.codegen.printers.printing import (
    activate_arguments,
    docstring,
    identifiers,
    indent,
    names,
    number,
    packed_place,
    packed_words,
    shape_text,
    size_lines,
    slice_calls,
    statements,
    tuple_text,
    vertex_arguments,
)


def definitions(stages: Iterable[StageIR]) -> list[list[str]]:
    return [_stage(stage) for stage in stages]


def entry_points(ir: KernelIR, summary: list[str], function: str | None) -> list[list[str]]:
    slices, given = activate_arguments(ir)
    body = [f"batch, x = admit(weight, bias, cumulants, {ir.spec.input_order})"]
    body += slice_calls(ir, lambda order: f"x[{order - 1}]")
    if ir.vertices:
        body.append(f"{', '.join(given)}, correction = layer_vertices({vertex_arguments(ir, function, 'torch')})")
    elif given:
        body.append(f"{tuple_text(given)} = couplings")
    body.append(f"y = activate({', '.join([*slices, *given])})")
    body.append(f"return release(batch, {'corrected(y, correction)' if ir.vertices else 'y'})")
    parameters = "weight: Tensor, bias: Tensor, cumulants: Sequence[Tensor], couplings: Sequence[Any] = ()"
    return [[f"def layer({parameters}) -> tuple[Tensor, ...]:", *indent([*summary, *body])]]


def _stage(stage: StageIR) -> list[str]:
    like = stage.inputs[0].name
    defined = set(stage.inputs)
    body = []
    for instruction in stage.instructions:
        body += (
            [*_loop(instruction, like, defined), ""]
            if isinstance(instruction, Loop)
            else _instruction(instruction, like, defined)
        )
    parameters = ", ".join(f"{a.name}: {'Tensor' if a.axes else 'float | Tensor'}" for a in stage.inputs)
    body.append(f"return {tuple_text(names(stage.outputs))}")
    return [
        f"def {stage.name}({parameters}) -> tuple[Tensor, ...]:",
        *indent([*docstring(stage), *size_lines(stage, body), *body]),
    ]


def _set(array: Array, value: str, defined: set[Array], sign: str = "+") -> str:
    """Nothing is changed in place, so autograd may keep what it likes."""
    start = f"{array.name} {sign} " if array in defined else sign.strip("+")
    defined.add(array)
    return f"{array.name} = {start}{value}"


def _instruction(instruction: Instruction, like: str, defined: set[Array]) -> list[str]:
    match instruction:
        case Contract(result, weight_rows, half) if instruction.symmetric:
            target, value = result.array, f"symmetric_product({half.array.name}, {weight_rows.array.name})"
        case Contract(result, a, b):
            target = result.array
            value = f'torch.einsum("{a.letters},{b.letters}->{result.letters}", {a.array.name}, {b.array.name})'
        case Einsum():
            return list(_einsum(instruction, defined))
        case Gather(target, source) if instruction.is_transpose:
            value = f"{source.name}.mT.contiguous()"
        case Gather(target, source, width, layouts):
            value = f'gather({source.name}, {width.name}, "{layouts[0]}", "{layouts[1]}")'
        case ModeProduct(target, weight, source, mapped, remaining):
            value = f"mode_product({weight.name}, {source.name}, {mapped}, {remaining})"
        case Series():
            return _series(instruction, defined)
        case Tabulate(target, "orderings"):
            value = f"orderings({target.axes[0].size}, {target.axes[0].order}, {like})"
        case Tabulate(target, "coincidence", equal):
            value = f"coincidence({target.axes[0].name}, {bool(equal)}, {like})"
    return [_set(target, value, defined)]


def _einsum(instruction: Einsum, defined: set[Array]) -> Iterator[str]:
    name = instruction.target.array.name
    for position, term in enumerate(instruction.terms):
        value = f'contract("{instruction.equation(term)}", {", ".join(f.array.name for f in term.factors)})'
        if term.weight != 1:
            weight = number(term.weight)
            value = f"{name}.add({value}, alpha={weight})" if position else f"{weight} * {value}"
        elif position:
            value = f"{name} + {value}"
        yield f"{name} = {value}  # {term.note}"
    defined.add(instruction.target.array)


def _series(edge: Series, defined: set[Array]) -> list[str]:
    """All edges of a stage share the correlation."""
    rho, scale, hermite = Array("rho", edge.covariance.axes), edge.inverse_std.name, edge.hermite.name
    correlation = f"{scale}[:, :, None] * {scale}[:, None, :] * {edge.covariance.name}"
    lines = [] if rho in defined else [_set(rho, correlation, defined)]
    value = f"series(rho, {hermite}[{edge.powers[0] - 1}], {hermite}[{edge.powers[1] - 1}])"
    if edge.diagonal:
        value += f".diagonal_scatter({edge.diagonal.name}, 0, 1, 2)"
    return [*lines, _set(edge.target, value, defined) + (f"  # {edge.note}" if edge.note else "")]


def _loop(loop: Loop, like: str, defined: set[Array]) -> list[str]:
    """The whole nest at once: each factor is indexed or broadcast to one axis a word of the nest."""
    body: list[str] = []
    shown: dict[Access, str] = {}
    for assignment in loop.assigns:
        for factor in assignment.factors:
            if factor not in shown:
                view = _broadcast(factor, loop)
                shown[factor] = view if view == factor.array.name else factor.name
                body += [] if shown[factor] == view else [f"{factor.name} = {view}"]
        body += _assignment(assignment, loop, like, defined, shown.__getitem__)
    word, axis = loop.nest[-1]
    if len(word) == 1:
        return body
    used = identifiers(body)
    places = [w for w in packed_words(f for a in loop.assigns for f in a.factors) if w != word]
    head = [f"at_{w} = {packed_place(w)}" for w in places]
    indices = [letter if letter in used | identifiers(head) else "_" for letter in word]
    tuples = f"{', '.join(indices)} = sorted_tuples({axis.size}, {axis.order}, {like}.device)"
    return [*([tuples] if set(indices) != {"_"} else []), *head, *body]


def _broadcast(access: Access, loop: Loop) -> str:
    words = [word for word, _ in loop.nest]
    parts = [word for word in access.indices if word.isdigit()]
    started = False
    for word in words:
        own = [index for index in access.indices if set(index) <= set(word)]
        started |= bool(own)
        if own == [word]:
            parts.append(":")
        elif own:
            parts += [index if len(index) == 1 else f"at_{index}" for index in own]
        elif started:
            parts.append("None")
    return access.array.name if set(parts) <= {":"} else f"{access.array.name}[{', '.join(parts)}]"


def _assignment(
    assignment: Assign, loop: Loop, like: str, defined: set[Array], shown: Callable[[Access], str]
) -> Iterator[str]:
    target = assignment.target
    name = target.array.name
    summed = [axis for axis, (word, _) in enumerate(loop.nest) if word not in target.indices]
    # The first statement must give a tensor, and the sum must have every axis of the nest.
    listed = sorted(
        statements(assignment.terms, loop, shown),
        key=lambda statement: not any(factor.indices for term in statement.terms for factor in term.factors),
    )
    if not loop.is_spanned_by(assignment.factors):
        yield _set(target.array, f"{like}.new_zeros({shape_text(axis for _, axis in loop.nest)})", defined)
    for statement in listed:
        yield _set(target.array, statement.text, defined, statement.sign) + statement.comment
    if summed:
        yield f"{name} = {name}.sum({tuple_text(summed)})"
