"""Two layers that `propagate` refuses, added as docs/architecture.md describes. In the package, each part has its file.

It uses private modules, so it is for those who work on cumulantnet.
"""

from dataclasses import dataclass

import torch
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.frontend.aten.table import decomposition, rule
from cumulantnet.runtime.frontend.graph import apply_vertex
from cumulantnet.runtime.frontend.vertices import Vertex
from cumulantnet.runtime.propagation.lowering import RULES
from cumulantnet.runtime.propagation.rules.rule import VertexCost, gaussian_part, on_whole_cumulants


@decomposition("hypot")
def hypot(a, b):
    return (a * a + b * b).sqrt()


@dataclass(eq=False)
class Rounding(Vertex):
    units: int

    @property
    def inputs(self):
        return self.units

    def apply(self, z, generator):
        return z.round()


@rule("round")
def read_rounding(call, x):
    return apply_vertex(Rounding(x.size, name=call.name), [x], x.shape)


def rounding_rule(block, state, linear):
    """Sheppard's correction: a wide unit gains the variance 1/12. The bypass units, which come last, gain none."""

    def rounded(mean, cov):
        is_rounded = torch.arange(mean.shape[1]) < block.vertex.units
        return mean, cov + torch.diag(is_rounded.to(cov) / 12)

    entering = gaussian_part(block, state, linear)
    return on_whole_cumulants(block, linear, "round", rounded, entering, VertexCost(linear.outputs))


RULES[Rounding] = rounding_rule


class Model(nn.Module):
    def forward(self, x):
        return torch.hypot(x[:, :1].round(), x[:, 1:])


# The default checks a new rule against samples of the model.
out = cn.propagate(Model(), cn.noisy([[30.0, 40.0]], 1.0))
print(f"mean {float(out.mean):.2f}, variance {float(out.cov):.2f}")
