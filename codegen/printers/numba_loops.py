"""Prints one fused loop. Each factor is loaded once, in the outermost loop that fixes it."""

from collections.abc import Callable, Iterator

from cumulantnet.codegen.listing import Access, Array, Assign, Axis, Loop, reads, writes
from cumulantnet.codegen.printers.printing import indent, names, packed_place, shape_text, statements, tuple_text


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
