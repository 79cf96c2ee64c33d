"""A picture as SVG, whose formulas are outlines, or as TikZ, which needs no library and takes the document's font."""

import html
import math
from collections.abc import Sequence

from cumulantnet.diagrams.draw.picture import (
    DASHES,
    EM,
    FILL,
    FONT_SIZE,
    GREY,
    INK,
    MARGIN,
    MARK,
    PAPER,
    POINT,
    Curve,
    Disc,
    Inset,
    Math,
    Picture,
    Polygon,
    Shape,
    Text,
)

_COLOURS = {INK: "black", PAPER: "white", MARK: "cnmark", FILL: "cnfill", GREY: "cngrey"}
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"^": r"\^{}", "~": r"\~{}", "\\": r"\textbackslash{}", "·": r"$\cdot$"}
)
_OPTIONS = (
    "x=1pt, y=-1pt, baseline={([yshift=-0.5ex]current bounding box.center)},\n"
    r"  every node/.style={anchor=base, inner sep=0, font=\fontsize{10}{12}\selectfont}"
)


class Svg(str):
    """The text of an SVG file. Notebooks show it as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


def as_svg(picture: Picture, title: str, *, in_points: bool = False) -> Svg:
    """In pixels and with a margin, for screens; or `in_points`, for print."""
    margin = 0 if in_points else MARGIN
    width, height = (math.ceil(side) + 2 * margin for side in (picture.size.real, picture.size.imag))
    size = f'width="{width}" height="{height}"'
    shown = f'width="{width / POINT:.1f}pt" height="{height / POINT:.1f}pt"' if in_points else size
    return Svg(
        f'<svg xmlns="http://www.w3.org/2000/svg" {shown} viewBox="0 0 {width} {height}" role="img">'
        f'<title>{html.escape(title)}</title><rect {size} fill="#fff"/>'
        f"{_group(_elements(picture), margin * (1 + 1j) - picture.box[0])}</svg>"
    )


def _elements(picture: Picture) -> str:
    return "".join(map(_element, picture.parts))


def _element(part: Shape | Inset) -> str:
    match part:
        case Inset(picture, at, scale):
            if picture.title is None:
                return _group(_elements(picture), at, scale)
            return _group(as_svg(picture, picture.title), at + scale * (picture.box[0] - MARGIN * (1 + 1j)), scale)
        case Curve((start, *rest), colour, width, is_dashed):
            dashes = f' stroke-dasharray="{DASHES[0]:g} {DASHES[1]:g}"' * is_dashed
            path = f"M{_xy(start)}C{' '.join(map(_xy, rest))}"
            return f'<path fill="none" d="{path}" stroke="{colour}" stroke-width="{width:g}"{dashes}/>'
        case Disc(centre, radius, fill, rim):
            stroke = f' stroke="{rim}" stroke-width="{Disc.RIM_WIDTH}"' if rim else ""
            return f'<circle cx="{centre.real:.1f}" cy="{centre.imag:.1f}" r="{radius:g}" fill="{fill}"{stroke}/>'
        case Polygon(corners, fill):
            return f'<polygon points="{" ".join(map(_xy, corners))}" fill="{fill}"/>'
        case Math(size=size, colour=colour):
            return "".join(
                f'<path fill="{colour}" transform="translate({_xy(at)}) scale({size / EM:g})" d="{outline.svg}"/>'
                for outline, at in part.outlines()
            )
        case Text(text, at, size, is_centred):
            place = f'x="{at.real:.1f}" y="{at.imag:.1f}" text-anchor="{"middle" if is_centred else "start"}"'
            font = f'font-family="Helvetica, Arial, sans-serif" font-size="{size:g}" fill="{GREY}"'
            return f"<text {place} {font}>{html.escape(text)}</text>"


def _group(elements: str, at: complex, scale: float = 1.0) -> str:
    scaling = f" scale({scale:.4f})" * (scale != 1)
    return f'<g transform="translate({_xy(at)}){scaling}">{elements}</g>' if at or scaling else elements


def _xy(point: complex) -> str:
    return f"{point.real:z.1f},{point.imag:z.1f}"


def as_tikz(picture: Picture) -> str:
    """One `tikzpicture`, which can also stand in a formula."""
    corner = picture.box[0]
    lines = [f"\\begin{{tikzpicture}}[{_OPTIONS}]"]
    lines += [
        f"\\definecolor{{{name}}}{{HTML}}{{{colour[1:].upper()}}}"
        for colour, name in _COLOURS.items()
        if name.startswith("cn")
    ]
    lines.append(f"\\useasboundingbox (0,0) rectangle {_coordinates(picture.size)};")
    lines += [_command(shape, at, scale) for shape, at, scale in picture.shapes(-corner)]
    return "\n".join([*lines, r"\end{tikzpicture}%"]) + "\n"


def rows_as_tikz(rows: Sequence[Picture]) -> str:
    """A `tikzpicture` for each row, so that TeX can break columns and pages between them."""
    lines = "".join(f"\\noindent{as_tikz(row)}\\par\n" for row in rows)
    return f"\\par\\begingroup\\parskip=0pt\\raggedright\n{lines}\\endgroup\n"


def _command(shape: Shape, origin: complex, scale: float) -> str:
    def place(point: complex) -> str:
        return _coordinates(origin + scale * point)

    def length(pixels: float) -> str:
        return f"{scale * pixels / POINT:.2f}pt"

    def node(content: str, at: complex, size: float, colour: str, is_centred: bool) -> str:
        style = f"{_COLOURS[colour]}, scale={scale * size / FONT_SIZE:.3g}" + ", anchor=base west" * (not is_centred)
        return f"\\node[{style}] at {place(at)} {{{content}}};"

    match shape:
        case Curve(points, colour, width, is_dashed):
            start, first, second, end = map(place, points)
            dashes = f", dash pattern=on {length(DASHES[0])} off {length(DASHES[1])}" * is_dashed
            style = f"{_COLOURS[colour]}, line width={length(width)}{dashes}"
            return f"\\draw[{style}] {start} .. controls {first} and {second} .. {end};"
        case Disc(centre, radius, fill, rim):
            stroke = f", draw={_COLOURS[rim]}, line width={length(Disc.RIM_WIDTH)}" if rim else ""
            return f"\\path[fill={_COLOURS[fill]}{stroke}] {place(centre)} circle[radius={length(radius)}];"
        case Polygon(corners, fill):
            return f"\\fill[{_COLOURS[fill]}] {' -- '.join(map(place, corners))} -- cycle;"
        case Math(pieces, at, size, colour, are_words):
            return node("$" + ("\\ " if are_words else "\\,").join(pieces) + "$", at, size, colour, not are_words)
        case Text(text, at, size, is_centred):
            return node(r"\sffamily " + text.translate(_ESCAPES), at, size, GREY, is_centred)


def _coordinates(point: complex) -> str:
    return f"({point.real / POINT:z.2f},{point.imag / POINT:z.2f})"
