import itertools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, make_mesh, put, random

CASES = json.loads(Path(__file__).with_name("einshard_cases.json").read_text(encoding="utf-8"))

# For each invalid case, words that name its cause, and its position.
REFUSALS = {
    "a a -> a*": ("'a' appears twice on the left", 2),
    "a -> a2 a8": ("'a' appears twice on the right", 8),
    "a -> a* z2": ("'z' is on the right but is missing on the left", 8),
    "a b -> a*": ("'b' is on the left but is missing on the right", 2),
    "a -> a2": ("uses 2 of 16 devices", 7),
    "a -> a3 *": ("3 does not divide 16", 5),
    "a b -> a* b*": ("8 is not a square", 7),
    "a -> a*": ("size 6, which does not split 16 ways", 5),
    "a -> a0": ("cannot be zero", 6),
    "a ... -> a*": ("an ellipsis is on the left but is missing on the right", 2),
    "a b -> a* b": ("names 2 dimensions, but the array has 1", 2),
    "a -> a*2": ("the count goes before the star", 7),
}

# A process's device count is fixed, so one with 64 devices shows the package the first few.
ON_MANY_DEVICES = """
import json, sys
import jax, numpy as np, shardwise as sw

jax.config.update("jax_num_cpu_devices", 64)
devices, results = jax.devices("cpu"), {}
for case in json.load(sys.stdin):
    jax.devices = lambda platform=None: devices[: case["devices"]]
    x = np.arange(np.prod(case["shape"], dtype=int)).reshape(case["shape"])
    key = f"{case['devices']} {case['expression']}"
    try:
        y = sw.einshard(x, case["expression"])
    except ValueError as error:
        results[key] = str(error)
        continue
    holders = {}
    for shard in y.addressable_shards:
        assert np.array_equal(shard.data, x[shard.index])
        holders.setdefault(tuple(s.start or 0 for s in shard.index), []).append(shard.device.id)
    assert y.sharding == sw.make_sharding(case["expression"], n_dims=x.ndim)
    in_order = [sorted(holders[start]) for start in sorted(holders)]
    results[key] = {"shard": shard.data.shape, "holders": in_order}
json.dump(results, sys.stdout)
"""
NOT_A_PRIME_POWER = [
    {"devices": 12, "expression": "a b -> a3 b*", "shape": [6, 8], "shard": [2, 2]},
    {"devices": 12, "expression": "a b -> a6 * b", "shape": [6, 8], "shard": [1, 8]},
    {"devices": 36, "expression": "a b -> a* b*", "shape": [6, 12], "shard": [1, 2]},
]


@pytest.fixture(scope="module")
def outcome():
    cases = json.dumps(CASES["valid"] + CASES["invalid"] + NOT_A_PRIME_POWER)
    command = [sys.executable, "-c", ON_MANY_DEVICES]
    results = json.loads(subprocess.check_output(command, input=cases, text=True))
    return lambda case: results[f"{case['devices']} {case['expression']}"]


def describe(case):
    return f"{case['expression']} on {case['devices']}"


@pytest.mark.parametrize("case", CASES["valid"] + NOT_A_PRIME_POWER, ids=describe)
def test_valid_cases(case, outcome):
    result = outcome(case)
    assert result["shard"] == case["shard"]
    assert sum(map(len, result["holders"])) == case["devices"]
    if "holders" in case:
        assert result["holders"] == case["holders"]


@pytest.mark.parametrize("case", CASES["invalid"], ids=describe)
def test_invalid_cases_name_cause_and_position(case, outcome):
    cause, position = REFUSALS[case["expression"]]
    first, text, caret = outcome(case).splitlines()
    assert cause in first
    assert f"position {position}:" in first
    assert caret.index("^") - text.index(case["expression"]) == position


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("", "exactly one '->'"),
        ("a -> a* -> a", "position 8: it needs exactly one '->'"),
        ("a2 -> a*", "position 1: counts and stars belong on the right"),
        ("* a -> a*", "position 0: counts and stars belong on the right"),
        ("... -> ...*", "an ellipsis cannot be split"),
        ("... a ... -> ... a*", "an ellipsis appears twice"),
        ("a -> a**", "position 7: unexpected '*'"),
        ("a b -> a*b", "position 9: unexpected 'b'"),
        ("(a b) -> a* b", "position 0: unexpected '('"),
        ("a -> a-8", "unexpected '-'"),
        ("a b -> a4 b4", "position 10: the counts' product, 16, does not divide 8"),
        ("... a -> ... a*", "pass n_dims"),
    ],
)
def test_malformed(expression, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        sw.make_sharding(expression)


MANY = " ".join(map("".join, itertools.product("abcdefgh", repeat=4)))
LONG = "n" * 15_000


def test_an_expression_may_be_as_long_as_the_limit_and_no_longer():
    text = f"{MANY} -> {MANY}*".ljust(50_000)
    assert sw.make_sharding(text).shard_shape((8,) * 4096) == (8,) * 4095 + (1,)
    with pytest.raises(ValueError) as caught:
        sw.einshard(np.ones(8), text + "?")
    assert str(caught.value) == (
        "The einshard expression has 50,001 characters, but the limit is 50,000. "
        "Use shorter names, or '...' for whole dimensions."
    )
    assert "50,000 characters" in sw.make_sharding.__doc__


LONG_MISTAKES = {  # each with the text that the caret points at
    "unexpected '?'": (f"{MANY} ? -> {MANY}", "?"),
    "appears twice": (f"{LONG} -> {LONG} {LONG}*", "n"),
    "is missing on the left": (f"a -> a* {LONG}", "n"),
    "a count of 5,000 digits is too large": (f"a -> a{'9' * 5000}", "999"),
    "does not divide 8 devices": (f"a -> a{'9' * 100}", "a999"),
    "20001 stars must share": (f"a -> a* {'* ' * 20_000}", "a*"),
    "does not split 8 ways": (f"{LONG} -> {LONG}*", "n"),
    "cannot split": (f"{LONG} b -> * {LONG}* b*", "n"),
}


@pytest.mark.parametrize("cause", LONG_MISTAKES)
def test_errors_shorten_what_they_quote(cause):
    expression, culprit = LONG_MISTAKES[cause]
    x = np.ones((6,) * len(expression.partition("->")[0].split()[:2]))
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        sw.einshard(x, expression, mesh=make_mesh(AxisType.Auto, x=2, y=4))
    _, excerpt, caret = str(caught.value).splitlines()
    assert excerpt[caret.index("^") :].startswith(culprit)
    assert len(str(caught.value)) < 600


def test_huge_numbers():
    assert sw.make_sharding(f"a -> a{'0' * 5000}8") == sw.make_sharding("a -> a8")
    for n_dims in 10**5000, -(10**5000):
        with pytest.raises(ValueError, match="<int too long to print>"):
            sw.make_sharding("a -> a*", n_dims=n_dims)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="array and then an expression"):
        sw.einshard("a -> a*", np.ones(8))
    with pytest.raises(TypeError, match="is a string"):
        sw.make_sharding(P("x"))
    with pytest.raises(TypeError, match="mesh must be"):
        sw.make_sharding("a -> a*", mesh=jax.devices())
    with pytest.raises(ValueError, match="cannot be negative"):
        sw.make_sharding("... -> * ...", n_dims=-1)
    with pytest.raises(ValueError, match="names 1 dimension, but the array has 2"):
        sw.einshard(np.ones((8, 8)), "a -> a*")
    with pytest.raises(ValueError, match="names 2 dimensions, but the array has 1"):
        sw.einshard(np.ones(8), "a ... b -> a* ... b")


def test_trailing_ellipsis_needs_no_rank():
    assert sw.make_sharding("a ... -> a* ...").shard_shape((16, 3, 5)) == (2, 3, 5)


@pytest.mark.parametrize(("root", "stars"), [(5, 3), (7, 3), (10, 3), (3, 5)])
def test_roots_are_exact(root, stars):
    names = "abcde"[:stars]
    mesh = AbstractMesh((root,) * stars, tuple(names))
    expression = f"{' '.join(names)} -> {'* '.join(names)}*"
    assert sw.make_sharding(expression, mesh=mesh).spec == P(*names)


@pytest.mark.parametrize(
    ("expression", "spec"),
    [
        ("a b -> a2 b4", P("x", "y")),
        ("a b -> a4 b2", P("y", "x")),
        ("a b -> a* b", P(("x", "y"), None)),
        ("a b -> 2 a b*", P(None, "y")),
        ("a b -> 2 a2 2 b", P("x", None)),
        ("... -> * ...", P(None, None)),
    ],
)
def test_uses_the_axes_of_a_mesh(mesh, expression, spec):
    assert sw.make_sharding(expression, n_dims=2, mesh=mesh) == jax.NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        assert sw.make_sharding(expression, n_dims=2) == jax.NamedSharding(mesh, spec)


def test_says_why_a_mesh_cannot_serve(mesh):
    with pytest.raises(ValueError, match=r"\{'x': 2, 'y': 4\} cannot split 'a' 2 ways and 'b' 2"):
        sw.make_sharding("a b -> * a* b*", mesh=mesh)


MIXED = (AxisType.Explicit, AxisType.Auto)


@pytest.mark.parametrize("where", ["default", "argument", "context"])
@pytest.mark.parametrize("types", [AxisType.Auto, AxisType.Explicit, MIXED], ids=str)
def test_under_transformations(types, where):
    mesh = make_mesh(types, x=2, y=4)
    values = random(6, 8)

    def place(x):
        return sw.einshard(x, "a b -> a2 b4", mesh=mesh if where == "argument" else None)

    def loss(x):
        return (place(x) ** 2).sum()

    with jax.set_mesh(mesh if where == "context" else None):
        for x in values, put(values, mesh, P(None, "y")):
            for y in place(x), jax.jit(place)(x), jax.jvp(place, (x,), (x,))[0]:
                assert_close(y, values)
                assert has_sharding(y, mesh, P("x", "y"))
        assert has_sharding(jax.jit(lambda: place(values))(), mesh, P("x", "y"))
        stacked = jax.jit(jax.vmap(place))(np.stack([values] * 3))
        assert has_sharding(stacked, mesh, P(None, "x", "y"))
        assert_close(jax.jit(jax.grad(loss))(values), 2 * values)
        if where != "argument" or types == AxisType.Auto:  # else JAX itself asks for `set_mesh`
            assert_close(jax.grad(loss)(values), 2 * values)


def test_an_array_committed_to_one_device():
    x = jax.device_put(random(16), jax.devices("cpu")[3])
    assert len(sw.einshard(x, "a -> a*").sharding.device_set) == 8
    assert_close(jax.grad(lambda x: (sw.einshard(x, "a -> a*") ** 2).sum())(x), 2 * x)


@pytest.mark.parametrize("types", [MIXED, MIXED[::-1]], ids=str)
def test_both_kinds_of_axis_on_one_dimension(types):
    with jax.set_mesh(make_mesh(types, x=2, y=4)):
        wanted = sw.make_sharding("a b -> a* b")
        y = jax.jit(lambda x: sw.einshard(x, "a b -> a* b"))(jnp.ones((16, 3)))
    assert y.sharding.is_equivalent_to(wanted, 2)
    assert wanted.shard_shape((16, 3)) == (2, 3)


def test_inside_shard_map_splits_over_the_axes_that_are_left(mesh):
    def body(block):
        return sw.einshard(block, "a b -> a b*")

    with jax.set_mesh(mesh):
        x = put(random(6, 8), mesh, P("x"))
        y = jax.jit(jax.shard_map(body, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}))(x)
    assert_close(y, x)
    assert has_sharding(y, mesh, P("x", "y"))


def test_arrays_of_different_expressions_meet_in_an_op():
    a, b = random(16, 6), random(6, 24)

    def product(a, b):
        return sw.matmul(sw.einshard(a, "m k -> m* k"), sw.einshard(b, "k n -> k n*"))

    for result in product(a, b), jax.jit(product)(a, b):
        assert_close(result, a @ b)
        assert math.prod(result.sharding.shard_shape(result.shape)) == result.size // 8
    assert_close(jax.jit(jax.grad(lambda a: product(a, b).sum()))(a), np.ones((16, 24)) @ b.T)


def test_rows_and_columns_on_separate_grid_axes_need_no_collective():
    a, b = sw.einshard(random(16, 6), "m k -> m2 k 4"), sw.einshard(random(6, 24), "k n -> 2 k n4")
    assert kinds(sw.matmul, a, b) == []


class Chip:
    """As much of a TPU as `create_device_mesh` and `Mesh` read."""

    platform, device_kind, core_on_chip, process_index = "tpu", "TPU v5 lite", 0, 0

    def __init__(self, id, coords, slice_index):
        self.id, self.coords, self.slice_index = id, coords, slice_index


@pytest.mark.parametrize(("slices", "size"), [(1, 8), (1, 16), (2, 8)])
def test_the_shared_mesh_follows_a_tpus_wiring(monkeypatch, slices, size):
    chips = [Chip(i, (i % 4, i % size // 4, 0), i // size) for i in range(size * slices)]
    monkeypatch.setattr(jax, "devices", lambda _: chips)
    for ring in sw.make_sharding("a -> a*").mesh.devices.reshape(slices, size):
        assert len({chip.slice_index for chip in ring}) == 1
        coords = np.array([chip.coords for chip in ring])
        assert np.abs(coords - np.roll(coords, 1, axis=0)).sum(1).tolist() == [1] * size
