"""Training on statistics and on samples."""
