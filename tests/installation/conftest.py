"""These tests make environments and download packages into them: `make test-install`."""

import os
import shutil
import subprocess
import sys

import pytest

from scripts.versions import ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository that holds the package as it is now, committed or not."""
    path = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, path)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run("git", *command, cwd=path)
    return path


class Environment:
    """A new virtual environment, with a working directory and a kernel cache of its own."""

    def __init__(self, path):
        run(sys.executable, "-m", "venv", path / "venv")
        self.path, self.executable = path, str(path / "venv" / "bin" / "python")
        self.variables = os.environ | {"XDG_CACHE_HOME": str(path / "cache")}
        self.variables.pop("PYTHONPATH", None)

    def install(self, *packages):
        run(self.executable, "-m", "pip", "install", "--quiet", *packages)

    def python(self, *arguments):
        return run(self.executable, *arguments, cwd=self.path, env=self.variables)


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")
