"""The scripts in chapter 14's prose, which need a compiler that the chapter does not have."""

import json

from scripts.versions import ROOT
from tests.helpers import python_blocks

CHAPTER = ROOT / "book" / "14-tpus-gpus-and-many-hosts.ipynb"
FFT_FOR_TPU, MATMUL_FOR_CHIPS = python_blocks(CHAPTER)


def cell_with(text, chapter=CHAPTER):
    sources = ("".join(cell["source"]) for cell in json.loads(chapter.read_text())["cells"])
    (source,) = (source for source in sources if text in source)
    return source


def compile_the_matmul(chips):
    """Follows the chapter's steps for chapter 3's op, and returns the report."""
    namespace = {"chips": chips}
    imports = cell_with("import custom_partitioning").splitlines()
    needed = [line for line in imports if line.startswith(("import jax", "from jax", "import sh"))]
    exec("\n".join([*needed, cell_with("def layer("), MATMUL_FOR_CHIPS]), namespace)
    return namespace["report"]
