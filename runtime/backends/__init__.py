"""Finds and runs kernels. The only door to generated/ and codegen/."""
