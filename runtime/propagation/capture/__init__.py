"""A small Program that runs again and again is recorded once, as launches, and then replayed without Python."""
