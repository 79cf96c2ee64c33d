"""The one table of named activations. It loads no torch, so the compiler reads it too.

A new row gives an activation its name in text, its traced operation, its formulas and its vertices on both backends.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class ActivationRow(NamedTuple):
    formula: str  # in z and the parameters, with NumPy's names for functions, and erf and erfc
    in_torch: str  # the same, as the call that a model makes
    module: str | None = None  # its class in `torch.nn`, if it has one to itself
    defaults: dict[str, float] = {}  # noqa: RUF012  # of the parameters, by the module's attributes and in their order
    kinks: str = "()"
    slope: str = "None"  # below zero, if it is z above: the vertices then have a closed form
    rises: bool = False  # wherever no parameter is negative


NAMED_ACTIVATIONS = {
    "relu": ActivationRow("maximum(0, z)", "torch.relu(z)", "ReLU", kinks="(0,)", slope="0", rises=True),
    "leaky_relu": ActivationRow(
        "negative_slope * z + (1 - negative_slope) * maximum(0, z)",
        "torch.nn.functional.leaky_relu(z, negative_slope)",
        "LeakyReLU",
        {"negative_slope": 0.01},
        kinks="(0,)",
        slope="negative_slope",
        rises=True,
    ),
    "gelu": ActivationRow("z * erfc(-z / sqrt(2)) / 2", "torch.nn.functional.gelu(z)", "GELU"),
    "gelu_tanh": ActivationRow(
        "z * (1 + tanh(sqrt(2 / pi) * (z + 0.044715 * z**3))) / 2", "torch.nn.functional.gelu(z, approximate='tanh')"
    ),
    "silu": ActivationRow("z / (1 + exp(-z))", "torch.nn.functional.silu(z)", "SiLU"),
    "tanh": ActivationRow("tanh(z)", "torch.tanh(z)", "Tanh", rises=True),
    "sigmoid": ActivationRow("1 / (1 + exp(-z))", "torch.sigmoid(z)", "Sigmoid", rises=True),
    "softplus": ActivationRow(
        "where(beta * z > threshold, z, log1p(exp(beta * z)) / beta)",
        "torch.nn.functional.softplus(z, beta, threshold)",
        "Softplus",
        {"beta": 1.0, "threshold": 20.0},
        kinks="(threshold / beta,)",
        rises=True,
    ),
    "elu": ActivationRow(
        "maximum(0, z) + alpha * expm1(minimum(0, z))",
        "torch.nn.functional.elu(z, alpha)",
        "ELU",
        {"alpha": 1.0},
        kinks="(0,)",
        rises=True,
    ),
    "erf": ActivationRow("erf(z)", "torch.erf(z)", rises=True),
    "sin": ActivationRow("sin(z)", "torch.sin(z)"),
}
# Those whose operation in ATen has their name, and takes nothing but its input.
PLAIN_ACTIVATIONS = tuple(name for name, row in NAMED_ACTIVATIONS.items() if not row.defaults and "gelu" not in name)
_NAME = re.compile(r"(?<![\w.'])[a-z_]\w*(?![\w.=])")


def parameters_of(name: str, given: Sequence[Any]) -> dict[str, Any]:
    """By name, with the defaults of those that are not given."""
    defaults = NAMED_ACTIVATIONS[name].defaults
    return defaults | dict(zip(defaults, given, strict=False))


def evaluated(text: str, meaning: Callable[[str], Any]) -> Any:
    """A text of the table, never a user's, with the meaning of each name in it."""
    code = compile(text, __file__, "eval")
    return eval(code, {name: meaning(name) for name in code.co_names})


def kinks_and_slope(name: str, given: Sequence[float]) -> tuple[tuple[float, ...], float | None]:
    row, values = NAMED_ACTIVATIONS[name], parameters_of(name, given)
    kinks, slope = (evaluated(text, values.get) for text in (row.kinks, row.slope))
    return tuple(map(float, kinks)), None if slope is None else float(slope)


def spelled(text: str, spelling: Callable[[str], str]) -> str:
    """A text of the table with another spelling of each name but z."""
    return _NAME.sub(lambda name: "z" if name[0] == "z" else spelling(name[0]), text)


def function_source(name: str, given: Sequence[float], backend: str) -> str:
    """A function of one tensor for torch, and of one NumPy array otherwise."""
    row, values = NAMED_ACTIVATIONS[name], parameters_of(name, given)

    def spelling(word: str) -> str:
        if word in values:
            return repr(float(values[word]))
        return f"np.vectorize(math.{word}, otypes='d')" if word in ("erf", "erfc") else f"np.{word}"

    return f"lambda z: {spelled(row.in_torch if backend == 'torch' else row.formula, spelling)}"


def is_familiar(given: Sequence[float]) -> bool:
    """With larger parameters a function may bend unseen between two nodes."""
    return all(abs(value) <= 100 for value in given)


def activation_source(name: str, given: Sequence[float], backend: str) -> str:
    """The `Integrand` of a generated module."""
    (kinks, slope), xp = kinks_and_slope(name, given), "torch" if backend == "torch" else "np"
    known = f"is_familiar={is_familiar(given)}" if slope is None else f"slope={slope}"
    return f"Integrand({xp}, {function_source(name, given, backend)}, {kinks}, {known})"
