"""Breaks the lines of generated code that are too long."""

import re
import textwrap
from collections.abc import Iterable, Iterator

COLUMNS = 120
_STEP = "    "
_STATEMENT = re.compile(r"(return |[^=(]*[-+]?= |\([^=]*\) = )(.*)")
_TOKEN = re.compile(r'"[^"]*"|[][(){}]|, | (?=[-+*] )')
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def wrapped(lines: Iterable[str]) -> Iterator[str]:
    """The same code. Each line is a whole statement, an item of a list, or part of a docstring."""
    in_docstring = False
    for line in lines:
        code = line.lstrip()
        margin = line.removesuffix(code)
        if len(line) <= COLUMNS:
            yield line
        elif in_docstring or code.startswith('"""'):
            # Sizes in parentheses stay with their array.
            text = re.sub(r" \([^()]*\)", lambda sizes: sizes[0].replace(" ", "\0"), code)
            parts = textwrap.wrap(text, COLUMNS - len(margin), break_long_words=False, break_on_hyphens=False)
            yield from (margin + part.replace("\0", " ") for part in parts)
        else:
            code, mark, note = code.partition("  # ")
            head, inside, tail = _opened(code)
            yield margin + head + mark + note
            yield from (margin + _STEP + part for part in _filled(inside, COLUMNS - len(margin + _STEP)))
            yield margin + tail
        in_docstring ^= line.count('"""') == 1


def _opened(code: str) -> tuple[str, str, str]:
    """The code up to a bracket, inside it, and from its end on. A value that is no single call gains one."""
    statement = _STATEMENT.fullmatch(code)
    start, value = statement.groups() if statement else ("", code)
    brackets = [(token, depth) for token, depth in _tokens(value) if token[0] in _DEPTH]
    opening, closing = ([token for token, depth in brackets if depth == level][:1] for level in (1, 0))
    if statement and not (closing and closing[0].end() == len(value) and " " not in value[: opening[0].start()]):
        return f"{start}(", value, ")"
    first, last = opening[0].end(), closing[0].start()
    return start + value[:first], value[first:last], value[last:]


def _tokens(code: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each string, bracket and place for a break, with the depth after it."""
    depth = 0
    for token in _TOKEN.finditer(code):
        depth += _DEPTH.get(token[0], 0)
        yield token, depth


def _filled(code: str, width: int) -> Iterator[str]:
    """A line ends at the last of its least nested commas, or else before an operator."""
    breaks = [(token.end(), depth, token[0] == " ") for token, depth in _tokens(code) if token[0] in (", ", " ")]
    start = 0
    while len(code) - start > width:
        fitting = [(depth, is_operator, -end) for end, depth, is_operator in breaks if start < end <= start + width + 1]
        if not fitting:
            break
        end = -min(fitting)[2]
        yield code[start:end].rstrip()
        start = end
    yield code[start:]
