"""`explain` counts a program's own dtypes, although the CPU's compiler widens the narrow ones."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import make_mesh, pulled_back

pytestmark = pytest.mark.matrix

NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "y"),
    "psum_scatter": lambda x: lax.psum_scatter(x, "y", tiled=True),
    "all_gather": lambda x: lax.all_gather(x, "y"),
    "all_to_all": lambda x: lax.all_to_all(x, "y", 1, 0, tiled=True),
    "ppermute": lambda x: lax.ppermute(x, "y", [(0, 1), (1, 0)]),
}


def array(mesh, dtype, shape, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def explain_on_blocks(function, *dtypes):
    mesh = make_mesh(AxisType.Auto, x=2, y=4)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("y"), out_specs=P("y"), check_vma=False)
    return sw.explain(mapped, *(array(mesh, dtype, (16, 24), "y") for dtype in dtypes))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective(name, dtype):
    narrow, wide = (explain_on_blocks(COLLECTIVES[name], d).bytes for d in (dtype, "float32"))
    assert narrow == wide * jnp.dtype(dtype).itemsize / 4 > 0


@pytest.mark.parametrize("name", COLLECTIVES)
def test_several_dtypes_with_one_shape(name):
    """XLA gives the first two one dtype, and the last two another, and combines all-reduces."""
    dtypes = "float32", "bfloat16", "float16", "float8_e4m3fn"
    together = explain_on_blocks(lambda *xs: list(map(COLLECTIVES[name], xs)), *dtypes)
    assert together.bytes == explain_on_blocks(COLLECTIVES[name], "float32").bytes * 9 / 4


def test_each_line_has_its_own_dtype_and_count():
    def function(narrow, wide):
        narrow = lax.fori_loop(0, 5, lambda _, x: 2 * COLLECTIVES["ppermute"](x), narrow)
        return narrow, COLLECTIVES["ppermute"](wide)

    report = explain_on_blocks(function, "bfloat16", "float32")
    assert {(c.bytes, c.count) for c in report.collectives} == {(192, 5), (384, 1)}


def test_a_cast_that_the_program_asks_for_counts():
    report = explain_on_blocks(lambda x: lax.psum(x.astype("float32"), "y"), "bfloat16")
    assert report.bytes == explain_on_blocks(COLLECTIVES["psum"], "float32").bytes


@pytest.mark.parametrize("dtype", NARROW)
def test_an_op_sends_what_its_plan_says(mesh, dtype):
    op = sw.partitioned("m k, k n -> m n", reduction_factors=("k",))(jnp.matmul)
    operands = array(mesh, dtype, (8, 64), "x", "y"), array(mesh, dtype, (64, 16), "x")
    planned = op.plan(*operands, out_sharding=P("x"))
    report = sw.explain(lambda *xs: op(*xs, out_sharding=P("x")), *operands)
    assert report.bytes == planned.bytes > 0


@pytest.mark.parametrize("matmul", [jnp.matmul, sw.matmul], ids=["jnp", "sw"])
def test_a_training_step_in_bfloat16_sends_half(matmul):
    mesh = make_mesh(AxisType.Auto, x=2, y=4)

    def sent(dtype):
        x, up = array(mesh, dtype, (8, 12), "x"), array(mesh, dtype, (3, 12, 32), None, None, "y")
        down = array(mesh, dtype, (3, 32, 12), None, "y")

        def layer(x, weights):
            return matmul(jnp.tanh(matmul(x, weights[0])), weights[1]), None

        return sw.explain(pulled_back(lambda x, *ws: lax.scan(layer, x, ws)[0]), x, up, down).bytes

    assert 2 * sent("bfloat16") == sent("float32") > 0
