"""The experiments of the thesis and the letter, behind `cumulantnet reproduce`."""

import pkgutil
from typing import Any, NamedTuple


class Study(NamedTuple):
    """`function` is "module:name" in this package. It is loaded late, so that `--help` needs no torch."""

    function: str
    title: str

    def load(self) -> Any:
        return pkgutil.resolve_name(f"{__name__}.{self.function}")


STUDIES = {
    "untrained": Study("untrained:gaussian_outputs", "Untrained networks over depth and width (Figs. 2-4, Table 2)"),
    "xor": Study("xor:on_samples", "XOR trained on samples (Figs. 5-8, 33)"),
    "coding": Study("xor:coding", "Covariance coding and mean coding (Figs. 9-14)"),
    "switching": Study("xor:switching", "Switching between the three codings (Fig. 15)"),
    "loss-variance": Study("xor:loss_variance", "Loss variance against repeated data sets (Section 4.2)"),
    "mnist": Study("mnist:gap", "MNIST: class means, Gaussian samples and the gap (Figs. 16-20)"),
    "hills": Study("hills:gaussian_limit", "Alternating hills (Figs. 21-25)"),
    "linear": Study("hills:linear", "The linear approximation, Edgeworth and the negative loss (Figs. 26-29)"),
    "first-layer": Study("hills:first_layer", "Third and fourth order in the first layer (Fig. 30)"),
    "pixels": Study("mnist:pixel_removal", "Pixel removal (Figs. 31-32)"),
    "expressivity": Study("polynomials:expressivity", "Which input orders reach the output (Chapter 10)"),
    "width": Study("disorder:higher_cumulants", "Higher cumulants against width (Appendix A.1)"),
    "disorder": Study("disorder:disorder_average", "Eq. 125, corrected, against sampled networks (Appendix A.1)"),
    "relu-series": Study("polynomials:relu_series", "The series of ReLU (Appendix A.2)"),
    "all-diagrams": Study("hills:all_diagrams", "Beyond the thesis: all diagrams at orders 3 and 4 against Eq. 97"),
    "mnist-gap": Study("mnist:gap_closed", "Beyond the thesis: the MNIST gap closed"),
    "flows": Study("flows:run", "The outlook: invertible networks, and the couplings that they learn"),
    "medians": Study("medians:run", "Medians against values that were reproduced independently"),
    "engel": Study("engel:run", "Engel's letter: correlations between hidden units"),
}
