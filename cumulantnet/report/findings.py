"""The numbers of an explanation, and the conclusions that follow from them."""

from dataclasses import dataclass

from cumulantnet.report.by_diagram import Contribution
from cumulantnet.report.by_kernel import Kernels
from cumulantnet.report.by_layer import LayerCheck
from cumulantnet.report.by_order import (
    MIXTURE,
    ORDER_NAMES,
    Description,
)
from cumulantnet.report.charts import Histogram
from cumulantnet.runtime.analysis.decomposition import Decomposition
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, SQUARED_ERROR

_LEAST_ROUTE = 0.1  # the separation that a diagram must carry to be named
_LOSS_NAMES = {SQUARED_ERROR: "squared error", CROSS_ENTROPY: "cross-entropy"}
_PHRASES = {
    "mean": "The class means alone separate the classes",
    "covariance": "Class covariance separates the classes",
    "third order": "The third order separates the classes",
    "fourth order": "The fourth order separates the classes",
    MIXTURE: "Only a mixture separates the classes; no single order tried does",
}


@dataclass(frozen=True)
class Setting:
    """What the page says of the run."""

    count: int
    inputs: int
    input_names: tuple[str, ...]
    own_outputs: list[int]
    rank: int | None
    components: int
    truncation: int
    diagram_description: str
    histograms: list[Histogram]


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    """The numbers behind the page. Arrays have one row for each of `class_names`."""

    class_names: tuple[str, ...]
    samples: Description
    descriptions: dict[str, Description]
    diagrams: tuple[Contribution, ...]
    layers: tuple[LayerCheck, ...]
    _classifies: bool
    _setting: Setting
    objective: str = SQUARED_ERROR  # what every loss here measures
    _kernels: Kernels | str = "this explanation holds none"  # or why there are none

    @property
    def decomposition(self) -> Decomposition | None:
        """The network to order 2, around the Gaussian of all the samples."""
        return None if isinstance(self._kernels, str) else self._kernels.parts

    @property
    def separated_by(self) -> str | None:
        """The name of the lowest description that separates the classes, if the network does."""
        found = (name for name, each in self.descriptions.items() if each.separates and self._classifies)
        return next(found, None)

    @property
    def faithful(self) -> str | None:
        """The name of the lowest description that gives the class outputs and the loss of the samples."""
        return next((name for name, each in self.descriptions.items() if each.faithful), None)

    @property
    def key_diagram(self) -> Contribution | None:
        """Among the first activation's diagrams that read the separating order, the one that carries most."""
        if self.separated_by not in ORDER_NAMES:
            return None
        order = ORDER_NAMES.index(self.separated_by) + 1
        readers = [each for each in self.diagrams if each.activation == 0 and each._input_order == order]
        routes = [each for each in readers if each.separation_lost >= _LEAST_ROUTE]
        return max(routes, key=lambda each: each.separation_lost, default=None)

    @property
    def summary(self) -> str:
        """The findings in plain sentences, one a line."""
        if not self._classifies:
            lines = [
                "This network does not separate the classes.",
                "On the samples it is near chance, or its class outputs hardly differ.",
            ]
        elif self.separated_by is None:
            lines = ["No description tried separates the classes as the samples do."]
        else:
            lines = [f"{_PHRASES[self.separated_by]}."]
        if key := self.key_diagram:
            whole = self.descriptions[self._setting.diagram_description].separation
            lines.append(
                f"That order enters through the diagram {key.formula} of {self.layers[0].name}: without it, "
                f"the separation falls from {whole:.0%} to {whole - key.separation_lost:z.0%}."
            )
        if self.faithful is None:
            lines.append("No description tried is faithful to both the class outputs and the loss.")
        else:
            lines.append(
                f"The lowest faithful description is the {self.faithful}: it predicts a loss of "
                f"{self.descriptions[self.faithful].loss:.4g}, and the samples give {self.samples.loss:.4g}."
            )
        return "\n".join([*lines, self._gaussian_finding(), f"The loss is the {_LOSS_NAMES[self.objective]}."])

    def _gaussian_finding(self) -> str:
        def place(layer: LayerCheck) -> str:
            return "the output" if layer is self.layers[-1] else f"the input of {layer.name}"

        if failure := next((layer for layer in self.layers if not layer.gaussian_holds), None):
            return f"The Gaussian description stops holding at {place(failure)}."
        if bent := next((layer for layer in self.layers if layer._has_another_shape), None):
            return (
                f"The Gaussian description gives every mean and covariance, but not the shape at {place(bent)}, "
                f"where skewness and excess kurtosis have the sizes {bent.skewness:.1f} and {bent.kurtosis:.1f}."
            )
        return "The Gaussian description holds through to the output."
