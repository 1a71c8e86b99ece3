"""Compiles the C++ kernels for this processor and this jaxlib, and keeps the result.

`CXX` names the compiler, and the library is kept in `$XDG_CACHE_HOME/shardwise`, by default
`~/.cache/shardwise`. Deleting that directory is always safe.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import jax
import jaxlib.version

SOURCES = Path(__file__).parent / "cpp"

# No -ffast-math: the kernels rely on infinities. NEON needs no flag, as every aarch64 has it.
_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-strict-aliasing", "-fvisibility=hidden"]
_FLAGS += ["-fPIC", "-pthread"]


class BuildError(RuntimeError):
    """The library could not be compiled or loaded. The message says why."""


def load(sources: Path = SOURCES) -> ctypes.CDLL:
    """The library built from `sources`: the cached one if it is intact, or else a new one."""
    try:
        compiler = _compiler()
        command = [*compiler, *_FLAGS, *_architecture(compiler)]
        key = _key(command, sources)
        return _load_cached(key) or _compile_and_load(command, sources, key)
    except (OSError, ValueError) as error:
        raise BuildError(str(error)) from error


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(named[0]):
            raise BuildError(f"CXX names the compiler {named[0]!r}, which was not found")
        return named
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler (c++, g++ or clang++) is on the PATH")


def _architecture(compiler: list[str]) -> list[str]:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")  # the BSDs say amd64
    is_chosen = any(word.startswith("-march=") for word in compiler)
    # On Windows, GCC misaligns AVX values on the stack (GCC bug 54412).
    is_windows = sys.platform in ("win32", "cygwin", "msys")
    return ["-march=native"] if is_x86 and not is_chosen and not is_windows else []


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[:1000]
        raise BuildError(f"{command[0]} failed with status {done.returncode}: {said}")
    return done.stdout


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _key(command: list[str], sources: Path) -> str:
    # The compiler's own macros give its version, and each instruction set that it finds here.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    texts = [path.read_bytes() for path in sorted(sources.iterdir())]
    return _digest(repr((command, macros, texts, jaxlib.version.__version__)).encode())


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "shardwise"


def _name(key: str, library: bytes) -> str:
    # Loading a damaged library can crash the process, so its name carries its checksum.
    return f"{key}-{_digest(library)}.so"


def _load_cached(key: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        for path in _cache().glob(f"{key}-*.so"):
            if path.name == _name(key, path.read_bytes()):
                return ctypes.CDLL(str(path))
    return None


def _compile_and_load(command: list[str], sources: Path, key: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="shardwise-", ignore_cleanup_errors=True) as directory:
        built = Path(directory) / "kernels.so"
        files = [str(path) for path in sources.glob("*.cc")]
        _run([*command, "-shared", "-isystem", jax.ffi.include_dir(), *files, "-o", str(built)])
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            _store(key, built.read_bytes())
        return _load_cached(key) or ctypes.CDLL(str(built))


def _store(key: str, library: bytes) -> None:
    """Writes to the cache by an atomic rename, with no lock for a killed process to leave held."""
    _cache().mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = _cache() / f"{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(library)
        partial.replace(_cache() / _name(key, library))
    finally:
        partial.unlink(missing_ok=True)
