"""Executes the chapters reproducibly, and tells nbval how strictly to compare them."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from scripts.versions import BOOK_JAX

METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}

FOLDED_TAGS = {"solution", "check", "helper"}


def folded(tag: str) -> dict[str, object]:
    """The metadata that folds a cell in Colab, in Jupyter and in the book."""
    return {
        "cellView": "form",
        "jupyter": {"source_hidden": True, "outputs_hidden": True},
        "mystnb": {"code_prompt_show": f"Show the {tag}", "code_prompt_hide": f"Hide the {tag}"},
    }


def execute(path: Path) -> None:
    """Runs a chapter in place, keeping nothing that would differ between two runs."""
    chapter = nbformat.read(path, as_version=4)
    NotebookClient(
        chapter,
        kernel_name="python3",
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    ).execute()
    chapter.metadata = nbformat.from_dict(METADATA)
    chapter.nbformat_minor = 5
    for index, cell in enumerate(chapter.cells):
        cell.id = f"cell-{index}"
        for tag in FOLDED_TAGS.intersection(cell.metadata.get("tags", ())):
            cell.metadata.update(folded(tag))
    nbformat.write(chapter, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("execute").add_argument("chapters", nargs="+", type=Path)
    commands.add_parser("nbval-flag")
    arguments = parser.parse_args()

    outputs_comparable = version("jax") == BOOK_JAX
    if arguments.command == "nbval-flag":
        print("--nbval" if outputs_comparable else "--nbval-lax")
        return
    if not outputs_comparable:
        sys.exit(
            f"The stored outputs come from JAX {BOOK_JAX}, but this environment has "
            f"{version('jax')}. Use Python 3.12 or later, and leave JAX= out: "
            "make notebooks PYTHON=python3.12"
        )
    for path in arguments.chapters:
        print(f"Executing {path}", flush=True)
        execute(path)


if __name__ == "__main__":
    main()
