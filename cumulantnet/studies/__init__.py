"""The experiments of the thesis and the letter, behind `cumulantnet reproduce`."""

import importlib
from types import ModuleType

STUDIES = {
    "untrained": "Untrained networks over depth and width (Figs. 2-4, Table 2)",
    "xor": "XOR trained on samples (Figs. 5-8, 33)",
    "coding": "Covariance coding and mean coding (Figs. 9-14)",
    "switching": "Switching between the three codings (Fig. 15)",
    "loss-variance": "Loss variance against repeated data sets (Section 4.2)",
    "mnist": "MNIST: class means, Gaussian samples and the gap (Figs. 16-20)",
    "hills": "Alternating hills (Figs. 21-25)",
    "linear": "The linear approximation, Edgeworth and the negative loss (Figs. 26-29)",
    "first-layer": "Third and fourth order in the first layer (Fig. 30)",
    "pixels": "Pixel removal (Figs. 31-32)",
    "expressivity": "Which input orders reach the output (Chapter 10)",
    "width": "Higher cumulants against width (Appendix A.1)",
    "relu-series": "The series of ReLU (Appendix A.2)",
    "all-diagrams": "Beyond the thesis: all diagrams at orders 3 and 4 against Eq. 97",
    "mnist-gap": "Beyond the thesis: the MNIST gap closed",
    "medians": "Medians against values that were reproduced independently",
    "engel": "Engel's letter: correlations between hidden units",
}
_BEYOND_THE_THESIS = ("all-diagrams", "mnist-gap", "medians", "engel")


def study_module(name: str) -> ModuleType:
    folder = "beyond" if name in _BEYOND_THE_THESIS else "thesis"
    return importlib.import_module(f"{__name__}.{folder}.{name.replace('-', '_')}")
