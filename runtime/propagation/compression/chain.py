"""Where a network counts as deep, and how much of its factors it may drop."""

from typing import NamedTuple

# Compressing takes longer than it saves below this width, and with fewer layers than _LAYERS + _UNITS / width.
_NARROWEST, _LAYERS, _UNITS = 128, 8, 2048
_USUAL_COMPRESSION = 1.0
_LONG_RATIO = 1 / 20  # of depth to width


class Chain(NamedTuple):
    """Activations in a row that carry order 3 in factors, and the place of one among them."""

    length: int
    place: int
    compression: float | None  # as the user gave it

    def is_deep(self, width: int) -> bool:
        return width >= _NARROWEST and (self.length - _LAYERS) * width >= _UNITS

    def share(self, width: int) -> float:
        """Of the terms' squared norm, what may be lost to save 4 width^3 operations in a layer.

        Over the width, the loss keeps in step with the truncation's own error. Past _LONG_RATIO that error is mostly
        in the old factors, so that keeping them gains little.
        """
        compression = _USUAL_COMPRESSION * self.is_deep(width) if self.compression is None else self.compression
        return compression * (1 + (self.length / width / _LONG_RATIO) ** 3) / width if width >= _NARROWEST else 0.0
