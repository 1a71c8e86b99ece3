"""The JAX primitive behind every op, and its transformation rules."""
