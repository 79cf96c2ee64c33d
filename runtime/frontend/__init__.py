"""From a torch model to a graph."""
