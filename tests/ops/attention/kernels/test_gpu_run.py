"""`make test-gpu` cannot pass in silence without cuDNN. Each case is a run with a mock GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

RUN = """
import sys, types
import pytest
from shardwise import _compat
from shardwise.ops.attention.kernels import cudnn
from tests.ops.attention.kernels import gpu, stand_in

platform, capability, has_cudnn, test = sys.argv[1:]
gpu.device = lambda: types.SimpleNamespace(
    platform=platform, device_kind="Mock", compute_capability=capability
)
cudnn._capabilities = lambda: [float(capability)] if has_cudnn == "True" else []
_compat.cudnn_attention = stand_in.cudnn_attention
sys.exit(pytest.main(["--platform=gpu", "-q", "-p", "no:cacheprovider", test]))
"""
TEST = f"{Path(__file__).with_name('test_kernels.py')}::test_matches_dense_attention[cudnn-plain]"


@pytest.mark.full
@pytest.mark.parametrize(
    ("platform", "capability", "has_cudnn", "status", "said"),
    [
        ("gpu", "9.0", True, 0, "cuDNN was tested on Mock: 1 passed, 0 failed."),
        ("gpu", "10.0", False, 1, "cuDNN was NOT tested: none of its tests ran."),
        ("gpu", "7.5", True, 0, "cuDNN was NOT tested: Mock has compute capability 7.5"),
        ("gpu", "gfx942", False, 0, "cuDNN was NOT tested: Mock is not an NVIDIA GPU."),
        ("cpu", "", False, 0, "cuDNN was NOT tested: JAX has found no GPU."),
    ],
)
def test_what_a_run_says(platform, capability, has_cudnn, status, said, request, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-c", RUN, platform, capability, str(has_cudnn), TEST]
    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert (run.returncode, said in run.stdout) == (status, True), run.stdout + run.stderr
