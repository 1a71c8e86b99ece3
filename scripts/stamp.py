"""Writes the repository's address, from pyproject.toml, into the book's config and its chapters.

Each chapter gets a launch button under its title, and a set-up cell for Colab ahead of its code.
"""

import re
import sys
import tomllib
from pathlib import Path
from string import Template

import nbformat

from scripts.versions import NEWEST_JAX, OLDEST_JAX, ROOT

BRANCH = "main"
SETUP = """\
# @title Set-up for Colab. Elsewhere it installs nothing.
import subprocess
import sys
from importlib import metadata, util

REPOSITORY = "$address"

if "google.colab" in sys.modules:
    assert REPOSITORY, "Set REPOSITORY to the git URL of Shardwise."
    plugins = {"libtpu": "tpu", "jax_cuda12_plugin": "cuda12"}
    extra = next((plugins[p] for p in plugins if util.find_spec(p)), "")
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    pip.append(f"jax[{extra}]>=$oldest,<=$newest")
    pip.append(f"shardwise[notebook,flax] @ git+{REPOSITORY}")
    done = subprocess.run(pip, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in sys.modules.keys() & ["jax", "numpy"]:
        fresh = sys.modules[name].__version__ == metadata.version(name)
        assert fresh, "Restart the session, and run this cell again.\""""

# Folds the cell in Colab, in Jupyter and in the book.
SETUP_METADATA = {
    "tags": ["setup", "hide-cell"],
    "cellView": "form",
    "jupyter": {"source_hidden": True},
    "mystnb": {"code_prompt_show": "Show the set-up for Colab", "code_prompt_hide": "Hide it"},
}

_GITHUB = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?")
_TITLE_AND_BUTTON = re.compile(r"\A(# .*\n\n)(?:\[Open in Colab\].*\n\n)?")
_STAMPED_CONFIG = re.compile(r"(# `make stamp` writes the rest of this file\.\n).*", re.DOTALL)


def github_name(address: str) -> str | None:
    """`owner/name`, or None for no address. Colab opens notebooks only from GitHub."""
    if not address:
        return None
    if match := _GITHUB.fullmatch(address):
        return match[1]
    raise ValueError(
        f"The repository in pyproject.toml must be empty or https://github.com/OWNER/NAME, since "
        f"Colab opens notebooks only from GitHub, but it is {address!r}."
    )


def stamp_config(path: Path, name: str | None) -> None:
    # Left out, the address would default to that of Jupyter Book itself.
    settings = 'repository: { url: "" }\n'
    if name:
        settings = (
            f'repository: {{ url: "https://github.com/{name}", branch: {BRANCH} }}\n'
            'launch_buttons: { colab_url: "https://colab.research.google.com" }\n'
        )
    path.write_text(_STAMPED_CONFIG.sub(lambda match: match[1] + settings, path.read_text()))


def stamp_chapter(path: Path, name: str | None) -> None:
    chapter = nbformat.read(path, as_version=4)
    link, address = "welcome.ipynb#in-colab", ""
    if name:
        link = f"https://colab.research.google.com/github/{name}/blob/{BRANCH}/book/{path.name}"
        address = f"https://github.com/{name}"
    opening = chapter.cells[0]
    opening.source = _TITLE_AND_BUTTON.sub(rf"\1[Open in Colab]({link})\n\n", opening.source)

    if "setup" not in chapter.cells[1].metadata.get("tags", ()):
        chapter.cells.insert(1, nbformat.v4.new_code_cell())
    chapter.cells[1].source = Template(SETUP).substitute(
        address=address, oldest=OLDEST_JAX, newest=NEWEST_JAX
    )
    chapter.cells[1].metadata = nbformat.from_dict(SETUP_METADATA)
    nbformat.write(chapter, path)


def stamp(root: Path) -> None:
    project = tomllib.loads((root / "pyproject.toml").read_text())
    name = github_name(project["tool"]["shardwise"]["repository"])
    stamp_config(root / "_config.yml", name)
    for path in sorted((root / "book").glob("*.ipynb")):
        stamp_chapter(path, name)


if __name__ == "__main__":
    try:
        stamp(ROOT)
    except ValueError as error:
        sys.exit(str(error))
