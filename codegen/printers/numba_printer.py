"""Prints the IR for numba: each stage is a Python function that launches compiled loops, and holds its adjoint."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from cumulantnet.codegen.ir import (
    Access,
    Array,
    Assign,
    Axis,
    Contract,
    Gather,
    Instruction,
    KernelIR,
    Loop,
    ModeProduct,
    Series,
    StageIR,
    Symmetrise,
    Tabulate,
    accumulates,
    reads,
    writes,
)
from cumulantnet.codegen.printers.printing import (
    activate_arguments,
    docstring,
    indent,
    names,
    packed_place,
    shape_text,
    size_lines,
    slice_calls,
    statements,
    tuple_text,
    vertex_arguments,
)


@dataclass(frozen=True)
class Stack:
    """An array reshaped to three axes, each a run of its own axes, and perhaps transposed."""

    array: Array
    axes: tuple[tuple[Axis, ...], ...]
    transposed: bool


def as_matrices(instruction: Contract) -> tuple[Stack, Stack, Stack]:
    """(c, a, b) with c = a @ b and no entry moved. The longest runs that the layouts allow make the fewest products."""
    a, b, c = instruction.left, instruction.right, instruction.target
    if c.letters[-1] not in b.letters:
        a, b = b, a
    columns = _suffix(c.letters, b.letters, a.letters)
    rows = _suffix(c.letters.removesuffix(columns), a.letters, b.letters)
    if instruction.symmetric:
        rows = c.letters[-2]
    summed = "".join(letter for letter in a.letters if letter not in c.letters)
    for row_run, depth in itertools.product(_suffixes(rows), _suffixes(summed)):
        found = [_as_stack(*view) for view in ((c, row_run, columns), (a, row_run, depth), (b, depth, columns))]
        if found[0] and found[1] and found[2] and len({batch for _, batch in filter(None, found)} - {""}) <= 1:
            return found[0][0], found[1][0], found[2][0]
    raise NotImplementedError(f"{instruction} is no product of matrices")


def _suffix(letters: str, within: str, outside: str) -> str:
    run = itertools.takewhile(lambda letter: letter in within and letter not in outside, reversed(letters))
    return "".join(run)[::-1]


def _suffixes(letters: str) -> Iterator[str]:
    return (letters[start:] for start in range(max(len(letters), 1)))


def _as_stack(access: Access, rows: str, columns: str) -> tuple[Stack, str] | None:
    axis = dict(zip(access.letters, access.array.axes, strict=True))
    for first, second, transposed in ((rows, columns, False), (columns, rows, True)):
        if access.letters.endswith(first + second):
            batch = access.letters.removesuffix(first + second)
            runs = tuple(tuple(axis[letter] for letter in run) for run in (batch, first, second))
            return Stack(access.array, runs, transposed), batch
    return None


def definitions(stages: Iterable[StageIR]) -> list[list[str]]:
    return [definition for stage in stages for definition in _StagePrinter(stage).definitions()]


def entry_points(ir: KernelIR, summary: list[str], function: str | None) -> list[list[str]]:
    (slices, given), order = activate_arguments(ir), ir.spec.input_order
    block = [
        "weight, bias, *dense = arrays",
        "x = [relayout(run, cumulant, weight.shape[1], n, packed=True) for n, cumulant in enumerate(dense, 1)]",
        *slice_calls(ir, lambda order: f"x[{order - 1}]", "run, "),
    ]
    if ir.vertices:
        arguments = vertex_arguments(ir, function, "np")
        block.append(f"{', '.join(given)}, correction = layer_vertices(run, {arguments})")
    elif given:
        block.append(f"{tuple_text(given)} = scalars(run, couplings, {len(given)})")
    block += [
        f"y = activate(run, {', '.join([*slices, *given])})",
        *(["y = corrected(run, y, correction)"] if ir.vertices else []),
        "return [relayout(run, cumulant, len(weight), n, packed=False) for n, cumulant in enumerate(y, 1)]",
    ]
    parameters = "weight: Array, bias: Array, cumulants: Sequence[Array], couplings: Sequence[Any]"
    admit = f"batch, arrays = admit(weight, bias, cumulants, {order})"
    layer = [
        admit,
        "outputs = _block(Executor(arrays[0].dtype), arrays, couplings)",
        "return tuple(y.reshape(*batch, *y.shape[1:]) for y in outputs)",
    ]
    adjoint = [
        '"""The derivatives of sum_n <cotangents[n], layer(...)[n]> by the weight, the bias and each cumulant."""',
        admit,
        "run = Executor(arrays[0].dtype, watched=arrays)",
        "return derivatives(run, batch, arrays, _block(run, arrays, couplings), cotangents)",
    ]
    return [
        [f"def layer({parameters} = ()) -> tuple[Array, ...]:", *indent([*summary, *layer])],
        [
            f"def layer_adjoint({parameters}, cotangents: Sequence[Array]) -> tuple[Array, Array, tuple[Array, ...]]:",
            *indent(adjoint),
        ],
        [
            "def _block(run: Executor, arrays: Sequence[Array], couplings: Sequence[Any]) -> list[Array]:",
            *indent(block),
        ],
    ]


def _sizes(axes: Iterable[Axis]) -> str:
    return ", ".join(axis.name for axis in axes)


def _stack(stack: Stack) -> str:
    shape = [" * ".join(axis.name for axis in run) or "1" for run in stack.axes]
    is_stack = all(len(run) == 1 for run in stack.axes)
    return (
        stack.array.name + ("" if is_stack else f".reshape({', '.join(shape)})") + (".mT" if stack.transposed else "")
    )


class _StagePrinter:
    def __init__(self, stage: StageIR) -> None:
        self.stage = stage
        self.loops: dict[str, list[str]] = {}
        self.defined = set(stage.inputs)
        self.external = {array.cotangent: array for array in (*stage.inputs, *stage.outputs)}

    def definitions(self) -> list[list[str]]:
        stage = self.stage
        body = [line for instruction in stage.instructions for line in self.instruction(instruction)]
        if stage.adjoint:
            variables = tuple_text(array.name for array in stage.inputs if not array.constant)
            body += ["", "def adjoint(run: Executor) -> None:", *indent(self.adjoint()), ""]
            body.append(f"run.remember(adjoint, {variables}, {tuple_text(names(stage.outputs))})")
        body.append(f"return {tuple_text(names(stage.outputs))}")
        parameters = ", ".join(f"{array.name}: Array" for array in stage.inputs)
        head = f"def {stage.name}(run: Executor, {parameters}) -> tuple[Array, ...]:"
        return [[head, *indent([*docstring(stage), *size_lines(stage, body), *body])], *self.loops.values()]

    def adjoint(self) -> list[str]:
        read = {array for _, instruction in self.stage.adjoint for array in reads(instruction) + writes(instruction)}
        lines = [line for y in self.stage.outputs if y.cotangent in read for line in self.declare(y.cotangent, True)]
        for users, group in itertools.groupby(self.stage.adjoint, key=lambda guarded: guarded[0]):
            block = [line for _, instruction in group for line in self.instruction(instruction)]
            lines += (
                [f"if {' or '.join(f'run.wants({name})' for name in names(users))}:", *indent(block)]
                if users
                else block
            )
        return lines

    def declare(self, array: Array, zeroed: bool) -> Iterator[str]:
        if array not in self.defined:
            self.defined.add(array)
            if array in self.external:
                yield f"{array.name} = run.cotangent({self.external[array].name})"
            else:
                yield f"{array.name} = run.{'zeros' if zeroed else 'empty'}({_sizes(array.axes)})"

    def instruction(self, instruction: Instruction) -> list[str]:
        if isinstance(instruction, Tabulate):
            self.defined.add(instruction.target)
            axis = instruction.target.axes[0]
            arguments = (
                f"{axis.order}, {instruction.argument}"
                if instruction.kind == "orderings"
                else bool(instruction.argument)
            )
            return [f"{instruction.target.name} = {instruction.kind}({axis.size}, {arguments}, run.dtype)"]
        if isinstance(instruction, Series):
            return self.series(instruction)
        if isinstance(instruction, Contract) and instruction.symmetric and instruction.adding:
            # The mirror image would overwrite what other stages have added.
            target = instruction.target
            part = replace(target.array, name=f"{target.array.name}_part")
            own = self.instruction(replace(instruction, target=replace(target, array=part), adding=False))
            return [*own, f"contribute(run, {self.external[target.array].name}, {part.name})"]
        # A product or a copy fills a new array whole, so it need not be cleared first.
        fills = isinstance(instruction, Contract) or (isinstance(instruction, Gather) and not instruction.scattering)
        is_fresh = fills and writes(instruction)[0] not in self.defined and writes(instruction)[0] not in self.external
        lines = [
            line for a in writes(instruction) for line in self.declare(a, accumulates(instruction, a) and not is_fresh)
        ]
        lines += [line for a in reads(instruction) for line in self.declare(a, True)]
        return [
            *lines,
            self.call(
                instruction,
                ", adding=True" if accumulates(instruction, writes(instruction)[0]) and not is_fresh else "",
            ),
        ]

    def series(self, edge: Series) -> list[str]:
        """The adjoint finds the cotangents of the covariance and the coefficients itself."""
        out, *diagonal = (a.cotangent if edge.backward else a for a in (edge.target, edge.diagonal) if a)
        lines = [line for array in (out, *diagonal) for line in self.declare(array, edge.backward)]
        arguments = [*names([out, edge.covariance, edge.inverse_std, edge.hermite]), str(edge.powers), *names(diagonal)]
        comment = f"  # {edge.note}" if edge.note else ""
        return [*lines, f"series{'_adjoint' * edge.backward}(run, {', '.join(arguments)}){comment}"]

    def call(self, instruction: Instruction, adding: str) -> str:
        match instruction:
            case Loop():
                base = f"_{self.stage.name}_{writes(instruction)[-1].name}"
                name = next(n for n in (base + "_again" * i for i in itertools.count()) if n not in self.loops)
                self.loops[name] = loop_definition(name, instruction)
                return loop_launch(name, instruction)
            case Contract():
                options = ", symmetric=True" if instruction.symmetric else adding
                return f"multiply(run, {', '.join(map(_stack, as_matrices(instruction)))}{options})"
            case Symmetrise(target, source):
                return f"transpose(run, {target.name}, {source.name}, summed=True)"
            case Gather(target, source) if instruction.is_transpose:
                return f"transpose(run, {target.name}, {source.name})"
            case Gather(target, source, width, layouts):
                table = f'places({width.name}, "{layouts[0]}", "{layouts[1]}")'
                if instruction.scattering:
                    return f"scatter(run, {target.name}, {source.name}, {table})"
                return f"gather(run, {target.name}, {source.name}, {table}{adding})"
            case ModeProduct(target, weight, source, mapped, remaining, transposed):
                matrix = weight.name + ".T" * transposed
                if remaining == 1:
                    starts = f"row_starts({weight.axes[transposed].name}, {mapped})"
                    return f"multiply_packed(run, {target.name}, {source.name}, {matrix}, {starts})"
                return f"mode_product(run, {target.name}, {matrix}, {source.name}, {mapped}, {remaining})"
        raise NotImplementedError(instruction)


def _arrays(loop: Loop) -> list[Array]:
    return list(dict.fromkeys(writes(loop) + reads(loop)))


def _axes(loop: Loop) -> list[Axis]:
    bounds = [axis if len(word) == 1 else Axis(axis.size) for word, axis in loop.nest]
    return list(dict.fromkeys([*bounds, *(axis for array in _arrays(loop) for axis in array.axes)]))


def loop_launch(name: str, loop: Loop) -> str:
    products = sum(len(term.factors) + 1 for assignment in loop.assigns for term in assignment.terms)
    work = " * ".join([str(products), *(axis.name for _, axis in loop.nest)]) if loop.shared_letter else "0"
    return f"run.launch(traced({name}), {shape_text(_axes(loop))}, {tuple_text(names(_arrays(loop)))}, {work})"


def loop_definition(name: str, loop: Loop) -> list[str]:
    """One fused loop. Each factor is loaded once, in the outermost loop that fixes it."""
    sizes, written = _axes(loop), writes(loop)
    body = [f"{', '.join(axis.name for axis in sizes)} = {', '.join(f'sizes[{i}]' for i in range(len(sizes)))}"]
    for i, array in enumerate(_arrays(loop)):
        scalar = f"{array.name}_out = data[{i}]" if array in written else f"{array.name} = data[{i}][0]"
        body.append(f"{array.name} = view(data[{i}], {shape_text(array.axes)})" if array.axes else scalar)
    body.append("zero = zero_lanes(data[0], VECTOR_BYTES)")
    head = f"def {name}(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:"
    return [head, *indent([*body, *_level(loop, 0)])]


def _index(access: Access) -> list[str]:
    return [word if len(word) == 1 or word.isdigit() else f"at_{word[:-1]} + {word[-1]}" for word in access.indices]


def _header(loop: Loop, depth: int) -> list[str]:
    letter = loop.letters[depth]
    word, axis = next((word, axis) for word, axis in loop.nest if letter in word)
    width = axis.name if len(word) == 1 else axis.size
    end = width if letter == word[0] else f"{loop.letters[depth - 1]} + 1"
    if depth == len(loop.letters) - 1:
        return [f"for {letter}, live in vectors(zero, {end}):"]
    return [f"for {letter} in range({f'first, {end}, step' if letter == loop.shared_letter else end}):"]


def _level(loop: Loop, depth: int) -> list[str]:
    """The statements inside `depth` open loops."""
    if depth == len(loop.letters):
        return list(_innermost(loop))
    accesses = dict.fromkeys(access for a in loop.assigns for access in (*a.factors, a.target))
    targets = {assignment.target for assignment in loop.assigns}
    here = [access for access in accesses if loop.depth(access) == depth]
    rows = dict.fromkeys(word[:-1] for access in accesses for word in access.indices if word.isalpha() and word[1:])
    before = [
        f"at_{row} = {packed_place(row + '_').removesuffix(' + _')}"
        for row in rows
        if max(map(loop.letters.index, row)) + 1 == depth
    ]
    after = []
    for access in here:
        place = f"{access.array.name}[{', '.join(_index(access))}]" if access.indices else f"{access.array.name}_out[0]"
        if access in targets:
            before.append(f"{access.name} = RunningSum(zero)")
            after.append(f"{place} += lane_sum({access.name})")
        elif access.indices:
            before.append(f"{access.name} = {place}")
    inner = _level(loop, depth + 1)
    return [*before, *_header(loop, depth), *indent(inner), *after]


def _innermost(loop: Loop) -> Iterator[str]:
    known: set[Access] = set()

    def is_vector(access: Access) -> bool:
        return loop.depth(access) == len(loop.letters)

    def fetch(access: Access) -> Iterator[str]:
        if is_vector(access) and access not in known:
            known.add(access)
            yield f"{access.name} = load(zero, {access.array.name}, {tuple_text(_index(access))}, live)"

    for assignment in loop.assigns:
        target = assignment.target
        for access in (*assignment.factors, *([target] if assignment.adding else [])):
            yield from fetch(access)
        lines = list(_sum(assignment, loop, is_vector))
        plain = ["zero", *(factor.name for factor in assignment.factors)]
        copied = next((name for name in plain if lines == [f"{target.name} = {name}"]), None)
        yield from [] if copied else lines
        if is_vector(target):
            yield f"store({copied or target.name}, {target.array.name}, {tuple_text(_index(target))}, live)"
            # Where outer indices coincide, another name of this array means the same entries.
            known.difference_update([access for access in known if access.array == target.array])
            known.update([] if copied else [target])


def _sum(assignment: Assign, loop: Loop, is_vector: Callable[[Access], bool]) -> Iterator[str]:
    name, started = assignment.target.name, assignment.adding
    if not started and not assignment.terms:
        yield f"{name} = zero"
    for statement in statements(assignment.terms, loop, lambda factor: factor.name):
        sign, text = statement.sign, statement.text
        if started and (sign == "+" or len(statement.terms) == 1):
            yield f"{name} {sign}= {text}{statement.comment}"
        elif not started and sign == "+" and any(is_vector(f) for term in statement.terms for f in term.factors):
            yield f"{name} = {text}{statement.comment}"
        else:
            yield f"{name} {'+=' if started else '='} zero {sign} {text}{statement.comment}"
        started = True
