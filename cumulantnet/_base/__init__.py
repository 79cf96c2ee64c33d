"""Level 0: errors, files and the keys of kernels. Every other part may import these."""
