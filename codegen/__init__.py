"""The compiler: terms become a plan, and a plan becomes torch or numba source."""
