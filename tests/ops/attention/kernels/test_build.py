"""The compile-and-cache step, on a source that compiles in an instant."""

import concurrent.futures
import os
import platform
import shlex
import subprocess
import sys

import jaxlib.version
import pytest

from shardwise.ops.attention.kernels import build

ANSWER = 'extern "C" __attribute__((visibility("default"))) int answer() { return %s; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "shardwise"


@pytest.fixture
def sources(tmp_path, cache):
    (tmp_path / "a source").mkdir()
    (tmp_path / "a source" / "answer.cc").write_text(ANSWER % 42)
    return tmp_path / "a source"


@pytest.fixture
def compiles(monkeypatch):
    """The commands that have compiled a library so far."""
    commands, run = [], build._run

    def recording(command):
        commands.extend([command] * ("-shared" in command))
        return run(command)

    monkeypatch.setattr(build, "_run", recording)
    return commands


def test_compiles_once_for_each_source_jaxlib_and_processor(sources, compiles, monkeypatch):
    assert build.load(sources).answer() == build.load(sources).answer() == 42
    assert len(compiles) == 1

    (sources / "answer.cc").write_text(ANSWER % 43)
    assert build.load(sources).answer() == 43

    monkeypatch.setattr(jaxlib.version, "__version__", "99")
    build.load(sources)
    assert len(compiles) == 3

    # On another processor, the same command finds other instruction sets.
    run = build._run
    monkeypatch.setattr(build, "_run", lambda command: run([*command, "-D__NEW_VECTORS__"]))
    build.load(sources)
    assert len(compiles) == 4


def test_a_damaged_library_is_never_loaded(sources, cache, compiles):
    build.load(sources)
    (library,) = cache.iterdir()
    whole = library.read_bytes()
    library.unlink()  # this process has the old file mapped
    library.write_bytes(whole[: len(whole) // 2])
    assert build.load(sources).answer() == 42
    assert len(compiles) == 2
    assert whole in [path.read_bytes() for path in cache.iterdir()]


def test_a_cache_that_cannot_be_written(sources, cache):
    cache.parent.write_text("a file, which stops even root from making the directory")
    assert build.load(sources).answer() == 42


def test_several_build_at_once(sources, cache):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert [lib.answer() for lib in threads.map(build.load, [sources] * 4)] == [42] * 4
    assert {path.suffix for path in cache.iterdir()} == {".so"}


def test_a_process_killed_while_it_writes_leaves_nothing_in_the_way(sources, cache, tmp_path):
    script = f"""
import os, pathlib, runpy
def die_halfway(path, data):
    with path.open("wb") as file:
        file.write(data[:100])
    os._exit(9)
pathlib.Path.write_bytes = die_halfway
runpy.run_path({build.__file__!r})["load"](pathlib.Path({str(sources)!r}))
"""
    killed = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": tmp_path})
    assert killed.returncode == 9
    assert [path.suffix for path in cache.iterdir()] == [".partial"]
    assert build.load(sources).answer() == 42


@pytest.mark.parametrize(
    ("machine", "is_x86"),
    [
        *[(name, True) for name in ("x86_64", "X86_64", "amd64", "AMD64")],
        *[(name, False) for name in ("aarch64", "arm64", "ARM64", "ppc64le", "")],
    ],
)
def test_x86_gets_its_vectors_however_the_system_spells_it(machine, is_x86, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert build._architecture(["c++"]) == ["-march=native"] * is_x86


@pytest.mark.parametrize("system", ["win32", "cygwin", "msys"])
def test_windows_gets_no_avx_which_its_gcc_misaligns(system, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "AMD64")
    monkeypatch.setattr(sys, "platform", system)
    assert build._architecture(["g++"]) == []


def test_the_architecture_in_cxx_is_the_only_one(sources, compiles, monkeypatch):
    chosen = "-march=armv8-a" if platform.machine() in ("aarch64", "arm64") else "-march=x86-64"
    monkeypatch.setenv("CXX", shlex.join([*build._compiler(), chosen]))
    assert build.load(sources).answer() == 42
    assert [word for word in compiles[0] if word.startswith("-march")] == [chosen]


def test_cxx_may_hold_flags(sources, monkeypatch):
    (sources / "answer.cc").write_text(ANSWER % "GIVEN")
    monkeypatch.setenv("CXX", shlex.join([*build._compiler(), "-DGIVEN=7"]))
    assert build.load(sources).answer() == 7


def test_each_failure_says_why(sources, monkeypatch):
    (sources / "answer.cc").write_text(ANSWER % "undeclared_name")
    with pytest.raises(build.BuildError, match="undeclared_name"):
        build.load(sources)

    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match="CXX names the compiler 'no-such-compiler'"):
        build.load(sources)

    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(sources))
    with pytest.raises(build.BuildError, match=r"no C\+\+ compiler"):
        build.load(sources)
