"""The storage formats in which cumulants travel. Each can be mapped, and gives slices of the result."""
