"""The compiler: terms become a listing, and a listing becomes torch or numba source."""
