"""The activations of torch that can be named in text. This loads no torch, so the compiler reads it too."""

from typing import NamedTuple


class NamedActivation(NamedTuple):
    """Its name is that of its function in `torch.nn.functional`."""

    module: str  # its class in `torch.nn`
    defaults: dict[str, float]  # of its parameters, by the module's attributes, in the order of the arguments
    in_numpy: str  # an expression in z, with a field for each parameter


NAMED_ACTIVATIONS = {
    "relu": NamedActivation("ReLU", {}, "np.maximum(z, 0)"),
    "leaky_relu": NamedActivation("LeakyReLU", {"negative_slope": 0.01}, "np.where(z > 0, z, {0} * z)"),
    "gelu": NamedActivation("GELU", {}, "z * np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2"),
    "silu": NamedActivation("SiLU", {}, "z * (1 + np.tanh(z / 2)) / 2"),
    "tanh": NamedActivation("Tanh", {}, "np.tanh(z)"),
    "sigmoid": NamedActivation("Sigmoid", {}, "(1 + np.tanh(z / 2)) / 2"),
    "softplus": NamedActivation(
        "Softplus", {"beta": 1.0, "threshold": 20.0}, "np.where({0} * z > {1}, z, np.logaddexp(0, {0} * z) / {0})"
    ),
    "elu": NamedActivation("ELU", {"alpha": 1.0}, "np.where(z > 0, z, {0} * np.expm1(np.minimum(z, 0)))"),
}


def activation_source(name: str, parameters: tuple[float, ...], backend: str) -> str:
    """An expression in z, for a generated module that works alone."""
    named = NAMED_ACTIVATIONS[name]
    values = [*map(float, parameters), *list(named.defaults.values())[len(parameters) :]]
    if backend == "torch":
        return f"torch.nn.functional.{name}({', '.join(['z', *map(str, values)])})"
    return named.in_numpy.format(*values)
