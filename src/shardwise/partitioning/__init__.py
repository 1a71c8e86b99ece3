"""From a rule and a kernel to an op that JAX can split and transform."""
