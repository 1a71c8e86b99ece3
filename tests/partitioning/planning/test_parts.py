"""A dimension, a compound factor or a count of tiles that takes a part of a mesh axis."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.shardings.decoding import cuts_in, decode
from shardwise.shardings.parts import cut, cut_mesh
from shardwise.shardings.specs import block_count
from tests.helpers import (
    assert_close,
    has_sharding,
    kinds,
    make_mesh,
    pulled_back,
    put,
    random,
    traffic,
)

each_jit = pytest.mark.parametrize("jit", [jax.jit, sw.jit])
SCALED = random(6, 48), random(48, 10), random(2, 10)


def scaled_matmul(a, b, scales):
    return a @ (b * jnp.repeat(scales, len(b) // len(scales), 0))


BLOCKS = sw.Rule("m (b i), (b i) n, b n -> m n", reduction_factors=("b", "i"))


def scaled_operands(mesh):
    specs = P("x", "y"), P("y"), P()
    return [put(x, mesh, spec) for x, spec in zip(SCALED, specs, strict=True)]


def test_parts_are_named_as_shardy_names_them():
    sizes, parts = cut({"x": 12, "y": 2}, [6, 4, 12])
    assert sizes == {"x:(1)2": 2, "x:(2)2": 2, "x:(4)3": 3, "y": 2}
    assert parts == {"x": ("x:(1)2", "x:(2)2", "x:(4)3"), "y": ("y",)}
    assert cut(cut({"x": 8}, [4])[0], [2])[0] == cut({"x": 8}, [2, 4])[0]


@pytest.mark.parametrize("shape", [(2, 4), (4, 2), (2, 2, 2), (3, 2), (2, 3)])
def test_every_sharding_of_a_finer_mesh_is_read_exactly(shape):
    finer = make_mesh(AxisType.Auto, **dict(zip("abc", shape, strict=False)))
    line = make_mesh(AxisType.Auto, x=finer.size)
    for first, *others in itertools.permutations([*finer.axis_names, None], 3):
        sharding = NamedSharding(finer, P(first, tuple(filter(None, others))))
        mesh, _ = cut_mesh(line, cuts_in(sharding, (24, 24), line.shape))
        counts = [block_count(axes, mesh.shape) for axes in decode(sharding, (24, 24), mesh.shape)]
        assert tuple(24 // count for count in counts) == sharding.shard_shape((24, 24))


@pytest.mark.parametrize("in_context", [False, True])
def test_fewer_scale_blocks_than_devices(any_mesh, maybe_jit, in_context):
    op, operands = sw.partitioned(BLOCKS)(scaled_matmul), scaled_operands(any_mesh)
    assert op.plan(*operands).factor_axes == {
        "m": ("x",),
        "b": ("y:(1)2",),
        "i": ("y:(2)2",),
        "n": (),
    }
    with jax.set_mesh(any_mesh if in_context else None):
        result, gradients = maybe_jit(pulled_back(op))(*operands)
        assert kinds(op, *operands) == ["all-reduce"]
    assert_close((result, gradients), pulled_back(scaled_matmul)(*SCALED), 1e-4)
    assert result.sharding.mesh.shape == any_mesh.shape


def test_a_backward_kernel_whose_residual_has_a_part(mesh, maybe_jit):
    def backward(residuals, cotangent):
        a, b, doubled = residuals
        return jax.vjp(scaled_matmul, a, b, doubled / 2)[1](cotangent)

    op = sw.partitioned(BLOCKS)(scaled_matmul)
    op.defvjp(
        lambda a, b, s: (scaled_matmul(a, b, s), (a, b, 2 * s)),
        backward,
        residuals="m (b i), (b i) n, b n",
    )
    actual = maybe_jit(pulled_back(op))(*scaled_operands(mesh))
    assert_close(actual, pulled_back(scaled_matmul)(*SCALED), 1e-4)
    assert op.plan(*scaled_operands(mesh)).backward.factor_axes["b"] == ("y:(1)2",)


def test_a_kernel_communicates_over_its_part(mesh, maybe_jit):
    @sw.partitioned("(g i) d -> (g i) d", permutation_factors="i", sizes={"g": 2})
    def centred(x, mesh_axes):
        groups = x.reshape(2 // lax.axis_size(mesh_axes["g"]), -1, x.shape[1])
        mean = lax.psum(groups.sum(1, keepdims=True), mesh_axes["i"]) / mesh_axes.size("i")
        return (groups - mean).reshape(x.shape)

    groups = random(2, 12, 5)
    x = put(groups.reshape(24, 5), mesh, P("y"))
    result = maybe_jit(centred)(x)
    assert_close(result, (groups - groups.mean(1, keepdims=True)).reshape(24, 5))
    assert has_sharding(result, mesh, P("y"))
    assert [c.axes for c in sw.explain(centred, x).collectives] == [("part of y",)]


@each_jit
@pytest.mark.parametrize(("devices", "batch"), [(8, 4), (8, 2), (6, 3), (6, 2)])
def test_a_reshape_shares_an_axis_between_two_dimensions(jit, devices, batch):
    def model(matmul):
        return lambda x, w: matmul(x.reshape(batch, -1, 5), w).reshape(-1, 7)

    mesh, x, w = make_mesh(AxisType.Auto, x=devices), random(48, 5), random(5, 7)
    operands = put(x, mesh, P("x")), put(w, mesh, P())
    assert kinds(jit(model(sw.matmul)), *operands) == []
    ours, theirs = (jit(pulled_back(model(matmul))) for matmul in (sw.matmul, jnp.matmul))
    assert_close(ours(*operands), theirs(*operands))
    assert traffic(ours, *operands).bytes <= traffic(theirs, *operands).bytes


@each_jit
def test_a_result_on_a_part_may_leave_the_jit(jit):
    def both(x, w):
        return (stacked := x.reshape(4, -1, 5)), sw.matmul(stacked, w)

    mesh, x, w = make_mesh(AxisType.Auto, x=8), random(48, 5), random(5, 7)
    assert_close(
        jit(both)(put(x, mesh, P("x")), w), (x.reshape(4, 12, 5), (x @ w).reshape(4, 12, 7))
    )


@each_jit
def test_operands_on_two_meshes_of_the_same_devices(jit):
    line, grid = make_mesh(AxisType.Auto, x=8), make_mesh(AxisType.Auto, r=2, c=4)
    a, b = random(6, 5), random(5, 12)
    operands = put(a, line, P()), put(b, grid, P(None, "c"))
    assert_close(jit(sw.matmul)(*operands), a @ b)
    assert kinds(jit(sw.matmul), *operands) == []
    assert has_sharding(sw.matmul(*operands), grid, P(None, "c"))


@each_jit
def test_a_size_that_the_axis_does_not_divide_takes_a_part(jit):
    shapes = []

    @sw.partitioned("i j -> i j", need_replication_factors="j")
    def running_sum(x):
        shapes.append(x.shape)
        return jnp.cumsum(x, 1)

    x = random(64, 5)
    result = jit(lambda x: running_sum(x[:60]).sum(1))(
        put(x, make_mesh(AxisType.Auto, x=8), P("x"))
    )
    assert_close(result, np.cumsum(x[:60], 1).sum(1))
    assert (15, 5) in shapes


def test_parts_lower_for_a_tpu_and_export(axis_type):
    operands = scaled_operands(make_mesh(axis_type, x=2, y=4))
    jitted = sw.jit(sw.partitioned(BLOCKS)(scaled_matmul))
    compiled = jitted.trace(*operands).lower(lowering_platforms=("tpu",)).compile()
    assert_close(compiled(*operands), scaled_matmul(*SCALED), 1e-4)
    assert_close(jax.export.export(jitted)(*operands).call(*operands), scaled_matmul(*SCALED), 1e-4)


def test_inside_a_shard_map_an_axis_stays_whole():
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    op = sw.partitioned(BLOCKS)(scaled_matmul)
    mapped = jax.shard_map(
        op, mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P("x"), axis_names={"x"}
    )
    assert_close(jax.jit(mapped)(*scaled_operands(mesh)), scaled_matmul(*SCALED), 1e-4)
