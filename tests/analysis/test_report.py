import linecache

import jax

import shardwise as sw
from shardwise.analysis.explain.source import users_line
from shardwise.analysis.report import Collective

REPORT = sw.Report(
    [
        Collective("all-gather", ("x", "y"), 1200, 3, "f.py:2: y = a < b", "inserted by XLA"),
        Collective("all-reduce", None, None, None, None, "cannot tell"),
    ]
)


def test_the_table_in_a_terminal():
    assert str(REPORT).splitlines() == [
        "collective  axes  bytes  count",
        "all-gather  x, y  1,200      3",
        "    inserted by XLA",
        "    > f.py:2: y = a < b",
        "all-reduce  ?         ?      ?",
        "    cannot tell",
        "2 collectives: each device sends 3,600 bytes, as far as is known.",
    ]
    assert str(sw.Report([])) == "No collectives."


def test_neighbours_with_one_cause_share_its_note():
    report = sw.Report([REPORT.collectives[0]] * 2 + REPORT.collectives[::-1])
    for shown in (str(report), report._repr_html_()):
        assert (shown.count("all-gather"), shown.count("inserted by XLA")) == (3, 2)


def test_the_table_in_a_notebook_escapes_code():
    html = REPORT._repr_html_()
    assert "y = a &lt; b" in html
    assert "1,200" in html


def test_a_notebook_cell_shows_as_its_code_alone(monkeypatch):
    cell = "ipykernel_4321/987654.py"
    monkeypatch.setitem(linecache.cache, cell, (0, None, ["def f(x):\n", "    g(x)\n"], cell))
    assert users_line([(cell, 2)]) == "g(x)"


def test_the_users_line_is_outside_libraries_where_possible():
    ours = [(sw.__file__, 1), (jax.__file__, 1)]
    library, user = ("/env/dist-packages/flax/linear.py", 7), ("/home/model.py", 3)
    assert users_line([*ours, library, user]) == "model.py:3"
    assert users_line([*ours, library]) == "linear.py:7"
    assert users_line(ours) is None
