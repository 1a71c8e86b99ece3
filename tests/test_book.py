"""The rules for a chapter that a program can check, and the source files that the book names."""

import ast
import json
import re

import pytest

from scripts.versions import ROOT

MESH_AXES = {"x", "y", "z"}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("book/*.md")), *sorted(ROOT.glob("book/*.ipynb"))]
ENGINE = ROOT / "book" / "the-engine-in-one-page.ipynb"
NOT_IN_THE_REPOSITORY = {".venv/", "dist/", "custom_partitioning.py"}  # the last is JAX's
each_chapter = pytest.mark.parametrize(
    "chapter", sorted(ROOT.glob("book/*.ipynb")), ids=lambda path: path.stem
)


def code_cells(chapter):
    """Each cell but the set-up: its index, its tags, its parsed code, and its outputs."""
    for index, cell in enumerate(json.loads(chapter.read_text())["cells"]):
        tags = cell["metadata"].get("tags", [])
        if cell["cell_type"] == "code" and "setup" not in tags:
            code = "".join(line for line in cell["source"] if not line.startswith("%"))
            yield index, tags, ast.parse(code), cell["outputs"]


def asserts(node):
    """Whether running the code asserts something. Defining a helper that asserts does not count."""
    if isinstance(node, ast.Assert) or getattr(node, "attr", "").startswith("assert_"):
        return True
    return not isinstance(node, ast.FunctionDef) and any(map(asserts, ast.iter_child_nodes(node)))


@each_chapter
def test_a_cell_that_asserts_shows_a_result_or_is_a_folded_check(chapter):
    silent = [
        index
        for index, tags, code, outputs in code_cells(chapter)
        if asserts(code) and not outputs and "check" not in tags
    ]
    assert not silent


@each_chapter
def test_no_variable_has_the_name_of_a_mesh_axis(chapter):
    def name(node):
        return node.id if isinstance(node, ast.Name) else getattr(node, "arg", None)

    clashes = {
        (index, name(node))
        for index, _, code, _ in code_cells(chapter)
        for node in ast.walk(code)
        if isinstance(node, ast.Name | ast.arg) and name(node).lower() in MESH_AXES
    }
    assert not clashes


def prose(page):
    if page.suffix == ".md":
        return page.read_text(encoding="utf-8")
    cells = json.loads(page.read_text(encoding="utf-8"))["cells"]
    return "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_each_file_and_folder_that_a_page_names_exists(page):
    """A page may leave out the leading folders of a path."""
    paths = [
        f"/{path.relative_to(ROOT).as_posix()}{'/' if path.is_dir() else ''}"
        for folder in ("src", "tests", "scripts", "benchmarks", "book", ".github")
        for path in (ROOT / folder, *(ROOT / folder).rglob("*"))
    ]
    named = set(re.findall(r"`([\w./-]+(?:\.py|\.h|\.cc|/))`", prose(page))) - NOT_IN_THE_REPOSITORY
    assert not {name for name in named if not any(path.endswith(f"/{name}") for path in paths)}


def defined_in(module):
    """The names of a module's own functions, classes and variables. Imports do not count."""
    targets = (t for node in module.body for t in getattr(node, "targets", [node]))
    return {getattr(target, "name", None) or getattr(target, "id", None) for target in targets}


ENGINE_TABLE = [
    (name, file)
    for names, file in re.findall(r"^\| (`.+?`) \| `(\S+\.py)` \|", prose(ENGINE), re.M)
    for name in re.findall(r"\w+", names)
]


def test_the_engine_chapter_defines_each_function_in_its_table():
    defined = set().union(*(defined_in(code) for _, _, code, _ in code_cells(ENGINE)))
    assert ENGINE_TABLE and {name for name, _ in ENGINE_TABLE} <= defined


@pytest.mark.parametrize(("name", "file"), ENGINE_TABLE)
def test_the_package_defines_each_function_where_the_engine_chapter_says(name, file):
    source = (ROOT / "src" / "shardwise" / "partitioning" / file).read_text(encoding="utf-8")
    assert name in defined_in(ast.parse(source))
