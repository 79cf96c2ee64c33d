"""Explanations of a network, behind `cumulantnet.explain`."""
