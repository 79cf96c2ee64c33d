"""Prints a listing for numba: each stage is a Python function that launches compiled loops, and holds its adjoint."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cumulantnet.codegen.listing import (
    Array,
    Axis,
    Contract,
    Gather,
    Instruction,
    Listing,
    Loop,
    ModeProduct,
    Series,
    StageListing,
    Symmetrise,
    Tabulate,
    accumulates,
    reads,
    writes,
)
from cumulantnet.codegen.printers.matrices import Stack, as_matrices
from cumulantnet.codegen.printers.numba_loops import loop_definition, loop_launch
from cumulantnet.codegen.printers.printing import (
    activate_arguments,
    docstring,
    indent,
    names,
    size_lines,
    slice_calls,
    tuple_text,
    vertex_arguments,
)


def definitions(stages: Iterable[StageListing]) -> list[list[str]]:
    return [definition for stage in stages for definition in _StagePrinter(stage).definitions()]


def entry_points(listing: Listing, summary: list[str], function: str | None) -> list[list[str]]:
    (slices, given), order = activate_arguments(listing), listing.spec.input_order
    block = [
        "weight, bias, *dense = arrays",
        "x = [relayout(run, cumulant, weight.shape[1], n, packed=True) for n, cumulant in enumerate(dense, 1)]",
        *slice_calls(listing, lambda order: f"x[{order - 1}]", "run, "),
    ]
    if listing.vertices:
        block.append(f"{', '.join(given)} = panel_vertices_with_adjoint(run, {vertex_arguments(listing, function)})")
    elif given:
        block.append(f"{tuple_text(given)} = scalars(run, couplings, {len(given)})")
    block += [
        f"y = activate(run, {', '.join([*slices, *given])})",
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
    def __init__(self, stage: StageListing) -> None:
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

    def call(self, instruction: Loop | Contract | Gather | Symmetrise | ModeProduct, adding: str) -> str:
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
