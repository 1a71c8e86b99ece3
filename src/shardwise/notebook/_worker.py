"""The process behind `%%python_older_jax`: reads a cell from each line, and answers with a line.

It runs as a script, in an environment that may hold little more than JAX.
"""

import ast
import base64
import contextlib
import importlib.util
import io
import json
import linecache
import os
import sys
import traceback
from pathlib import Path
from typing import Any

FORMATS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
}

outputs: list[dict[str, Any]] = []


class Stream(io.StringIO):
    """Keeps what a cell prints in order with what it displays."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.stream = name

    def write(self, text: str) -> int:
        outputs.append({"stream": self.stream, "text": text})
        return len(text)


def display(*values: object) -> None:
    for value in values:
        data = {"text/plain": repr(value)}
        if not isinstance(value, type):
            data |= {t: getattr(value, m)() for t, m in FORMATS.items() if hasattr(value, m)}
            if hasattr(value, "_repr_mimebundle_"):
                data |= value._repr_mimebundle_(include=None, exclude=None)
        outputs.append({"data": {t: as_text(d) for t, d in data.items() if d is not None}})


def as_text(data: str | bytes) -> str:
    return base64.b64encode(data).decode() if isinstance(data, bytes) else data


def run(source: str, name: str, namespace: dict[str, Any]) -> None:
    """Runs a cell and, as a notebook does, displays the value of its last line."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = ast.parse(source, name)
    last = module.body[-1] if module.body else None
    if isinstance(last, ast.Expr) and not source.rstrip().endswith(";"):
        module.body.pop()
    exec(compile(module, name, "exec"), namespace)
    if isinstance(last, ast.Expr) and last not in module.body:
        value = eval(compile(ast.Expression(last.value), name, "eval"), namespace)
        if value is not None:
            display(value)


def import_shardwise() -> None:
    # By its file, since the directory above it may be a site-packages that holds the newer JAX.
    init = Path(__file__).resolve().parent.parent / "__init__.py"
    spec = importlib.util.spec_from_file_location("shardwise", init)
    assert spec is not None and spec.loader is not None
    sys.modules["shardwise"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def main() -> None:
    # Cells get neither pipe, so that nothing they read or write can be taken for a message.
    cells, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # aborts are expected here
    import_shardwise()

    namespace = {"__name__": "__main__", "display": display}
    for number, line in enumerate(cells):
        outputs.clear()
        error = None
        with (
            contextlib.redirect_stdout(Stream("stdout")),
            contextlib.redirect_stderr(Stream("stderr")),
        ):
            try:
                run(json.loads(line), f"<cell {number}>", namespace)
            except Exception:  # a cell may raise anything
                error = traceback.format_exc()
        print(json.dumps({"outputs": outputs, "error": error}), file=replies, flush=True)


if __name__ == "__main__":
    main()
