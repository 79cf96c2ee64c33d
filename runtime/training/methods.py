"""Diagrams or draws."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.network import Activation, read_network
from cumulantnet.runtime.statistics.objectives import SQUARED_ERROR
from cumulantnet.runtime.statistics.statistics import Statistics

DIAGRAMS, DRAWS, SAMPLES = "diagrams", "draws", "samples"


def is_exact(vertices: Sequence[Any], objective: str) -> bool:
    """Whether order 2 gives the loss on Gaussian groups: a squared error has one activation to spare."""
    return len(vertices) <= (objective == SQUARED_ERROR) and all(isinstance(each, Activation) for each in vertices)


def chosen_method(
    method: str | None,
    model: nn.Module,
    stats: Statistics,
    objective: str,
    input_shape: Sequence[int] | None,
    given: dict[str, dict[str, bool]],
) -> tuple[str, str]:
    """The method, and why. `given` holds, for each method, the options that only it has and whether they were set."""
    if method not in (None, "auto", DIAGRAMS, DRAWS):
        raise CumulantNetError(f'method must be "auto", "{DIAGRAMS}" or "{DRAWS}", not {method!r}')
    order, set_for = stats.cumulants.order, {name: [key for key in own if own[key]] for name, own in given.items()}
    if method in (DIAGRAMS, DRAWS):
        reason = "as asked"
    elif asked := next((name for name, options in set_for.items() if options), None):
        method, reason = asked, f"which {set_for[asked][0]} asks for"
    elif method is None and objective == SQUARED_ERROR and not stats.joint:
        method, reason = DIAGRAMS, "the default for the squared error of classes"
    elif order > 2:
        method, reason = DIAGRAMS, f"since order {order} cannot be drawn from"
    else:
        method, reason = _by_network(model, stats, objective, input_shape)
    if others := set_for[DRAWS if method == DIAGRAMS else DIAGRAMS]:
        raise CumulantNetError(f"{others[0]} has no effect on training by {method}")
    if method == DRAWS and order > 2:
        raise CumulantNetError(
            f"cumulants cut off at order {order} define no distribution to draw from: train by diagrams, or on "
            "stats.truncated(2) (--input-order 2)"
        )
    return method, reason


def _by_network(model: nn.Module, stats: Statistics, objective: str, shape: Sequence[int] | None) -> tuple[str, str]:
    try:
        with torch.no_grad():
            vertices = read_network(model, stats.cumulants.width, shape)[1::2]
    except CumulantNetError:
        return DRAWS, "since the diagrams do not cover this model"
    if is_exact(vertices, objective):
        return DIAGRAMS, "which are exact here"
    return DRAWS, "since the diagrams are not exact here"
