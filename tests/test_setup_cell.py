"""What the set-up cell makes of a reader's files. pip is a mock here, and real in installation/."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from urllib.request import url2pathname
from zipfile import ZipFile

import jax
import pytest

from scripts.stamp import setup_cell
from tests import colab

NAME = "shardwise-0.3.1-py3-none-any.whl"


def wheel(path, project="shardwise"):
    with ZipFile(path, "w") as archive:
        archive.writestr(f"{project}/__init__.py", f"# {path}")
        archive.writestr(f"{project}-0.3.1.dist-info/WHEEL", "")
    return path


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the cell in an empty folder, and returns the requirements that it gave to pip."""
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delitem(sys.modules, "shardwise")

    def run(*dialogs, address="", plugins=(), pip_error=""):
        commands = []

        def pip(command, **_):
            commands.append(command)
            return SimpleNamespace(returncode=int(bool(pip_error)), stderr=pip_error)

        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "google.colab", colab.module(*dialogs))
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.util, "find_spec", lambda name: name in plugins)
            exec(setup_cell(address), {})
        return commands and commands[-1][commands[-1].index("install") + 1 :]

    return run


def assert_installs(requirements, original):
    given = Path(url2pathname(requirements[0].removeprefix("shardwise[notebook,flax] @ file://")))
    assert given.name == NAME
    assert given.read_bytes() == original.read_bytes()


@pytest.mark.parametrize("name", [NAME, NAME.replace(".whl", " (1).whl"), f"{NAME}.zip", "sw"])
def test_a_wheel_under_any_name_is_asked_for_once(run, tmp_path, name):
    chosen = wheel(tmp_path / name)
    assert_installs(run([chosen]), chosen)
    assert_installs(run(), chosen)


def test_the_newest_wheel_beside_the_notebook_is_taken(run):
    wheels = [wheel(Path(name)) for name in ("a.whl", "b.whl", "c.whl")]
    for path, time in zip(wheels, (1000, 3000, 2000), strict=True):
        os.utime(path, (time, time))
    wheel(Path("flax.whl"), "flax")
    Path("sample_data").mkdir()
    assert_installs(run(), wheels[1])


def test_a_cancelled_upload_names_the_cure(run):
    with pytest.raises(AssertionError, match=r"got nothing\. Download it from the book's Welcome"):
        run([])


@pytest.mark.parametrize("mistake", ["notebook", "other wheel", "half a wheel"])
def test_a_wrong_file_is_named_and_does_not_spoil_the_next_try(run, tmp_path, mistake):
    (tmp_path / "wrong").mkdir()
    right, wrong = wheel(tmp_path / NAME), wheel(tmp_path / "wrong" / NAME, "flax")
    if mistake != "other wheel":
        wrong.write_bytes(b"{}" if mistake == "notebook" else right.read_bytes()[:-40])
    with pytest.raises(AssertionError, match=f"needs the wheel of Shardwise, and got {NAME}"):
        run([wrong])
    assert_installs(run([right]), right)


def test_an_address_needs_no_upload(run):
    requirements = run(address="https://example.invalid/book")
    assert requirements[0] == "shardwise[notebook,flax] @ git+https://example.invalid/book"
    assert f"numpy=={version('numpy')}" in requirements


@pytest.mark.parametrize(
    ("plugins", "extra"),
    [
        ([], ""),
        (["jax_cuda12_plugin"], "cuda12"),
        (["libtpu"], "tpu"),
        (["jax_cuda12_plugin", "libtpu"], "tpu"),
    ],
)
def test_the_runtimes_plugin_is_upgraded_with_jax(run, plugins, extra):
    wheel(Path(NAME))
    assert run(plugins=plugins)[1].startswith(f"jax[{extra}]>=")


def test_a_second_run_in_a_session_installs_nothing(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "shardwise", SimpleNamespace())
        assert run() == []


def test_pips_own_error_is_shown(run):
    wheel(Path(NAME))
    with pytest.raises(AssertionError, match="pip failed:\nNo space left"):
        run(pip_error="No space left")


def test_a_stale_jax_asks_for_a_restart(run, monkeypatch):
    wheel(Path(NAME))
    monkeypatch.setattr(jax, "__version__", "0.7.2")
    with pytest.raises(AssertionError, match=r"jax 0\.7\.2 was imported.*Restart session"):
        run()
