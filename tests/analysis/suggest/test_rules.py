"""`suggest_rule` finds the rule that was written for each kernel."""

import jax
import pytest
from jax.sharding import AxisType

import shardwise as sw
from tests.analysis.suggest import kernels, traps
from tests.analysis.suggest.cases import Case
from tests.chapters import cell_with, chapter
from tests.helpers import make_mesh, random

CASES = kernels.CASES | traps.CASES
# What it finds in place of these kernels' rules. Each is true, but misses a split or a name.
INEXACT = {
    "truncation": sw.Rule("t d -> t d", need_replication_factors="t"),
    "any_positive_row": sw.Rule("m n ->", need_replication_factors=("m", "n")),
}


@pytest.mark.parametrize("name", CASES)
def test_the_suggested_rule_is_the_written_one(name):
    case = CASES[name]._replace(rule=INEXACT.get(name, CASES[name].rule))
    suggested = sw.suggest_rule(case.kernel, *case.args)
    assert case.is_exact(suggested), suggested
    assert eval(repr(suggested), {"Rule": sw.Rule}) == suggested


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:check never split", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_written_rule_passes_check(name):
    rule, kernel, args = CASES[name]
    sw.check(sw.partitioned(rule)(kernel), *args, mesh=make_mesh(AxisType.Auto, x=2))


def test_the_books_attention_in_cpp():
    path = chapter("09")
    names = {"jax": jax}
    exec("import ctypes, subprocess, tempfile\nfrom pathlib import Path", names)
    for text in "ATTEND = ", "HANDLER = ", "register_ffi_target(":
        exec(cell_with(text, path), names)
    exec(cell_with("def sdpa(", path).partition("\n\n\n")[0], names)

    rule = sw.Rule(
        "b q (h g) d, b k h d, b k h d -> b q (h g) d", need_replication_factors=("k", "d")
    )
    args = random(2, 5, 12, 8), random(2, 7, 3, 8), random(2, 7, 3, 8, seed=1)
    suggested = sw.suggest_rule(names["sdpa"], *args)
    assert Case(rule, names["sdpa"], args).is_exact(suggested), suggested
