"""Writes the repository's address, from pyproject.toml, into the book's config and its chapters.

Each chapter gets a launch button under its title, and a set-up cell for Colab ahead of its code.
Where one names the wheel, it gets the current version.
"""

import re
import sys
import tomllib
from pathlib import Path
from string import Template

import nbformat

from scripts.versions import BOOK_JAX, OLDEST_JAX, ROOT, WHEEL

BRANCH = "main"
SETUP = Template(Path(__file__).with_name("setup_cell.template").read_text().rstrip())

# Folds the cell in Colab, in Jupyter and in the book.
SETUP_METADATA = {
    "tags": ["setup", "hide-cell"],
    "cellView": "form",
    "jupyter": {"source_hidden": True},
    "mystnb": {"code_prompt_show": "Show the set-up for Colab", "code_prompt_hide": "Hide it"},
}

_GITHUB = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?")
_TITLE_AND_BUTTON = re.compile(r"\A(# .*\n\n)(?:\[Open in Colab\].*\n\n)?")
_WHEEL = re.compile(r"shardwise-[\w.]+-py3-none-any\.whl")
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


def setup_cell(address: str) -> str:
    return SETUP.substitute(address=address, oldest=OLDEST_JAX, newest=BOOK_JAX, wheel=WHEEL)


def stamp_chapter(path: Path, name: str | None) -> None:
    chapter = nbformat.read(path, as_version=4)
    link, address = "welcome.ipynb#in-colab", ""
    if name:
        link = f"https://colab.research.google.com/github/{name}/blob/{BRANCH}/book/{path.name}"
        address = f"https://github.com/{name}"
    opening = chapter.cells[0]
    opening.source = _TITLE_AND_BUTTON.sub(rf"\1[Open in Colab]({link})\n\n", opening.source)
    for cell in chapter.cells:
        cell.source = _WHEEL.sub(WHEEL, cell.source)

    if "setup" not in chapter.cells[1].metadata.get("tags", ()):
        chapter.cells.insert(1, nbformat.v4.new_code_cell())
    chapter.cells[1].source = setup_cell(address)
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
