"""Statistics and models in files."""
