"""The compiler: terms become a recipe, and a recipe becomes torch or numba source."""
