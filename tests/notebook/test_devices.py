import os
import subprocess
import sys

import jax
import matplotlib
import pytest

from shardwise import notebook

SETTINGS = ("jax_platforms", "jax_default_device", "jax_default_matmul_precision")


@pytest.fixture(autouse=True)
def started_jax_whose_settings_are_restored():
    jax.devices()
    before = {name: jax.config.values[name] for name in SETTINGS}
    with matplotlib.rc_context():
        yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def attach(monkeypatch):
    """Makes JAX report some accelerators."""

    def attach(count):
        real, chips = jax.devices, [f"chip {index}" for index in range(count)]
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax, "device_count", lambda: count)
        monkeypatch.setattr(
            jax, "devices", lambda backend=None: real(backend) if backend else chips
        )
        return chips

    return attach


@pytest.mark.parametrize(
    ("name", "platforms"), [("simulate_devices", "cuda"), ("use_devices", "cpu")]
)
def test_in_a_fresh_process_twice_and_in_silence(name, platforms):
    code = (
        "import jax; from shardwise import notebook\n"
        f"assert notebook.{name}(6) == notebook.{name}(6) == jax.devices('cpu')\n"
        "assert len(jax.devices('cpu')) == 6"
    )
    environment = os.environ | {"JAX_PLATFORMS": platforms}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")


@pytest.mark.parametrize("set_up", [notebook.simulate_devices, notebook.use_devices])
def test_once_jax_has_started(set_up):
    assert set_up(4) == jax.devices("cpu")[:4]
    assert matplotlib.rcParams["figure.facecolor"] == "none"
    with pytest.raises(RuntimeError, match=r"8 of the 16 CPU devices.*Restart"):
        set_up(16)
    with pytest.raises(ValueError, match="at least 1"):
        set_up(0)


def test_simulating_is_too_late_on_an_accelerator(attach):
    attach(1)
    with pytest.raises(RuntimeError, match="on the gpu platform"):
        notebook.simulate_devices(8)


def test_enough_accelerators_are_used(attach):
    chips = attach(16)
    assert notebook.use_devices(8) == chips[:8]
    assert jax.config.values["jax_default_matmul_precision"] == "highest"


def test_a_lone_accelerator_is_left_alone(attach):
    attach(1)
    jax.config.update("jax_platforms", "cuda")
    assert notebook.use_devices(8) == jax.devices("cpu")
    assert jax.config.values["jax_platforms"] == "cuda,cpu"
    assert jax.config.values["jax_default_device"] == jax.devices("cpu")[0]
