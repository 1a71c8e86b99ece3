"""Every primitive and its gradient on a 2×4 mesh, with the bytes that an accelerator sends."""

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
from tests.partitioning.own_kernels import cross_entropy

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


def packed(q, k, v):
    ids = np.arange(2 * 1024, dtype=np.int32).reshape(2, 1024) // 300
    options = {"is_causal": True, "balance": False, "logits_soft_cap": 30.0, "return_lse": True}
    out, lse = sw.dot_product_attention(q, k, v, segment_ids=ids, **options)
    return out * jax.nn.sigmoid(lse)[..., None]


@sw.partitioned("i j k -> i j k", halo={"i": (2, 1), "j": 1}, boundary={"j": "edge"})
def difference(u):
    return u[3:, 2:] - u[:-3, :-2]


@sw.partitioned("i j k -> i j k", result_halo={"j": (0, 11)}, boundary="zero")
def spread(u):
    return jnp.pad(u, [(0, 0), (0, 11), (0, 0)]) + jnp.pad(u, [(0, 0), (11, 0), (0, 0)])


@sw.partitioned("t v -> t", reduction_factors={"v": "max"})
def row_maxima(x):
    return x.max(1)


ROWS, COLUMNS = array("f4", (256, 512), "x"), array("f4", (512, 1024), None, "y")
ALONG_K = array("f4", (256, 512), None, "y"), array("f4", (512, 1024), "y")
SPLIT_ROWS, WEIGHTS = array("f4", (256, 512), XY), array("f4", (512,))
PRODUCT = 256 * 1024 * 4
SLAB, PENCIL = array("c8", (32, 64, 128), XY), array("c8", (32, 64, 128), "x", "y")
REAL, HALF = array("f4", (32, 64, 128), "x", "y"), array("c8", (32, 64, 65), None, XY)
LINE = array("c8", (4096,), XY)
TOKENS = array("f4", (2, 1024, 6, 128), "x", "y")
NARROW, IDS = array("f4", (2, 1024, 6, 64), "x", "y"), block(array("i4", (2, 1024), "x", "y"))
ONE_FOR_EACH_QUERY = block(TOKENS) // 128
SHORT = array("f4", (2, 64, 6, 16), "x", "y")  # too few queries for splash attention
LOGITS, LABELS = array("f4", (256, 1024), "x", "y"), array("i4", (256,), "x")
A_SUM_FOR_EACH_ROW = block(LABELS) * 3 / 2
PENCIL_MOVES = {
    (ALL_TO_ALL, ("x",)): block(PENCIL) / 2,
    (ALL_TO_ALL, ("y",)): block(PENCIL) * 3 / 4,
}
REAL_MOVES = {(ALL_TO_ALL, ("y",)): block(REAL) * 3 / 4, (ALL_TO_ALL, XY): block(HALF) * 7 / 8}


def linear(op, operand, sent):
    """A linear op's backward pass sends what its forward pass does."""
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
    "a halo with corners": linear(
        difference,
        REAL,
        {(PERMUTE, ("x",)): 3 * 16 * 128 * 4, (PERMUTE, ("y",)): 2 * (16 + 3) * 128 * 4},
    ),
    "a result halo wider than a block": linear(
        spread,
        array("f4", (32, 64, 128), None, ("y", "x")),
        # The device two blocks on has the same place along x.
        {(PERMUTE, XY): 32 * 8 * 128 * 4, (PERMUTE, ("y",)): 32 * 3 * 128 * 4},
    ),
    "a loss over a split vocabulary": (
        cross_entropy,
        [LOGITS, LABELS],
        {(REDUCE, ("y",)): 3 * A_SUM_FOR_EACH_ROW},
        {},
    ),
    "a maximum": (
        row_maxima,
        [LOGITS],
        {(REDUCE, ("y",)): A_SUM_FOR_EACH_ROW},
        {(REDUCE, ("y",)): 2 * A_SUM_FOR_EACH_ROW},
    ),
    "a short causal ring": (
        functools.partial(sw.dot_product_attention, is_causal=True),
        [SHORT] * 3,
        {(PERMUTE, ("y",)): 10 * block(SHORT)},
        {(PERMUTE, ("y",)): 18 * block(SHORT) + 4 * block(SHORT) // 16},
    ),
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
    "packed ring attention with a cap, a sink and narrow values": (
        packed,
        [TOKENS, TOKENS, NARROW],
        {(PERMUTE, ("y",)): 3 * (block(TOKENS) + block(NARROW) + IDS)},
        {(PERMUTE, ("y",)): 7 * (block(TOKENS) + block(NARROW)) + 3 * IDS},
    ),
    "paged attention": (
        paged,
        [array("f4", (4, 16, 128), None, XY), *[array("f4", (8, 12, 32, 128), XY)] * 2],
        {},
        {},
    ),
}

WITH_SPLASH = [case for case in CASES if "attention" in case and "paged" not in case]

each_route = pytest.mark.parametrize(
    ("axis_type", "jit"),
    [(AxisType.Explicit, jax.jit), (AxisType.Auto, sw.jit)],
    ids=["explicit", "auto under sw.jit"],
)


def on_mesh(operands, devices, axis_type, sizes=(2, 4)):
    devices = devices[: math.prod(sizes)]
    mesh = jax.make_mesh(sizes, XY, (axis_type,) * 2, devices=devices)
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


def added(*passes):
    return sum(map(collections.Counter, passes), collections.Counter())
