"""The named activations as expressions in z, for generated modules that must work on their own."""

# The defaults of the parameters, then the expression in torch and in NumPy.
_FUNCTIONS: dict[str, tuple[tuple[float, ...], str, str]] = {
    "relu": ((), "torch.relu(z)", "np.maximum(z, 0)"),
    "leaky_relu": ((0.01,), "torch.nn.functional.leaky_relu(z, {0})", "np.where(z > 0, z, {0} * z)"),
    "gelu": ((), "torch.nn.functional.gelu(z)", "z * np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2"),
    "silu": ((), "torch.nn.functional.silu(z)", "z * (1 + np.tanh(z / 2)) / 2"),
    "tanh": ((), "torch.tanh(z)", "np.tanh(z)"),
    "sigmoid": ((), "torch.sigmoid(z)", "(1 + np.tanh(z / 2)) / 2"),
    "softplus": (
        (1.0, 20.0),
        "torch.nn.functional.softplus(z, {0}, {1})",
        "np.where({0} * z > {1}, z, np.logaddexp(0, {0} * z) / {0})",
    ),
    "elu": (
        (1.0,),
        "torch.nn.functional.elu(z, {0})",
        "np.where(z > 0, z, {0} * np.expm1(np.minimum(z, 0)))",
    ),
}


def named_function(name: str, parameters: tuple[float, ...], backend: str) -> str | None:
    """None for `general`, whose function the caller supplies."""
    if name == "general":
        return None
    defaults, in_torch, in_numpy = _FUNCTIONS[name]
    values = map(float, (*parameters, *defaults[len(parameters) :]))
    return (in_torch if backend == "torch" else in_numpy).format(*values)
