"""What a vertex costs for one group."""

from typing import NamedTuple


class Work(NamedTuple):
    operations: int  # multiplications and additions outside of matrix products
    products: int = 0  # those inside them
    entries: int = 0  # of the temporaries that are alive at once
    saved: int = 0  # of those that a gradient keeps besides
