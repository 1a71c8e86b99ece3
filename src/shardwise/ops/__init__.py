"""The built-in ops, each written on `partitioned`."""
