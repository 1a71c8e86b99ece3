"""Every primitive and its gradient, compiled for a v5e:2x4, with its collectives."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw

XY = ("x", "y")
GATHER, REDUCE, SCATTER = "all-gather", "all-reduce", "reduce-scatter"
ALL_TO_ALL, PERMUTE = "all-to-all", "collective-permute"


def array(dtype, shape, *spec):
    return shape, dtype, P(*spec)


def block(operand):
    shape, dtype, spec = operand
    axes = jax.tree.leaves(tuple(spec))
    return (
        math.prod(shape) * np.dtype(dtype).itemsize // math.prod({"x": 2, "y": 4}[a] for a in axes)
    )


def paged(q, k_pages, v_pages):
    table = np.arange(12, dtype=np.int32).reshape(4, 3)
    return sw.paged_attention(q, k_pages, v_pages, np.full(4, 40, np.int32), table)


ROWS, COLUMNS = array("f4", (256, 512), "x"), array("f4", (512, 1024), None, "y")
ALONG_K = array("f4", (256, 512), None, "y"), array("f4", (512, 1024), "y")
PRODUCT = 256 * 1024 * 4
SLAB, PENCIL = array("c8", (32, 64, 128), XY), array("c8", (32, 64, 128), "x", "y")
REAL, HALF = array("f4", (32, 64, 128), "x", "y"), array("c8", (32, 64, 65), None, XY)
LINE = array("c8", (4096,), XY)
TOKENS = array("f4", (2, 1024, 6, 128), "x", "y")
ONE_FOR_EACH_QUERY = block(TOKENS) // 128
PENCIL_MOVES = {
    (ALL_TO_ALL, ("x",)): block(PENCIL) / 2,
    (ALL_TO_ALL, ("y",)): block(PENCIL) * 3 / 4,
}
REAL_MOVES = {(ALL_TO_ALL, ("y",)): block(REAL) * 3 / 4, (ALL_TO_ALL, XY): block(HALF) * 7 / 8}


def linear(op, operand, sent):
    """A transform's backward pass sends what its forward pass does."""
    return op, [operand], sent, sent


# The op, its operands, and the bytes by kind and axes of the forward pass and of the backward one.
CASES = {
    "matmul by rows and columns": (
        sw.matmul,
        [ROWS, COLUMNS],
        {},
        {(REDUCE, ("y",)): block(ROWS) * 3 / 2, (REDUCE, ("x",)): block(COLUMNS)},
    ),
    "matmul along k": (sw.matmul, ALONG_K, {(REDUCE, ("y",)): PRODUCT * 3 / 2}, {}),
    "matmul with a split result": (
        functools.partial(sw.matmul, out_sharding=P("y")),
        ALONG_K,
        {(SCATTER, ("y",)): PRODUCT * 3 / 4},
        {(GATHER, ("y",)): PRODUCT * 3 / 4},
    ),
    "fftn of a slab": linear(sw.fftn, SLAB, {(ALL_TO_ALL, XY): block(SLAB) * 7 / 8}),
    "fftn of pencils": linear(sw.fftn, PENCIL, PENCIL_MOVES),
    "ifftn of pencils": linear(sw.ifftn, PENCIL, PENCIL_MOVES),
    "fftn of a line": linear(sw.fftn, LINE, {(ALL_TO_ALL, XY): 3 * block(LINE) * 7 / 8}),
    "rfftn": linear(sw.rfftn, REAL, REAL_MOVES),
    "irfftn": linear(functools.partial(sw.irfftn, out_sharding=P("x", "y")), HALF, REAL_MOVES),
    "attention by batch and heads": (
        sw.dot_product_attention,
        [
            array(jnp.bfloat16, (2, 256, 8, 128), "x", None, "y"),
            *[array(jnp.bfloat16, (2, 384, 4, 128), "x", None, "y")] * 2,
        ],
        {},
        {},
    ),
    "ring attention": (
        sw.dot_product_attention,
        [TOKENS] * 3,
        {(PERMUTE, ("y",)): 6 * block(TOKENS)},
        {(PERMUTE, ("y",)): 14 * block(TOKENS)},
    ),
    "causal ring attention": (
        functools.partial(sw.dot_product_attention, is_causal=True),
        [TOKENS] * 3,
        {(PERMUTE, ("y",)): 10 * block(TOKENS)},
        {(PERMUTE, ("y",)): 18 * block(TOKENS) + 4 * ONE_FOR_EACH_QUERY},
    ),
    "paged attention": (
        paged,
        [array("f4", (4, 16, 128), None, XY), *[array("f4", (8, 12, 32, 128), XY)] * 2],
        {},
        {},
    ),
}


def on_tpus(operands, tpus, axis_type):
    mesh = jax.make_mesh((2, 4), XY, (axis_type,) * 2, devices=tpus)
    return [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for shape, dtype, spec in operands
    ]


def sent(fn, operands):
    """Adds collectives up, since a TPU sends the two parts of a complex array separately."""
    totals = collections.Counter()
    # At the default precision, the compiler rounds keys and values to bfloat16 before they travel.
    with jax.default_matmul_precision("highest"):
        report = sw.explain(fn, *operands)
    for collective in report.collectives:
        totals[collective.kind, collective.axes] += collective.bytes * collective.count
    return totals


def both_passes(op):
    def run(*operands):
        result, pull_back = jax.vjp(op, *operands)
        return result, pull_back(result)

    return run


@pytest.mark.parametrize("case", CASES)
def test_on_explicit_axes(tpus, case):
    op, operands, forward, backward = CASES[case]
    operands = on_tpus(operands, tpus, AxisType.Explicit)
    assert sent(op, operands) == forward
    assert sent(both_passes(op), operands) - collections.Counter(forward) == backward


@pytest.mark.parametrize("case", CASES)
def test_auto_axes_compile_with_a_warning(tpus, case):
    op, operands, _, _ = CASES[case]
    operands = on_tpus(operands, tpus, AxisType.Auto)
    with pytest.warns(UserWarning, match=r"Auto axes on TPU.*jax\.sharding\.explicit_axes"):
        jax.jit(both_passes(op)).lower(*operands).compile()


def test_the_cure_that_the_warning_names(tpus):
    (pencils,) = on_tpus([PENCIL], tpus, AxisType.Auto)
    transform = jax.sharding.explicit_axes(sw.fftn, in_sharding=(P("x", "y"),))
    with jax.sharding.use_abstract_mesh(pencils.sharding.mesh.abstract_mesh):
        assert sent(transform, [pencils]) == PENCIL_MOVES


def test_one_chip_needs_no_callback_and_gets_no_warning(tpus):
    one = NamedSharding(jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=tpus[:1]), P())
    for op, operands, _, _ in (CASES["matmul along k"], CASES["causal ring attention"]):
        assert not sent(op, [jax.ShapeDtypeStruct(s, t, sharding=one) for s, t, _ in operands])
