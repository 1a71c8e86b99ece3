"""A Sphinx extension that writes the data for the scripts in book/_static.

The data is written as JavaScript, since a page opened from disk may load a script but may not
fetch a file.
"""

import html
import json
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

ERRORS_PAGE = "book/errors"


def write_error_messages(app: Sphinx) -> None:
    """Each message that the Errors page quotes, with its entry, for search_errors.js."""
    messages = [
        {
            "text": quotation.astext(),
            "page": ERRORS_PAGE,
            "anchor": entry["ids"][0],
            # Sphinx's search page inserts these two as HTML.
            "title": html.escape(f"Errors > {entry[0].astext()}"),
            "description": html.escape(quotation.astext()),
        }
        for block in app.env.get_doctree(ERRORS_PAGE).findall(nodes.block_quote)
        for entry in [block.parent]
        for quotation in block.findall(nodes.literal)
    ]
    script = f"const ERROR_MESSAGES = {json.dumps(messages)};\n"
    Path(app.outdir, "_static", "error_messages.js").write_text(script)


def write_notebooks(app: Sphinx) -> None:
    """Beside each notebook that the site offers, a script that saves it, for download.js."""
    for path in Path(app.outdir, "_sources").rglob("*.ipynb"):
        name, text = json.dumps(path.name), json.dumps(path.read_text(encoding="utf-8"))
        path.with_suffix(".ipynb.js").write_text(f"saveNotebook({name}, {text});\n")


def write_data(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        write_error_messages(app)
        write_notebooks(app)


def extend_search_page(app: Sphinx, page: str, *_: object) -> None:
    if page == "search":
        app.add_js_file("error_messages.js")
        app.add_js_file("search_errors.js", loading_method="defer")  # after Sphinx's searchtools.js


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("html-page-context", extend_search_page)
    app.connect("build-finished", write_data)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
