"""A picture as SVG. Formulas are outlines, so they need no fonts."""

import html
import math

from cumulantnet.diagrams.draw.picture import (
    DASHES,
    GREY,
    MARGIN,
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
from cumulantnet.diagrams.draw.typesetting import EM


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
