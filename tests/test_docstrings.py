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
from tests.helpers import python_blocks

NAMES = {"jax": jax, "jnp": jnp, "np": np, "sw": sw, "P": jax.P, "NamedSharding": jax.NamedSharding}
WITH_EXAMPLES = sorted(set(sw.__all__) - {"Report", "ifftn", "irfftn"})


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name):
    test = doctest.DocTestParser().get_doctest(getattr(sw, name).__doc__, NAMES, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "book" / "api.md").read_text()
    assert [name for name in sw.__all__ if f":: shardwise.{name}\n" not in page] == []


def test_the_readme_example_prints_what_the_readme_shows():
    readme = ROOT / "README.md"
    command = [sys.executable, "-W", "error", "-c", python_blocks(readme)[0]]
    printed = subprocess.check_output(command, text=True)
    assert printed.strip() and printed.strip() in readme.read_text()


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
