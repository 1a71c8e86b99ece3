"""The README's install lines as a reader types them, with no constraints on any version."""

import re
import zipfile

import nbformat
import pytest

from scripts.versions import ROOT, WHEEL
from tests.helpers import python_blocks


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_example_runs_from_a_clean_install(environment, repository, source, monkeypatch):
    environment.install(
        ROOT / "dist" / WHEEL if source == "wheel" else f"git+{repository.as_uri()}"
    )

    # With warnings as errors, the example fails if it has to do without the C++ kernel.
    monkeypatch.setenv("XDG_CACHE_HOME", str(environment.folder / "cache"))
    printed = environment.python("-W", "error", "-c", python_blocks(ROOT / "README.md")[0])
    assert "collective-permute" in printed
    assert len(list(environment.folder.glob("cache/shardwise/*.so"))) == 1


def test_the_wheel_is_marked_as_typed():
    with zipfile.ZipFile(ROOT / "dist" / WHEEL) as wheel:
        assert "shardwise/py.typed" in wheel.namelist()


def test_a_flax_chapter_runs_from_the_readmes_line(environment, repository):
    (package,) = set(re.findall(r'pip install "(\.\[.*?\])"', (ROOT / "README.md").read_text()))
    environment.install(package, cwd=repository)
    environment.python("-m", "pip", "check")
    chapter = nbformat.read(ROOT / "book" / "13-training-a-transformer.ipynb", as_version=4)
    assert any("from flax import nnx" in cell.source for cell in chapter.cells)
    environment.execute(chapter.cells)
