"""Vectors of input space, such as a linear kernel and the modes of a quadratic one, as pictures."""

import base64
import html
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 20  # outputs
_LEAST_SIDE = 8  # of a square image that comes as a flat row
_TILE = 0.8  # inches


def image_shape(input_shape: Sequence[int]) -> tuple[int, int, int] | None:
    """(channels, height, width), if the inputs can be shown as a grey or a colour image."""
    shape = tuple(size for size in input_shape if size > 1)
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0] and side >= _LEAST_SIDE:
        return 1, side, side
    if len(shape) == 2:
        return 1, shape[0], shape[1]
    return (3, shape[1], shape[2]) if len(shape) == 3 and shape[0] == 3 else None


def pixels(vector: Tensor, shape: tuple[int, int, int]) -> NDArray[np.float64]:
    """RGB, on the vector's own scale. One channel runs from blue through white to red, and three lie around grey."""
    from matplotlib import colormaps

    values = vector.cpu().double().numpy().reshape(shape)
    levels = 0.5 + 0.5 * values / (np.abs(values).max() or 1)
    return np.asarray(colormaps["RdBu_r"](levels[0])[..., :3] if shape[0] == 1 else levels.transpose(1, 2, 0))


def image_address(vector: Tensor, shape: tuple[int, int, int]) -> str:
    """A PNG with one pixel an input, as the `src` of an HTML image."""
    from matplotlib.image import imsave

    content = io.BytesIO()
    imsave(content, pixels(vector, shape), format="png", metadata={"Software": ""})
    return _address(content)


def figure(
    linear: Tensor,
    values: Tensor | None,
    vectors: Tensor | None,
    input_shape: Sequence[int],
    names: Sequence[str] | None,
) -> "Figure":
    """A column for each output: its linear kernel, then its modes under their eigenvalues."""
    from matplotlib.figure import Figure

    if names is not None and len(names) != len(linear):
        raise CumulantNetError(f"there are {len(names)} names for {len(linear)} outputs")
    shape, outputs = image_shape(input_shape), min(len(linear), MOST_SHOWN)
    rows = [linear, *([] if vectors is None else vectors.unbind(1))]
    size = (_TILE if shape else 2 * _TILE) * outputs + 0.4, (_TILE + 0.2) * len(rows) + 0.1
    result = Figure(figsize=size, dpi=120, layout="constrained")
    for (row, column), axes in np.ndenumerate(result.subplots(len(rows), outputs, squeeze=False)):
        vector = rows[row][column]
        if shape:
            axes.imshow(pixels(vector, shape), interpolation="nearest")
        else:
            axes.stairs(vector.cpu().numpy(), fill=True, color="#3568a8")
            axes.axhline(0, color="#1b1f27", linewidth=0.5)
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_color("#c9ced8")
        if row and values is not None:
            axes.set_title(f"{values[column, row - 1]:+.2g}".replace("-", "\N{MINUS SIGN}"), fontsize=8, pad=2)
        else:
            axes.set_title(
                str(names[column]) if names is not None else f"output {column}", fontsize=9, parse_math=False
            )
        if not column:
            axes.set_ylabel(f"mode {row}" if row else "linear", fontsize=9)
    return result


def notebook_view(summary: str, picture: "Figure | None") -> str:
    if picture is None:
        return f"<p>{html.escape(summary)}</p>"
    content = io.BytesIO()
    picture.savefig(content, format="png")
    return f'<p>{html.escape(summary)}</p><img alt="The linear kernel and the modes" src="{_address(content)}">'


def _address(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
