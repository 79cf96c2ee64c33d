"""Cumulants, estimation, propagation and training. The public names are in `cumulantnet`."""
