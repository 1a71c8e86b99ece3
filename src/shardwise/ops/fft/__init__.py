"""Distributed Fourier transforms with the values of `jnp.fft`."""
