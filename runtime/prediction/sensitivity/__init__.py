"""Which inputs matter: the covariance of the outputs on two copies of the input that share some groups."""
