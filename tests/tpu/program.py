"""A function that is lowered for a TPU, whichever devices then compile it."""

import re

import jax
import numpy as np

from tests.helpers import assert_close, random
from tests.tpu.cases import sent


class Program:
    def __init__(self, jitted, operands):
        self.operands = operands
        with jax.default_matmul_precision("highest"):  # for the reason given in `sent`
            self.lowered = jitted.trace(*operands).lower(lowering_platforms=("tpu",))
        self.text = self.lowered.as_text()
        # A CPU would call the callback, and so pass a program that a TPU refuses.
        assert "CustomSPMDPartitioning" not in self.text, "the program has a placeholder"

    def lower(self, *_):
        """For `sw.explain`. A `Lowered` compiles once, for both collectives and values."""
        return self.lowered

    def sent(self):
        return sent(self, self.operands)

    def pallas_kernels(self):
        """The name of each Pallas kernel, and the shape of its first operand."""
        pattern = r'@tpu_custom_call.*kernel_name = "(\w+)".* : \(tensor<([\dx]*)x[a-z]'
        return re.findall(pattern, self.text)

    def assert_values(self, reference):
        """Runs the program on CPUs. `reference` takes the same operands as NumPy arrays."""
        assert "tpu_custom_call" not in self.text
        if any(device.platform != "cpu" for device in self.operands[0].sharding.device_set):
            return  # libtpu describes chips that are not there
        arrays = [_values(like, seed) for seed, like in enumerate(self.operands)]
        placed = jax.device_put(arrays, [like.sharding for like in self.operands])
        assert_close(_numbers(self.lowered.compile()(*placed)), _numbers(reference(*arrays)))


def _values(like, seed):
    if np.issubdtype(like.dtype, np.integer):
        return np.random.default_rng(seed).integers(1000, size=like.shape, dtype=like.dtype)
    return random(*like.shape, dtype=like.dtype, seed=seed)


def _numbers(results):
    return [x for x in jax.tree.leaves(results) if x.dtype != jax.dtypes.float0]
