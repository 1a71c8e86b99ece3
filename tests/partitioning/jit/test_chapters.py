"""Runs the chapters that write ops by hand, and gives `sw.jit` each program that they explain."""

import json
import linecache
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.custom_partitioning import custom_partitioning_p

import shardwise as sw
from scripts.versions import ROOT
from shardwise.partitioning.tracing.jaxprs import equations
from tests.helpers import assert_close

pytestmark = pytest.mark.full


@pytest.mark.parametrize("number", ["02", "03", "04", "05", "06", "07", "09", "10", "11"])
def test_a_chapters_hand_written_ops(number):
    """In a process of its own, since a chapter sets a mesh and other global state."""
    (chapter,) = ROOT.glob(f"book/{number}-*.ipynb")
    command = [sys.executable, "-m", "tests.partitioning.jit.test_chapters", chapter]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"MPLBACKEND": "agg"}, check=True)


def run(chapter):
    explain, compared = sw.explain, []

    def explain_and_compare(fn, *args):
        report = explain(fn, *args)
        primitives = (e.primitive for e in equations(jax.jit(fn).trace(*args).jaxpr.jaxpr))
        if custom_partitioning_p in primitives:
            ours = sw.jit(fn)
            assert "CustomSPMDPartitioning" not in ours.lower(*args).as_text()
            assert explain(ours, *args).bytes <= report.bytes
            if not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(args)):
                assert_close(ours(*args), jax.jit(fn)(*args))
            compared.append(fn)
        return report

    sw.explain, namespace = explain_and_compare, {}
    for index, cell in enumerate(json.loads(chapter.read_text())["cells"]):
        lines, name = cell["source"], f"cell {index}"
        if cell["cell_type"] == "code" and not lines[0].startswith("%%"):  # for an older JAX
            lines = [line for line in lines if not line.startswith("%")]
            linecache.cache[name] = 0, None, lines, name  # a report quotes its line
            exec(compile("".join(lines), name, "exec"), namespace)
    assert compared
    print(f"{len(compared)} programs compared")


if __name__ == "__main__":
    run(Path(sys.argv[1]))
