"""`sw.jit`: finds the calls of custom ops, runs propagation, and lowers each as a `shard_map`."""
