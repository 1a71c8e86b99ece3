"""Attention: the public functions, the ring that splits a sequence, and the local kernels."""
