"""The set-up cell as Colab meets it: an old JAX, an old IPython, and no checkout."""

import json
import os

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from scripts.versions import NEWEST_JAX, OLDEST_JAX, ROOT

COLAB_PACKAGES = ["jax==0.7.2", "ipython==7.34.0", "ipykernel==6.17.1"]
BE_COLAB = "import google.colab"
# Between them, these need the older JAX, a C++ compiler, Matplotlib and Flax.
CHAPTERS = os.environ.get("SHARDWISE_COLAB_CHAPTERS", "04 09 13").split()


@pytest.fixture
def execute(environment, monkeypatch):
    """Runs the first cells of a chapter, or all, in a kernel of the bare environment."""
    environment.install(*COLAB_PACKAGES)
    stand_in = environment.path / "google" / "colab"  # which JAX imports from
    stand_in.mkdir(parents=True)
    (stand_in / "__init__.py").write_text("output = None")
    kernel = environment.path / "kernels" / "bare"
    kernel.mkdir(parents=True)
    command = [environment.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "bare"}))
    monkeypatch.setenv("JUPYTER_PATH", str(environment.path))
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def execute(prefix, address, before=BE_COLAB, cells=None):
        (path,) = ROOT.glob(f"book/{prefix}*.ipynb")
        chapter = nbformat.read(path, as_version=4)
        lines = chapter.cells[1].source.splitlines()
        chapter.cells[1].source = "\n".join(
            f"REPOSITORY = {address!r}" if line.startswith("REPOSITORY =") else line
            for line in lines
        )
        chapter.cells = [nbformat.v4.new_code_cell(before), *chapter.cells[:cells]]
        resources = {"metadata": {"path": environment.path}}
        NotebookClient(chapter, kernel_name="bare", resources=resources).execute()

    return execute


def test_the_set_up_cell_prepares_colab_and_nothing_else(execute, environment, repository):
    def installed():
        listed = json.loads(environment.python("-m", "pip", "list", "--format=json"))
        return {package["name"].lower(): package["version"] for package in listed}

    bare = installed()
    execute("welcome", repository.as_uri(), before="", cells=2)
    with pytest.raises(CellExecutionError, match=r"AssertionError.*: Set REPOSITORY"):
        execute("welcome", "", cells=2)
    assert installed() == bare

    execute("welcome", repository.as_uri())
    assert installed()["jax"] in (OLDEST_JAX, NEWEST_JAX)
    assert installed()["ipython"] == "7.34.0"
    for prefix in CHAPTERS:
        execute(prefix, repository.as_uri())


def test_a_session_that_has_imported_the_old_jax_is_told_to_restart(execute, repository):
    with pytest.raises(CellExecutionError, match=r"AssertionError.*: Restart the session"):
        execute("welcome", repository.as_uri(), before=f"{BE_COLAB}; import jax", cells=2)
