"""These tests lower for a TPU, and then compile for eight CPU devices, which stand in for it.

With `--libtpu`, as in `make test-tpu-compile`, they compile for a v5e:2x4 and run nothing.
"""

import ctypes
import os

import jax
import pytest
from jax.experimental import topologies

_NEEDED = ("JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_HOSTNAMES")

# With this in place of a Pallas kernel, a CPU can compile the program. It must never run it.
_NO_KERNEL = ctypes.CFUNCTYPE(None)(lambda: None)


@pytest.fixture(scope="session")
def tpus(request):
    if not request.config.getoption("libtpu"):
        stub = jax.ffi.pycapsule(_NO_KERNEL)
        jax.ffi.register_ffi_target("tpu_custom_call", stub, platform="cpu", api_version=0)
        return jax.devices("cpu")
    if missing := [name for name in _NEEDED if name not in os.environ]:
        pytest.exit(f"Without {missing}, libtpu looks for a server. Use make test-tpu-compile.", 1)
    return topologies.get_topology_desc("v5e:2x4", "tpu").devices
