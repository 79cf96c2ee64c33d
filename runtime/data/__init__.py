"""Users' data files. Nothing here loads torch."""
