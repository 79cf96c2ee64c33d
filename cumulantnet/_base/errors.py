"""Refusals and warnings. Every layer of the package may import this module."""


class CumulantNetError(Exception):
    """A refusal. The message names the cause and, where there is one, the way out."""


class ValidityError(CumulantNetError):
    """Truncated cumulants gave a negative variance or loss."""


class DivergenceError(CumulantNetError):
    """The loss turned non-finite. The model keeps its last finite weights."""


class CumulantNetWarning(UserWarning):
    """A result was returned, but it is indefinite or less accurate than asked for."""
