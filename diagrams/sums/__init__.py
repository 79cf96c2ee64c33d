"""What `derive` returns, beyond its diagrams: how a sum of them is written, evaluated, and composed into networks."""
