"""An explanation as one HTML page. Everything is escaped except the drawings, which hold no user's text."""

import math
import warnings
from collections.abc import Sequence

import jinja2
import numpy as np
from markupsafe import Markup

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.diagrams.draw.drawable import drawings_as_svg
from cumulantnet.diagrams.sketches import entry
from cumulantnet.report import by_kernel, by_layer, by_order, charts
from cumulantnet.report.by_diagram import Contribution
from cumulantnet.report.findings import Findings

_SHAPES = ("mean", "standard deviation", "skewness", "excess kurtosis")


@np.errstate(over="ignore", invalid="ignore")  # what is not finite is shown as a dash, or left out
def page(explanation: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "percent": _percent}
    rows = [*explanation.descriptions.values(), explanation.samples]
    return environment.get_template("page.jinja").render(
        explanation=explanation,
        setting=explanation._setting,
        rows=rows,
        strips=charts.strips(rows, explanation.samples, explanation._setting.own_outputs),
        drawings=_drawings(explanation.diagrams),
        scatters=[_scatters(layer) for layer in explanation.layers],
        kernels=explanation._kernels,
        kernel_rows=by_kernel.rows(explanation._kernels, explanation._setting.input_names, explanation.class_names),
        general=any(not each._family.is_polynomial for each in explanation.diagrams),
        order_names=by_order.ORDER_NAMES,
        limits={
            "separates": by_order.SEPARATES,
            "faithful": by_order.FAITHFUL,
            "nats": by_order.NEGLIGIBLE_NATS,
            "mean": by_layer.MEAN_TOLERANCE,
            "covariance": by_layer.COVARIANCE_TOLERANCE,
            "skewness": by_layer.SKEWNESS_TOLERANCE,
            "kurtosis": by_layer.KURTOSIS_TOLERANCE,
        },
    )


def _scatters(layer: by_layer.LayerCheck) -> dict[str, charts.Scatter]:
    return {
        title: charts.scatter(layer._measured[row], {name: each[row] for name, each in layer._predicted.items()})
        for row, title in enumerate(_SHAPES)
    }


def _drawings(contributions: Sequence[Contribution]) -> dict[Contribution, Markup]:
    entries = {
        each: entry(each._part.diagram, each._family, each._part.repeats)
        for each in contributions
        if each._part.diagram
    }
    try:
        return dict(zip(entries, map(Markup, drawings_as_svg([*entries.values()], caption=False)), strict=True))
    except CumulantNetError as error:
        warnings.warn(f"the page shows formulas without drawings: {error}", CumulantNetWarning, stacklevel=5)
        return {}


def _number(value: float, style: str = ".4g") -> str:
    """A dash if there is no value. What rounds to zero has no sign."""
    if not math.isfinite(value):
        return "\N{EN DASH}"
    text = format(value, style if abs(value) < 1e4 else ".2e")
    return text.replace("-", "\N{MINUS SIGN}") if float(text) else text.lstrip("+-")


def _percent(value: float, style: str = ".0f") -> str:
    return _number(100 * value, style) + "%" * math.isfinite(value)
