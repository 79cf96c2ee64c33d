"""Resumable runs of a function over settings and seeds, on a pool or a cluster."""
