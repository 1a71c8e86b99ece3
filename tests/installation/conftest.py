"""These tests make environments and download packages into them: `make test-install`."""

import json
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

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
    """A new virtual environment, with a working directory and a Jupyter kernel of its own."""

    def __init__(self, path):
        run(sys.executable, "-m", "venv", path / "venv")
        self.executable, self.folder = str(path / "venv" / "bin" / "python"), path / "work"
        self.folder.mkdir()
        kernel = path / "kernels" / "bare"
        kernel.mkdir(parents=True)
        command = [self.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        (kernel / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "bare"}))

    def python(self, *arguments):
        return run(self.executable, *arguments, cwd=self.folder)

    def install(self, *packages, cwd=None):
        run(self.executable, "-m", "pip", "install", "--quiet", *packages, cwd=cwd)

    def installed(self):
        listed = json.loads(self.python("-m", "pip", "list", "--format=json"))
        return {package["name"].lower(): package["version"] for package in listed}

    def execute(self, cells):
        """Runs cells in a new kernel, as "Run all" does."""
        notebook = nbformat.v4.new_notebook(cells=cells)
        resources = {"metadata": {"path": self.folder}}
        NotebookClient(notebook, kernel_name="bare", resources=resources).execute()


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("PIP_COMPILE", "0")  # most modules are never imported
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")
