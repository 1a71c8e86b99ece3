"""What the tests of sharded code share."""

import json
import math
import re

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardwise.analysis.explain.collectives import collectives_in, measure
from shardwise.analysis.explain.hlo import Module
from shardwise.analysis.report import Collective, Report


def make_mesh(axis_type, **sizes):
    """A mesh of simulated devices. `axis_type` is one type for all axes, or one for each."""
    types = axis_type if isinstance(axis_type, tuple) else (axis_type,) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def random(*shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape)
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def put(array, mesh, spec):
    return jax.device_put(array, NamedSharding(mesh, spec))


def has_sharding(array, mesh, spec):
    return array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)


def traffic(fn, *args):
    """What `sw.explain` reports, less the axes and the reasons.

    For those, `explain` compiles an op on Auto axes anew. This reads the executable that a call of
    `fn` under jit has left in JAX's cache, in which the CPU's compiler has widened bfloat16.
    """
    compiled = (fn if hasattr(fn, "lower") else jax.jit(fn)).lower(*args).compile()
    text = compiled.as_text()
    partitions = re.search(r"num_partitions=(\d+)", text.partition("\n")[0])
    collectives = []
    for kind, found in collectives_in(Module(text)):
        _, size = measure(kind, found.instruction, int(partitions[1]) if partitions else 1, [])
        count = None if found.in_unknown_loop else found.count
        collectives.append(Collective(kind, None, size, count, None, "", found.count))
    return Report(collectives)


def kinds(fn, *args):
    """The kinds of the collectives that `fn` compiles to, sorted."""
    return sorted(traffic(fn, *args).kinds)


def pulled_back(function):
    def run(*operands):
        result, pull_back = jax.vjp(function, *operands)
        return result, pull_back(result)

    return run


def with_gradients(function):
    return jax.jit(pulled_back(function))


def assert_close(actual, expected, tolerance=1e-5):
    """Compares pytrees, each leaf relative to its largest expected value."""

    def compare(a, e):
        a, e = np.asarray(a), np.asarray(e)
        assert a.shape == e.shape
        scale = max(1.0, float(np.abs(e).max(initial=0)))
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def python_blocks(path):
    """The fenced Python of a Markdown page, or of a chapter's prose."""
    text = path.read_text()
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def in_order(parameter):
    """A test's id. A set of strings prints in another order in each of xdist's workers."""
    return str(sorted(parameter) if isinstance(parameter, set) else parameter)
