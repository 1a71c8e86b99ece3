"""The GPU benchmark's own code, with a stand-in for cuDNN and for the clock."""

import os
import subprocess
import sys

import jax
import pytest

from benchmarks import attention_gpu, reporting
from shardwise.ops.attention.kernels import cudnn

CASE = attention_gpu.Case(batch=2, length=10, heads=6, key_heads=3, features=8, causal=True)


@pytest.fixture
def results(monkeypatch, tmp_path):
    def untimed(contenders, rounds):
        jax.block_until_ready([run() for run in contenders.values()])
        return {"Shardwise": 0.08, "JAX": 0.06, "JAX again": 0.05}

    monkeypatch.setattr(cudnn, "_capabilities", lambda: [9.0])
    monkeypatch.setattr(attention_gpu, "THEIRS", jax.nn.dot_product_attention)
    monkeypatch.setattr(attention_gpu, "CASES", [CASE])
    monkeypatch.setattr(attention_gpu, "interleaved", untimed)
    monkeypatch.setattr(reporting, "FOLDER", tmp_path)
    with jax.default_device(jax.devices("cpu")[0]):
        yield tmp_path
    jax.clear_caches()  # their traces hold the mocks


def test_it_saves_ratios_and_says_whether_cudnn_ran(results):
    attention_gpu.main()
    tables = {path.stem: path.read_text() for path in results.iterdir()}
    assert set(tables) == {"attention-gpu-forward", "attention-gpu-backward", "machine-gpu"}
    row = "| 2 | 10 causal | 6/3 × 8 | 0 of 2 | 4.000 | 0.750 | 1.200 |"
    assert row in tables["attention-gpu-backward"]


def test_it_saves_nothing_if_the_two_disagree(results, monkeypatch):
    def never_causal(*arrays, is_causal):
        return jax.nn.dot_product_attention(*arrays)

    monkeypatch.setattr(attention_gpu, "THEIRS", never_causal)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        attention_gpu.main()
    assert not list(results.iterdir())


def test_it_starts_with_only_jax_and_stops_without_a_gpu(request):
    script = (
        "import runpy, sys; sys.modules.update(matplotlib=None, torch=None); "
        "runpy.run_module('benchmarks.attention_gpu', run_name='__main__')"
    )
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=request.config.rootpath,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1 and "Nothing was measured" in run.stderr, run.stderr
