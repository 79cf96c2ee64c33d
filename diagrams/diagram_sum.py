"""A sum of diagrams as sympy, text, LaTeX and JSON, and in a notebook."""

import bisect
import html
import itertools
import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, overload

import sympy

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet.diagrams.diagram import INDICES, Diagram
from cumulantnet.diagrams.draw.drawable import RELABELLINGS, TEXT_WIDTH, Drawable, checked_points, drawings_as_svg
from cumulantnet.diagrams.draw.picture import THIN_SPACE, tex_width, words, wrapped
from cumulantnet.diagrams.draw.sketch import Heading
from cumulantnet.diagrams.formulas import Formula, cumulant_names
from cumulantnet.diagrams.symbols import Expr, index

_TERMS_WRITTEN_OUT = 100  # a longer formula shows one term a diagram unless all are asked for
_MOST_TERMS = 1_000_000
_Sum = TypeVar("_Sum", bound=Any)
_NOTEBOOK_DRAWINGS = 64
_ENVIRONMENTS = ("aligned", "align", "align*")
_FONT_SIZE = 10  # points
# In ems: a sign with its spaces, the start of a row that continues a product, and an equation's number.
_SIGN, _CONTINUATION, _NUMBER = 1.25, 2.3, 2.5
_LETTER = 0.52  # of text, on average and with some to spare


class Note(NamedTuple):
    """What a reader must know beside the formula. Each form is empty where another part of it says the same."""

    text: str
    latex: str  # words, with $math$ among them
    is_drawn: bool = True


_RELABELLINGS = Note("[m] stands for the sum of the m distinct relabellings of a term", RELABELLINGS)


class Terms(Sequence[Diagram]):
    """The terms of some diagrams. They are counted without being listed."""

    def __init__(self, diagrams: Sequence[Diagram]) -> None:
        self._diagrams = diagrams
        self._starts = [0, *itertools.accumulate(diagram.multiplicity for diagram in diagrams)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Diagram]:
        return itertools.chain.from_iterable(diagram.terms() for diagram in self._diagrams)

    @overload
    def __getitem__(self, position: int) -> Diagram: ...
    @overload
    def __getitem__(self, position: slice) -> list[Diagram]: ...
    def __getitem__(self, position: int | slice) -> Diagram | list[Diagram]:
        chosen = range(len(self))[position]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        which = bisect.bisect_right(self._starts, chosen) - 1
        return next(itertools.islice(self._diagrams[which].terms(), chosen - self._starts[which], None))

    def __repr__(self) -> str:
        return f"<{len(self):,} terms>"


class DiagramSum(Drawable):
    """One diagram for each class of terms that differ only in the labels of their outputs.

    A formula of over 100 terms is short: it shows one term a diagram, and [m] for its m relabellings.
    `all_terms` and `short` ask for either form at any length.
    """

    order: int
    _output = "y"

    @property
    @abstractmethod
    def is_truncated(self) -> bool:
        """Whether diagrams were left out that the stated input has."""

    @abstractmethod
    def _formula(self, term: Diagram) -> Formula: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def _described(self) -> list[str]:
        """The settings in words."""

    @abstractmethod
    def _notes(self) -> Iterator[Note]: ...

    @abstractmethod
    def _fields(self, diagram: Diagram, *, all_terms: bool) -> dict[str, Any]:
        """What JSON says of a diagram, beside its formula."""

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.diagrams)

    @property
    def indices(self) -> tuple[Expr, ...]:
        """The sympy symbols of the outputs: r, s, t, ..."""
        return tuple(map(index, INDICES[: self.order]))

    @cached_property
    def expr(self) -> Expr:
        """The sum of all terms, in the symbols of `cumulantnet.symbols`."""
        self._check_size()
        return sympy.Add(*map(self.term_expr, tracked(self.terms, "Writing terms")))

    def term_expr(self, term: Diagram) -> Expr:
        """The sympy expression of one term, or of a diagram's first term."""
        return self._formula(term).expr()

    def text(self, *, all_terms: bool = False, short: bool = False) -> str:
        """One line a term, with the id of its diagram."""
        lines, rows = [], self._rows(all_terms, short)
        for diagram, (first, *others), bracket in rows:
            lines.append((f"  {first.text()} {bracket}".rstrip(), f"  # {diagram.id}"))
            lines += [(f"  {other.text()}", "") for other in others]
        width = min(max((len(line) for line, _ in lines), default=0), 72)
        body = [(line.ljust(width) + comment).rstrip() for line, comment in lines] or ["  0"]
        notes = [self._summary(), *(note.text for note in self._notes_for(rows) if note.text)]
        left = f"{cumulant_names(self.order)[0]}_{self._output}[{','.join(INDICES[: self.order])}] ="
        return "\n".join([*(f"# {note}" for note in notes), "truncated " * self.is_truncated + left, *body])

    def latex(
        self,
        *,
        all_terms: bool = False,
        short: bool = False,
        width: float = TEXT_WIDTH,
        environment: str = "aligned",
        notes: bool = True,
    ) -> str:
        """Rows of at most `width` points in a font of 10 pt, and under them the conditions. It needs amsmath.

        `aligned` goes inside a math environment. `align` and `align*` stand alone, and may break across pages.
        """
        rows = self._rows(all_terms, short)
        terms = [[*each.pieces(), *[bracket] * bool(bracket)] for _, formulas, bracket in rows for each in formulas]
        sentences = [note.latex for note in self._notes_for(rows) if note.latex and notes]
        return latex_lines(self._left_side(), self._relation(), terms, sentences, width, environment)

    def json(self, *, all_terms: bool = False) -> str:
        """One JSON object. With `all_terms`, each diagram also lists its terms."""
        if all_terms:
            self._check_size()
        diagrams = []
        for diagram in tracked(self.diagrams, "Writing diagrams"):
            first = self._formula(diagram)
            written = {"text": first.text().removeprefix("+ "), "latex": first.latex().removeprefix("+ ")}
            written["coefficient"] = str(first.coefficient)
            fields = {"id": diagram.id, "multiplicity": diagram.multiplicity}
            diagrams.append(fields | self._fields(diagram, all_terms=all_terms) | written)
        counts = {"truncated": self.is_truncated, "diagram_count": len(self.diagrams), "term_count": len(self.terms)}
        return json.dumps(self._settings() | counts | {"diagrams": diagrams})

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Expansion of {self._summary()}>"

    def _repr_html_(self) -> str:
        try:
            picture: str = self._first(_NOTEBOOK_DRAWINGS)
        except CumulantNetError as error:
            picture = f"<p>{html.escape(str(error))}</p>"
        if len(self.diagrams) > _NOTEBOOK_DRAWINGS:
            below = f"<p>These are the first {_NOTEBOOK_DRAWINGS}; <code>.render(folder)</code> draws all.</p>"
        else:
            # Notebooks end a formula at the next dollar sign.
            latex = "".join(part + (r"\(", r"\)")[n % 2] for n, part in enumerate(self.latex(width=500).split("$")))
            below = f"<p>$${html.escape(latex[:-2])}$$</p>"
        return f'<div style="overflow-x:auto">{picture}</div>{below}'

    def _heading(self) -> Heading:
        conditions = (note.latex for note in self._notes() if note.latex and note.is_drawn)
        return Heading(self._left_side(), self._relation(), self._summary(), (*self._legend(), *conditions))

    @abstractmethod
    def _legend(self) -> tuple[str, ...]:
        """What the output and the circles of a drawing are."""

    def _left_side(self) -> str:
        return f"{cumulant_names(self.order)[1]}_{{{self._output},{INDICES[: self.order]}}}"

    def _relation(self) -> str:
        return r"\approx" if self.is_truncated else "="

    def _summary(self) -> str:
        counts = [(len(self.diagrams), "diagram"), (len(self.terms), "term")]
        return f"{', '.join(self._described())}: " + ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in counts)

    def _notes_for(self, rows: list[tuple[Diagram, list[Formula], str]]) -> list[Note]:
        return [*self._notes(), *[_RELABELLINGS] * any(bracket for _, _, bracket in rows)]

    def _rows(self, all_terms: bool, short: bool) -> list[tuple[Diagram, list[Formula], str]]:
        """Each diagram, the terms of it that are written, and the bracket that stands for the rest."""
        if all_terms and short:
            raise CumulantNetError("a formula is either short or has all terms; ask for one of them")
        if all_terms:
            self._check_size()
        short = short or (len(self.terms) > _TERMS_WRITTEN_OUT and not all_terms)
        return [
            (
                diagram,
                [self._formula(term) for term in ([diagram] if short else diagram.terms())],
                f"[{diagram.multiplicity}]" * (short and diagram.multiplicity > 1),
            )
            for diagram in tracked(self.diagrams, "Writing diagrams")
        ]

    def _check_size(self) -> None:
        if len(self.terms) > _MOST_TERMS:
            raise CumulantNetError(
                f"{len(self.terms):,} terms are too many to write out (the limit is {_MOST_TERMS:,}); "
                "use the diagrams, or iterate over the terms"
            )


def _as_svg(undrawn: Drawable, diagram: Diagram) -> str:
    return str(drawings_as_svg([undrawn._entry(diagram)])[0])


def with_diagrams(empty: _Sum, diagrams: Sequence[Diagram]) -> _Sum:
    """Each of them can show itself in a notebook."""
    as_svg = partial(_as_svg, empty)
    return replace(empty, diagrams=tuple(replace(diagram, _as_svg=as_svg) for diagram in diagrams))


def input_note(variable: str, input_order: int) -> Note:
    """Text has this in its summary."""
    if input_order <= 2:
        return Note("", f"for {'Gaussian' if input_order == 2 else 'constant'} ${variable}$")
    return Note("", f"for ${variable}$ without cumulants above order ${input_order}$")


def cut_notes(alpha_order: int | None, budget: int | None) -> Iterator[Note]:
    """Text has these in its summary."""
    if alpha_order is not None:
        vertices = f"${alpha_order}$ nonlinear {'vertex' if alpha_order == 1 else 'vertices'}"
        yield Note("", f"with at most {vertices} where a higher cumulant enters or leaves")
    if budget is not None:
        yield Note("", f"with diagrams of cost up to the budget ${budget}$")


def latex_lines(
    left_side: str, relation: str, terms: Sequence[Sequence[str]], notes: Sequence[str], width: float, environment: str
) -> str:
    """Each term is its sign and then its factors. A row ends after a term, unless the term alone is too long."""
    if environment not in _ENVIRONMENTS:
        raise CumulantNetError(f"the environment must be aligned, align or align*, not {environment!r}")
    whole = checked_points(width, "width") / _FONT_SIZE - _width(left_side) - _SIGN
    space = whole - _NUMBER * (environment == "align")
    parts = [part for sign, *factors in terms for part in _parts(sign, factors, space)] or [("0", 1.0)]
    rows = [" ".join(latex for latex, _ in row) for row in wrapped(parts, space, lambda part: part[1])]
    numbered = len(rows) - 1
    rows[0] = rows[0].removeprefix("+ ")
    for note in notes:
        rows += [r"\text{" + " ".join(row) + "}" for row in wrapped(words(note), whole, _word_width)]
    if environment == "align":
        rows = [row + r" \notag" * (number != numbered) for number, row in enumerate(rows)]
    ending = " \\\\\n  &" if environment == "aligned" else " \\displaybreak[0]\\\\\n  &"
    return f"\\begin{{{environment}}}\n{left_side} {relation}{{}} &{ending.join(rows)}\n\\end{{{environment}}}"


def _parts(sign: str, factors: Sequence[str], space: float) -> Iterator[tuple[str, float]]:
    """The term with its width; or, if it is too long, one part for each of its rows."""
    width = _SIGN + sum(map(_width, factors))
    if width <= space:
        yield f"{sign} " + r"\,".join(factors), width
        return
    space_left = space - _CONTINUATION
    pieces = [piece for factor in factors for piece in (_summands(factor) if _width(factor) > space_left else [factor])]
    for number, row in enumerate(wrapped(pieces, space_left, _width)):
        start = sign if not number else r"\quad" if row[0][0] in "+-" else r"\quad\times"
        yield f"{start} " + r"\,".join(row), space


def _summands(latex: str) -> list[str]:
    """A coefficient, cut before each sign that stands in no braces. Only plain parentheses may span rows."""
    pieces: list[str] = []
    for piece in re.split(r" (?=[+-] )", latex.replace(r"\left(", "(").replace(r"\right)", ")")):
        is_open = pieces and pieces[-1].count("{") != pieces[-1].count("}")
        pieces.append(f"{pieces.pop()} {piece}" if is_open else piece)
    return pieces


def _width(latex: str) -> float:
    """In ems, in display style, and with the space that follows."""
    return tex_width(latex.replace(r"\frac", r"\dfrac")) + THIN_SPACE


def _word_width(word: str) -> float:
    parts = word.split("$")
    return 0.35 + sum(tex_width(part) if number % 2 else _LETTER * len(part) for number, part in enumerate(parts))


def circles_legend(variable: str) -> str:
    return rf"$\mu$, $\Sigma$ and a circled $n$, or $G^{{(n)}}$, are the cumulants of ${variable}$"
