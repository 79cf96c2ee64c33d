"""Each command is the function of its own name in the module of that name."""
