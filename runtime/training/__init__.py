"""Training on statistics and on samples."""

from cumulantnet._base.released import former_names

__getattr__ = former_names(__name__)
