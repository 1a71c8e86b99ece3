"""Runs the code of book/cheat-sheet.md, and measures its table of collectives."""

import json
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from scripts.versions import ROOT
from tests.helpers import kinds, make_mesh, put, python_blocks, random

PAGE = ROOT / "book" / "cheat-sheet.md"
MISMATCH = r"^\| (.+) \| `(P\(.*\))` \| (.+) \| (.+) \|$"
RECIPE = r"^\| \[.+\]\(recipes\.ipynb#(.+?)\) \| (.+?) \|"
SUM = sw.Rule("k m n -> m n", reduction_factors="k")


@pytest.mark.parametrize("name", ["raw", "op"])
def test_the_templates_are_right_and_send_nothing_for_split_rows(name):
    names, mesh = {}, make_mesh(AxisType.Auto, x=4)
    exec("\n".join(python_blocks(PAGE)), names)
    x, w = random(8, 6), random(6)
    sw.check(names[name], x, w, mesh=mesh, reference=names["kernel"])
    assert kinds(names[name], put(x, mesh, P("x")), w) == []


def test_each_mismatch_costs_what_the_table_says():
    rows, mesh = re.findall(MISMATCH, PAGE.read_text(), re.M), make_mesh(AxisType.Auto, x=2, y=2)
    assert len(rows) == 6
    for before, after, kind, formula in rows:
        wanted = NamedSharding(mesh, eval(after))
        if before.startswith("partial sums"):
            x, op = put(random(2, 8, 12), mesh, P("x")), sw.partitioned(SUM)(lambda x: x.sum(0))
            report = sw.explain(lambda x: op(x, out_sharding=wanted), x)  # noqa: B023
        else:
            x = put(random(8, 12), mesh, eval(before.strip("`")))
            report = sw.explain(jax.jit(lambda x: x, out_shardings=wanted), x)
        product = re.sub(r"(?<=[2B])(?=[B(])", "*", formula.strip("$"))
        assert report.bytes == eval(product, {"B": x.addressable_data(0).nbytes, "g": 2})
        assert report.kinds == ([] if kind == "a slice" else [kind])


def test_each_recipe_has_a_line_with_the_rules_that_its_section_runs():
    code, section = {}, None
    for cell in json.loads((ROOT / "book" / "recipes.ipynb").read_text())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code":
            code[section] = code.get(section, "") + source
        elif headings := re.findall(r"^## (.+)", source, re.M):
            section = "-".join(re.findall(r"\w+", headings[-1].lower()))
    lines = dict(re.findall(RECIPE, PAGE.read_text(), re.M))
    assert lines.keys() == code.keys() - {None, "exercises"}
    for section, line in lines.items():
        rules = [quoted for quoted in re.findall(r"`(.+?)`", line) if "->" in quoted]
        assert all(f'"{rule}"' in code[section] for rule in rules)
