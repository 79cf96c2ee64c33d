"""The refusal of a size that is past its limit. Each limit stands beside its code, and in docs/limits.md."""

from decimal import Decimal

from cumulantnet._base.errors import CumulantNetError


def require_at_most(size: int, limit: int, name: str, advice: str = "") -> None:
    """`name` is the argument as the user gave it, or a phrase that holds it: "the number of seeds"."""
    if size > limit:
        shown = f"{size:,}" if size < 10**18 else f"{Decimal(size):.1e}"
        raise CumulantNetError(f"{name} is {shown}, above the limit of {limit:,}" + (f"; {advice}" if advice else ""))
