"""A picture as TikZ. It needs no library, and TeX sets the formulas in the document's own font."""

from collections.abc import Sequence

from cumulantnet.diagrams.draw.picture import (
    DASHES,
    FILL,
    FONT_SIZE,
    GREY,
    INK,
    MARK,
    PAPER,
    POINT,
    Curve,
    Disc,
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


def as_tikz(picture: Picture) -> str:
    """One `tikzpicture`, which can also stand in a formula."""
    corner = picture.box[0]
    lines = [f"\\begin{{tikzpicture}}[{_OPTIONS}]"]
    lines += [
        f"\\definecolor{{{name}}}{{HTML}}{{{colour[1:].upper()}}}"
        for colour, name in _COLOURS.items()
        if name.startswith("cn")
    ]
    lines.append(f"\\useasboundingbox (0,0) rectangle {_xy(picture.size)};")
    lines += [_command(shape, at, scale) for shape, at, scale in picture.shapes(-corner)]
    return "\n".join([*lines, r"\end{tikzpicture}%"]) + "\n"


def rows_as_tikz(rows: Sequence[Picture]) -> str:
    """A `tikzpicture` for each row, so that TeX can break columns and pages between them."""
    lines = "".join(f"\\noindent{as_tikz(row)}\\par\n" for row in rows)
    return f"\\par\\begingroup\\parskip=0pt\\raggedright\n{lines}\\endgroup\n"


def _command(shape: Shape, origin: complex, scale: float) -> str:
    def place(point: complex) -> str:
        return _xy(origin + scale * point)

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


def _xy(point: complex) -> str:
    return f"({point.real / POINT:z.2f},{point.imag / POINT:z.2f})"
