"""Makes the tests of the real cuDNN run wherever they can, and says so when they did not."""

import jax.numpy as jnp
import numpy as np
import pytest

from shardwise.ops.attention.kernels.cudnn import CudnnKernel
from tests.ops.attention.kernels import gpu

_USED_CUDNN = ("kernel", "cudnn")


@pytest.fixture
def real_cudnn(record_property):
    """Skips only for the hardware. Any other obstacle to cuDNN is an error."""
    if reason := gpu.why_no_cudnn():
        pytest.skip(reason)
    CudnnKernel.require(np.zeros((1, 1, 1, 8), jnp.bfloat16))
    record_property(*_USED_CUDNN)


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("platform") != "gpu":
        return
    passed, failed = (
        sum(
            _USED_CUDNN in report.user_properties for report in terminalreporter.getreports(outcome)
        )
        for outcome in ("passed", "failed")
    )
    if passed or failed:
        line = f"cuDNN was tested on {gpu.device().device_kind}: {passed} passed, {failed} failed."
    else:
        line = f"cuDNN was NOT tested: {gpu.why_no_cudnn() or 'none of its tests ran'}."
    terminalreporter.write_line(line, bold=True, yellow=not passed, red=bool(failed))
