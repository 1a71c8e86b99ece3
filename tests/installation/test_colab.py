"""A reader's way from the rendered site to "Run all", with Colab's packages and no checkout.

What can go wrong with the upload is in `tests/test_setup_cell.py`, which needs no pip.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

from scripts.stamp import setup_cell
from scripts.versions import ROOT, WHEEL

PAGES = ROOT / "_build" / "html" / "book"
COLABS_JAX = "0.11.2"  # the newest that accepts Colab's NumPy
# Between them, these need the older JAX, a C++ compiler, Matplotlib and Flax.
CHAPTERS = os.environ.get("SHARDWISE_COLAB_CHAPTERS", "04 09 13").split()


def download(chapter, suffix):
    """The file with this suffix that a chapter's page offers."""
    (page,) = PAGES.glob(f"{chapter}*.html")
    (link,) = set(re.findall(rf'href="(\.\./[^"]*\.{suffix})"', page.read_text()))
    return PAGES / link


@pytest.fixture
def colab(environment):
    packages = Path(__file__).with_name("colab-packages.txt")
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", environment.executable]
    subprocess.run([*uv, "--quiet", "--requirement", packages], check=True)
    shutil.copy(ROOT / "tests" / "colab.py", environment.folder / "stand_in.py")
    return environment


def cells_of(chapter, *dialogs, address=""):
    """A chapter as downloaded, behind a cell that plays Colab. The set-up cell is the third."""
    cells = nbformat.read(download(chapter, "ipynb"), as_version=4).cells
    # Leaves the cell as it is in a copy of the book with this address.
    cells[1].source = setup_cell(address)
    dialogs = [list(map(str, paths)) for paths in dialogs]
    return [nbformat.v4.new_code_cell(f"import stand_in; stand_in.start(*{dialogs})"), *cells]


def assert_prepared(colab, before):
    after = colab.installed()
    assert after["jax"] == after["jaxlib"] == COLABS_JAX
    for imported in ("numpy", "matplotlib", "ipython", "ipykernel"):
        assert after[imported] == before[imported]


def test_run_all_with_an_uploaded_wheel(colab, tmp_path):
    before = colab.installed()
    colab.execute(cells_of("welcome")[1:3])  # outside Colab
    with pytest.raises(CellExecutionError, match=r"AssertionError.*needs the wheel.*got nothing"):
        colab.execute(cells_of("welcome", []))
    assert colab.installed() == before

    wheel = download("welcome", "whl")
    assert wheel.name == WHEEL
    downloaded_twice = shutil.copy(wheel, tmp_path / f"{wheel.stem} (1).whl")
    cells = cells_of("welcome", [downloaded_twice])
    colab.execute([*cells, nbformat.v4.new_code_cell(cells[2].source)])
    assert_prepared(colab, before)

    for chapter in CHAPTERS:  # these find the wheel beside them
        colab.execute(cells_of(chapter))


def test_run_all_with_an_address(colab, repository):
    before = colab.installed()
    colab.execute(cells_of("12", address=repository.as_uri()))  # a chapter with Flax
    assert_prepared(colab, before)


def test_a_session_that_has_imported_the_old_jax_works_after_one_restart(colab):
    shutil.copy(download("welcome", "whl"), colab.folder)
    cells = cells_of("welcome")
    with pytest.raises(CellExecutionError, match=r"AssertionError.*jax 0\.7\.2 was imported"):
        colab.execute([cells[0], nbformat.v4.new_code_cell("import jax"), *cells[1:]])
    colab.execute(cells)
