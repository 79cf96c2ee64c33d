"""LaTeX as SVG outlines in Computer Modern, so that a drawing needs no fonts and no TeX."""

from dataclasses import dataclass
from functools import lru_cache

from cumulantnet._base.errors import CumulantNetError

EM = 200  # outlines are in whole units of 1/200 em


@dataclass(frozen=True)
class Outline:
    """SVG path data with the baseline at y = 0, and the box of its ink in ems. y grows downwards."""

    path: str
    left: float
    right: float
    top: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left


@lru_cache(maxsize=4096)
def typeset(latex: str) -> Outline:
    from matplotlib.font_manager import FontProperties
    from matplotlib.path import Path
    from matplotlib.textpath import TextPath

    try:
        glyphs = TextPath((0, 0), f"${latex}$", size=EM, prop=FontProperties(math_fontfamily="cm"), usetex=False)
    except ValueError as error:
        raise CumulantNetError(f"cannot typeset {latex}") from error
    commands = {int(Path.MOVETO): "M", int(Path.LINETO): "L", int(Path.CURVE3): "Q", int(Path.CURVE4): "C"}
    words, xs, ys = [], [], []
    for points, code in glyphs.iter_segments(simplify=False):
        if int(code) not in commands:
            words.append("Z")
            continue
        xs += list(points[0::2])
        ys += list(-points[1::2])
        pairs = zip(points[0::2], points[1::2], strict=True)
        words.append(commands[int(code)] + " ".join(f"{round(x)} {round(-y)}" for x, y in pairs))
    return Outline("".join(words), min(xs) / EM, max(xs) / EM, min(ys) / EM, max(ys) / EM)
