"""Runs the examples that the API page and the README show."""

import doctest
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardwise as sw
from scripts.versions import ROOT
from shardwise.partitioning.partitioned import PartitionedOp
from tests.helpers import make_mesh, python_blocks, random

NAMES = {"jax": jax, "jnp": jnp, "np": np, "sw": sw, "P": jax.P, "NamedSharding": jax.NamedSharding}
WITH_EXAMPLES = sorted(set(sw.__all__) - {"Report", "ifftn"})


@pytest.mark.parametrize("name", [*WITH_EXAMPLES, "defvjp"])
def test_the_example_runs(name):
    text = getattr(PartitionedOp if name == "defvjp" else sw, name).__doc__
    test = doctest.DocTestParser().get_doctest(text, NAMES, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "book" / "api.md").read_text()
    assert [name for name in sw.__all__ if f":: shardwise.{name}\n" not in page] == []


def test_the_api_pages_custom_vjp_with_a_collective_has_the_right_gradient(axis_type):
    (block,), names = python_blocks(ROOT / "book" / "api.md"), dict(NAMES)
    exec(block, names)
    sw.check(names["total"], random(3, 8), mesh=make_mesh(axis_type, x=4), grad=True)


def test_the_readme_examples_print_what_the_readme_shows():
    readme = ROOT / "README.md"
    command = [sys.executable, "-W", "error", "-c", "\n".join(python_blocks(readme))]
    printed = subprocess.check_output(command, text=True).splitlines()
    assert len(printed) == 2 and all(f"# {line}\n" in readme.read_text() for line in printed)


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """if True:
        import sys, jax
        before = dict(jax.config.values)
        import shardwise
        assert before.items() <= jax.config.values.items()
        assert not {"matplotlib", "IPython", "flax", "shardwise.notebook"} & set(sys.modules)
        jax.config.update("jax_num_cpu_devices", 3)  # which JAX refuses once it has started
    """
    subprocess.run([sys.executable, "-c", script], check=True)
