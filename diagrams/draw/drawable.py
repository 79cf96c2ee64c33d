"""What every sum of diagrams can be drawn as: SVG, TikZ and PDF, as a sheet, an equation or one diagram."""

import math
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import checked_path, write_atomically
from cumulantnet._base.progress import tracked
from cumulantnet.diagrams.diagram import Diagram
from cumulantnet.diagrams.draw.drawing import captioned, draw, equation_rows, note_rows, noted, paged, sheet_rows
from cumulantnet.diagrams.draw.markup import Svg, as_svg, as_tikz, rows_as_tikz
from cumulantnet.diagrams.draw.picture import FONT_SIZE, POINT, Inset, Picture
from cumulantnet.diagrams.draw.sketch import Entry, Heading

_MOST_DRAWINGS = 5000
_LEAST_POINTS, _MOST_POINTS = 72, 14_400  # the latter is the largest page of a PDF file
_SUFFIXES = {"svg": ".svg", "pdf": ".pdf", "tikz": ".tex"}
_FORMATS = {suffix: name for name, suffix in _SUFFIXES.items()} | {".tikz": "tikz"}
_OTHER_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".eps", ".ps", ".pgf", ".tif", ".tiff", ".webp")
TEXT_WIDTH, _PAGE_HEIGHT = 345.0, 550.0  # in points, of LaTeX's article class
RELABELLINGS = "$[m]$: the sum of $m$ relabellings"
_LEAST_NOTE_WIDTH = 480  # pixels
_WIDTHS = {"svg": 650.0, "pdf": TEXT_WIDTH, "tikz": TEXT_WIDTH}


@dataclass(frozen=True)
class _Look:
    format: str
    equation: bool = False
    captions: bool = True
    notes: bool = True
    width: float | None = None
    height: float | None = None

    def __post_init__(self) -> None:
        if self.format not in _SUFFIXES:
            raise CumulantNetError(f"the format must be svg, pdf or tikz, not {self.format!r}")
        for name in ("width", "height"):
            if getattr(self, name) is not None:
                checked_points(getattr(self, name), name)
        if self.height is not None and self.format == "tikz":
            raise CumulantNetError("TeX breaks the pages of TikZ itself, so it takes no height")


def checked_points(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real) or not _LEAST_POINTS <= float(value) <= _MOST_POINTS:
        raise CumulantNetError(f"{name} is in points, from {_LEAST_POINTS} to {_MOST_POINTS:,}, not {value!r}")
    return float(value)


class Drawable(ABC):
    """Each method draws one `diagram`, given as itself or by its id, or else all of them.

    All go on a sheet, or with `equation` into a sum with factors and plus signs. `captions=False` leaves out
    the formulas and ids under the drawings, and `notes=False` the conditions and the definitions of the symbols.
    `width` and `height` are in points.
    """

    diagrams: tuple[Diagram, ...]

    @abstractmethod
    def _entry(self, diagram: Diagram) -> Entry: ...

    @abstractmethod
    def _heading(self) -> Heading: ...

    def svg(
        self,
        diagram: Diagram | str | None = None,
        *,
        equation: bool = False,
        captions: bool = True,
        notes: bool = True,
        width: float | None = None,
    ) -> Svg:
        """The text of an SVG file. Notebooks show it as a picture."""
        return Svg(self._files(diagram, _Look("svg", equation, captions, notes, width))[0].decode())

    def tikz(
        self,
        diagram: Diagram | str | None = None,
        *,
        equation: bool = False,
        captions: bool = True,
        notes: bool = True,
        width: float | None = None,
    ) -> str:
        """LaTeX that needs only the package tikz. Columns and pages may break between its rows."""
        return self._files(diagram, _Look("tikz", equation, captions, notes, width))[0].decode()

    def render(
        self,
        folder: str | os.PathLike[str],
        format: str | None = None,
        *,
        diagram: Diagram | str | None = None,
        equation: bool = False,
        captions: bool = True,
        notes: bool = True,
        width: float | None = None,
        height: float | None = None,
    ) -> list[Path]:
        """Write a file for each diagram into a folder, then the sheet, and return their paths.

        A name that ends in .svg, .pdf or .tex is written as that one file. What is higher than `height` goes on
        further pages of a PDF file, or into SVG files that are numbered from 2.
        """
        path = Path(checked_path(folder, "a folder"))
        file_format = _file_format(path, format)
        look = _Look(file_format or format or "svg", equation, captions, notes, width, height)
        files = {}
        if file_format:
            whole = self._files(diagram, look)
        elif diagram is not None:
            path, whole = path / _file_name(self._find(diagram).id, look), self._files(diagram, look)
        else:
            entries, graphs = self._drawn(self.diagrams)
            for entry, graph in tracked(list(zip(entries, graphs, strict=True)), "Writing diagrams"):
                files[path / _file_name(entry.id, look)] = _alone(entry, graph, look)
            path /= _file_name("equation" if equation else "sheet", look)
            whole = _together(self._heading(), entries, graphs, look)
        for number, content in enumerate(whole, 1):
            files[path if number == 1 else path.with_stem(f"{path.stem}-{number}")] = content
        for target, content in files.items():
            write_atomically(target, content)
        return list(files)

    def _first(self, count: int) -> Svg:
        """The sheet of the first diagrams."""
        return Svg(_together(self._heading(), *self._drawn(self.diagrams[:count]), _Look("svg"))[0].decode())

    def _files(self, diagram: Diagram | str | None, look: _Look) -> list[bytes]:
        if diagram is None:
            return _together(self._heading(), *self._drawn(self.diagrams), look)
        if look.equation:
            raise CumulantNetError("an equation holds all diagrams; ask either for it or for one diagram")
        (entry,), (graph,) = self._drawn([self._find(diagram)])
        return [_alone(entry, graph, look)]

    def _find(self, diagram: Diagram | str) -> Diagram:
        for candidate in self.diagrams:
            if diagram in (candidate, candidate.id):
                return candidate
        raise CumulantNetError(f"this expansion has no diagram {diagram!r}")

    def _drawn(self, diagrams: Sequence[Diagram]) -> tuple[list[Entry], list[Picture]]:
        if len(diagrams) > _MOST_DRAWINGS:
            raise CumulantNetError(
                f"{len(diagrams):,} diagrams are too many to draw (the limit is {_MOST_DRAWINGS:,}); "
                "lower the order or the input order"
            )
        entries = [self._entry(diagram) for diagram in diagrams]
        return entries, draw([entry.sketch for entry in entries])


def drawings_as_svg(entries: Sequence[Entry], *, caption: bool = True) -> list[Svg]:
    """Each with its formula underneath. With no caption it has no notes either, for a page that has its own."""
    graphs = zip(entries, draw([entry.sketch for entry in entries]), strict=True)
    pictures = ((entry, captioned(entry, graph, caption=caption)) for entry, graph in graphs)
    return [as_svg(noted(picture, entry.definitions * caption), entry.title) for entry, picture in pictures]


def _file_format(path: Path, asked: str | None) -> str | None:
    """The format that a file's name implies, or None for a folder."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in _OTHER_PICTURES:
        raise CumulantNetError(f"cannot write {path}: drawings are .svg, .pdf or .tex files")
    if suffix not in _FORMATS and path.exists() and not path.is_dir():
        raise CumulantNetError(f"{path} is a file; name a folder, or a file that ends in .svg, .pdf or .tex")
    if suffix in _FORMATS and asked not in (None, _FORMATS[suffix]):
        raise CumulantNetError(f"the format is {asked}, but the name {path} ends in {suffix}")
    return _FORMATS.get(suffix)


def _file_name(name: str, look: _Look) -> str:
    return name.replace(":", "-") + _SUFFIXES[look.format]


def _alone(entry: Entry, graph: Picture, look: _Look) -> bytes:
    picture = captioned(entry, graph, formula=look.captions, caption=look.captions)
    picture = noted(picture, entry.definitions * look.notes)
    limits = [(look.width, picture.size.real), (look.height, picture.size.imag)]
    scale = min([1.0, *(_pixels(most) / size for most, size in limits if most)])
    picture = Picture((Inset(Picture(picture.parts, frame=picture.frame), scale=scale),))
    return as_tikz(picture).encode() if look.format == "tikz" else _encoded([picture], entry.title, look)[0]


def _together(heading: Heading, entries: list[Entry], graphs: list[Picture], look: _Look) -> list[bytes]:
    width = _WIDTHS[look.format]
    if look.format == "svg" and not look.equation:  # a single image should not be a ribbon
        width = min(max(width, 110 * math.sqrt(len(graphs))), _MOST_POINTS)
    width = _pixels(look.width or width)
    if look.equation:
        rows = equation_rows(heading, entries, graphs, width, captions=look.captions)
    else:
        drawings = [
            captioned(entry, graph, formula=look.captions, caption=look.captions)
            for entry, graph in tracked(list(zip(entries, graphs, strict=True)), "Typesetting formulas")
        ]
        rows = sheet_rows(heading if look.captions else None, drawings, width)
    if look.notes:
        relabellings = [RELABELLINGS] * (look.equation and any(entry.multiplicity > 1 for entry in entries))
        definitions = (definition for entry in entries for definition in entry.definitions)
        used = min(width, max(_LEAST_NOTE_WIDTH, *(row.box[1].real for row in rows)))
        rows += note_rows([*heading.notes, *definitions, *relabellings], used, min(FONT_SIZE, width / 20))
    if look.format == "tikz":
        return [rows_as_tikz(rows).encode()]
    height = look.height or (_PAGE_HEIGHT if look.format == "pdf" else math.inf)
    return _encoded(paged(rows, _pixels(height)), heading.summary, look)


def _pixels(points: float) -> float:
    return points * POINT - 1  # sizes are rounded up to whole pixels


def _encoded(pictures: list[Picture], title: str, look: _Look) -> list[bytes]:
    if look.format == "pdf":
        from cumulantnet.diagrams.draw.pdf import as_pdf  # matplotlib's backend is slow to load

        return [as_pdf(pictures, title)]
    return [as_svg(picture, title, in_points=bool(look.width or look.height)).encode() for picture in pictures]
