"""Refusals and warnings. Every layer of the package may import this module."""

from cumulantnet._base.pickling import public


@public()
class CumulantNetError(Exception):
    """A refusal. The message names the cause and, where there is one, the way out."""


@public()
class ValidityError(CumulantNetError):
    """The result is one that no distribution has: a negative variance or loss, an impossible kurtosis, an overflow."""


@public()
class AccuracyError(CumulantNetError):
    """The result could not be vouched for. The message gives the error that was seen, and the ways on."""


@public()
class DivergenceError(CumulantNetError):
    """The loss turned non-finite. The model keeps its last finite weights."""


@public()
class CumulantNetWarning(UserWarning):
    """A result was returned, but it is indefinite or less accurate than asked for."""
