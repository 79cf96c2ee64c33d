"""The compiler: terms become the IR, and a IR becomes torch or numba source."""
