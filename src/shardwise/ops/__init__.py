"""The finished primitives, each written on `partitioned`."""
