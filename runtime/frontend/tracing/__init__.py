"""Running a model on a probe, and turning the ATen operations that it made into a graph."""
