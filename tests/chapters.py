"""Takes code out of the chapters, so that a test can run it in ways that a chapter does not."""

import json

from scripts.versions import ROOT


def chapter(prefix):
    (path,) = ROOT.glob(f"book/{prefix}*.ipynb")
    return path


def cell_with(text, path):
    sources = ("".join(cell["source"]) for cell in json.loads(path.read_text())["cells"])
    (source,) = (source for source in sources if text in source)
    return source
