"""The rules for a chapter in book/contributing.md that a program can check."""

import ast
import json

import pytest

from scripts.versions import ROOT

MESH_AXES = {"x", "y", "z"}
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
