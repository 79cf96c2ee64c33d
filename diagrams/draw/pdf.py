"""Pictures as the pages of a PDF file, written by matplotlib. All lettering is outlines."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from cumulantnet._base.progress import tracked
from cumulantnet.diagrams.draw.picture import (
    DASHES,
    EM,
    GREY,
    POINT,
    Curve,
    Disc,
    Math,
    Picture,
    Polygon,
    Shape,
    Text,
    lettering,
)

_INCH = 72.27 * POINT  # pixels


class _Paint(NamedTuple):
    path: Path
    fill: str = "none"
    stroke: str = "none"
    width: float = 0.0
    is_dashed: bool = False


def as_pdf(pages: Sequence[Picture], title: str) -> bytes:
    """Each page is as large as its picture."""
    content = io.BytesIO()
    with PdfPages(content, metadata={"Title": title, "Creator": "cumulantnet", "CreationDate": None}) as document:
        for page in tracked(pages, "Writing pages"):
            figure = _figure(page)
            document.savefig(figure, bbox_inches=figure.bbox_inches.frozen(), facecolor="none")
    return content.getvalue()


def _figure(page: Picture) -> Figure:
    figure = Figure(figsize=(page.size.real / _INCH, page.size.imag / _INCH))
    paints = [
        paint._replace(path=_moved(paint.path, at, scale), width=paint.width * scale * 72 / _INCH)
        for shape, at, scale in page.shapes(-page.box[0])
        for paint in _paints(shape)
    ]
    upwards = Affine2D().translate(0, -page.size.imag).scale(1 / _INCH, -1 / _INCH)
    # One collection, since an artist for each shape is several times slower.
    shapes = PathCollection(
        [paint.path for paint in paints],
        facecolors=[paint.fill for paint in paints],
        edgecolors=[paint.stroke for paint in paints],
        linewidths=[paint.width for paint in paints],
        linestyles=[(0, DASHES) if paint.is_dashed else "solid" for paint in paints],
        transform=upwards + figure.dpi_scale_trans,
    )
    figure.add_artist(shapes)
    return figure


def _paints(shape: Shape) -> Iterator[_Paint]:
    match shape:
        case Curve(points, colour, width, is_dashed):
            path = Path([(point.real, point.imag) for point in points], [Path.MOVETO, *[Path.CURVE4] * 3])
            yield _Paint(path, stroke=colour, width=width, is_dashed=is_dashed)
        case Disc(centre, radius, fill, rim):
            yield _Paint(Path.circle((centre.real, centre.imag), radius), fill, rim or "none", Disc.RIM_WIDTH)
        case Polygon(corners, fill):
            yield _Paint(Path([(point.real, point.imag) for point in (*corners, corners[0])], closed=True), fill)
        case Math(size=size, colour=colour):
            yield from (_Paint(_moved(outline.path, at, size / EM), colour) for outline, at in shape.outlines())
        case Text(text, at, size, is_centred):
            outline = lettering(text)
            start, end = shape.extent()
            size = min(size, (end - start).real / outline.right)
            yield _Paint(_moved(outline.path, at - size * outline.right / 2 * is_centred, size / EM), GREY)


def _moved(path: Path, at: complex, scale: float) -> Path:
    return path.transformed(Affine2D().scale(scale).translate(at.real, at.imag))
