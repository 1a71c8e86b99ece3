"""Tools that look at any JAX function: its collectives, its values, its shardings."""
