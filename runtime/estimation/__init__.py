"""From samples to statistics."""

from cumulantnet._base.released import former_names

__getattr__ = former_names(__name__)
