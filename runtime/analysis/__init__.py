"""What follows from a propagation: densities, scores and errors."""
