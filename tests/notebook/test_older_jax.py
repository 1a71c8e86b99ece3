import importlib.util
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from shardwise import _compat
from shardwise.notebook import older_jax
from shardwise.notebook.older_jax import OlderJaxError

SET_UP = """
import jax
from jax.experimental.custom_partitioning import custom_partitioning
from shardwise import notebook

notebook.simulate_devices(2)
jax.config.update("jax_use_shardy_partitioner", False)
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.ShapeDtypeStruct((4,), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))

def record(infer):
    op = custom_partitioning(lambda x: x)
    op.def_partition(lambda mesh, args, result: (mesh, abs, x.sharding, (x.sharding,)), infer)
    return notebook.record(op, x)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a cell of the magic, in one process for the whole module, and returns its output."""
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path_factory.mktemp("ipython")))
    shell.run_line_magic("load_ext", "shardwise.notebook")

    def run(cell, options=""):
        with capture_output() as output:
            shell.run_cell_magic("python_older_jax", options, cell)
        return output

    run(SET_UP)
    yield run
    shell.find_cell_magic("python_older_jax").__self__.stop()
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_infer_is_called_and_its_table_comes_back(run):
    output = run("record(lambda mesh, args, result: args[0].sharding).of('infer')")
    (table,) = output.outputs
    assert "<b>infer</b>" in table.data["text/html"]
    assert "args[0]: f32[4] P('x')" in table.data["text/plain"]
    assert output.stdout == output.stderr == ""


def test_streams_and_displays_come_back(run):
    output = run("import os, sys; os.write(1, b'noise'); print(1); print(2, file=sys.stderr)\n3")
    assert (output.stdout, output.stderr) == ("1\n", "2\n")
    assert [o.data for o in output.outputs] == [{"text/plain": "3"}]
    assert [o.data for o in run("display(4); 5;").outputs] == [{"text/plain": "4"}]


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("assert 1 == 2, 'wrong'", "", "AssertionError: wrong"),
        ("def", "", "SyntaxError"),
        ("input()", "", "EOFError"),
        ("pass", "--aborts", "ran to its end"),
        ("pass", "--abort", "only option is --aborts"),
    ],
)
def test_a_failure_fails_the_notebook(run, cell, options, message):
    with pytest.raises(OlderJaxError, match=message):
        run(cell, options)


def test_an_abort_is_reported_and_earlier_cells_survive_it(run):
    run("kept = 7; print('only once')")
    output = run("record(lambda mesh, args, result: int('(x)'))", "--aborts")
    assert output.stdout == (
        "XLA aborted the process, after this exception:\n"
        "ValueError: invalid literal for int() with base 10: '(x)'\n"
    )
    assert run("print(kept)").stdout == "7\n"


def test_an_unexpected_death_fails_the_notebook(run):
    with pytest.raises(OlderJaxError, match=r"died.*\n(.*\n)*.*last words"):
        run("import os; os.write(2, b'last words'); os._exit(1)")


def test_says_how_to_get_uv(monkeypatch):
    monkeypatch.setattr(_compat, "HAS_GSPMD", False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(OlderJaxError, match="pip install uv"):
        older_jax.OlderJax().magic("", "pass")


def test_says_when_uv_cannot_download(monkeypatch, tmp_path):
    monkeypatch.setattr(_compat, "HAS_GSPMD", False)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    with pytest.raises(OlderJaxError, match=r"check your network(.|\n)*uv said:(.|\n)*jax"):
        older_jax.OlderJax().magic("", "pass")


@pytest.mark.parametrize("ending", [") \n", "\n=== Source Location Trace: ===\nfile.cc:277\n) \n"])
def test_reads_the_abort_log_of_each_jax(ending):
    log = (
        "F1225 07:09:54.008266 99 file.cc:183] Check failed: status() is OK (INTERNAL: "
        "custom_partitioner: Traceback (most recent call last):\n"
        f'  File "{sys.prefix}/a.py", line 8, in infer\nValueError: oops{ending}'
        "*** Check failure stack trace: ***\n"
    )
    assert older_jax.abort_message(log).splitlines()[1:] == ["ValueError: oops"]
