"""Under `sw.jit`, a raw `custom_partitioning` op meets the contract that it meets under XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, make_mesh, put
from tests.partitioning.examples import layer, layer_by_hand
from tests.partitioning.jit.comparison import W, X, assert_like_the_callback_route


def test_partition_receives_what_xla_would_pass(auto, operands):
    received = []

    def partition(name, mesh, arrays, results):
        received.append((name, mesh, arrays, results))
        shardings = jax.tree.map(lambda array: array.sharding, (results, arrays))
        return mesh, lambda pair: {"sum": pair["a"] + pair["b"], "same": (pair["a"],)}, *shardings

    op = custom_partitioning(
        lambda name, pair: {"sum": pair["a"] + pair["b"], "same": (pair["a"],)}, static_argnums=(0,)
    )
    op.def_partition(partition, sharding_rule="i j, i j -> i j, i j")
    x = operands[0]
    for jit in (jax.jit, sw.jit):
        result = jit(lambda x: op("name", {"a": x, "b": -2 * x}))(x)
        assert_close(result, {"sum": -X, "same": (X,)})
    assert len(received) == 2 and received[0] == received[1]


@pytest.mark.parametrize(
    "rule",
    [
        SdyShardingRule((("m", "k"), ("k", "n")), (("m", "n"),)),
        lambda mesh, *_: f"m k, k n -> {'m' if mesh.shape['y'] == 4 else 'other'} n",
        lambda *_: ("m k, k n -> m n", {"reduction_factors": ("k",)}),
    ],
    ids=["object", "callable", "callable with options"],
)
def test_each_form_of_rule(operands, rule):
    report = assert_like_the_callback_route(layer_by_hand(sharding_rule=rule), *operands)
    assert report.kinds == ["all-reduce"]


def test_without_a_rule_the_result_is_whole(auto, operands):
    op = layer_by_hand(sharding_rule=None)
    assert_like_the_callback_route(op, *operands)
    assert has_sharding(sw.jit(op)(*operands), auto, P())


def test_partition_may_return_a_mesh_of_its_own(operands):
    own = Mesh(jax.devices("cpu"), ("all",))

    def partition(*_):
        x, w, y = (NamedSharding(own, spec) for spec in (P(None, "all"), P("all"), P()))
        return own, lambda x, w: lax.psum(layer(x, w), "all"), y, (x, w)

    op = layer_by_hand(partition=partition, decode_shardings=False)
    assert_close(sw.jit(op)(*operands), layer(X, W))


def test_a_random_key_arrives_as_its_data(auto):
    def partition(mesh, operands, _):
        rows = NamedSharding(mesh, P(operands[0].sharding.spec[0]))
        return mesh, lambda data: draw(jax.random.wrap_key_data(data)), rows, (rows,)

    draw = jax.vmap(jax.random.normal)
    op = custom_partitioning(draw)
    op.def_partition(partition, sharding_rule="i j -> i")
    keys = put(jax.random.split(jax.random.key(0), 8), auto, P("y"))
    assert assert_like_the_callback_route(op, keys).bytes == 0


def test_lower_fn_may_call_the_host(operands):
    def on_host(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    op = custom_partitioning(on_host)
    op.def_partition(
        lambda mesh, _, result: (mesh, on_host, result.sharding, (result.sharding,)),
        sharding_rule="i j -> i j",
    )
    assert_close(sw.jit(op)(operands[0]), np.sin(X))
    assert kinds(sw.jit(op), operands[0]) == []


def test_on_explicit_axes(any_mesh):
    def partition(mesh, operands, result):
        return mesh, jnp.sin, result.sharding, (result.sharding,)

    op = custom_partitioning(jnp.sin)
    op.def_partition(partition, sharding_rule="i j -> i j")
    x = put(X, any_mesh, P("x", "y"))
    with jax.set_mesh(any_mesh):
        assert_close(sw.jit(op)(x), np.sin(X))
        assert kinds(sw.jit(op), x) == []


def test_uneven_blocks_are_padded_with_zeros(operands):
    """XLA pads 22 to 24 with leftovers, which the sum over k then includes."""
    op = layer_by_hand()
    function = sw.jit(lambda x, w: op(x[:11, :22], w[:22]).sum(0))
    assert_close(function(*operands), layer(X[:11, :22], W[:22]).sum(0))
    assert set(kinds(function, *operands)) == {"all-reduce"}


def whole(mesh):
    return NamedSharding(mesh, P())


def on_another_mesh(_):
    return NamedSharding(make_mesh(AxisType.Auto, a=4, b=2), P("a"))


@pytest.mark.parametrize(
    "lower_fn, result_sharding, message",
    [
        (layer, lambda mesh: NamedSharding(mesh, P("x")), r"Mismatch in result shapes.*\(6, 20\)"),
        (lambda x, w: layer(x, w).astype(int), whole, "Mismatch in result shapes.*int32"),
        (layer, lambda _: P(), "must return a Sharding"),
        (layer, on_another_mesh, "no PartitionSpec on the returned mesh"),
    ],
)
def test_a_wrong_answer_from_partition_is_named(operands, lower_fn, result_sharding, message):
    op = layer_by_hand(
        partition=lambda mesh, *_: (mesh, lower_fn, result_sharding(mesh), (whole(mesh),) * 2)
    )
    with pytest.raises(ValueError, match=message):
        sw.jit(op)(*operands)


def test_an_exception_in_partition_keeps_its_type(operands):
    with pytest.raises(ZeroDivisionError):
        sw.jit(layer_by_hand(partition=lambda *_: 1 / 0))(*operands)


def test_two_ops_that_need_one_array_whole_each_gather_it(auto):
    """The limit that book/api.md states: XLA's callback route shares the gather."""
    whole = NamedSharding(auto, P())
    add = custom_partitioning(lambda a, b: a + b)
    add.def_partition(
        lambda mesh, *_: (mesh, jnp.add, whole, (whole, whole)), sharding_rule="m n, m n -> m n"
    )
    operands = put(X, auto, P("y")), put(X, auto, P())
    for program in (lambda a, b: (add(a, b), add(b, a))), (lambda a, b: add(add(a, b), b)):
        assert kinds(program, *operands) == ["all-gather"]
        assert kinds(sw.jit(program), *operands) == ["all-gather"] * 2
        assert_close(sw.jit(program)(*operands), jax.jit(program)(*operands))

        def gathered_once(a, b, program=program):
            return program(lax.with_sharding_constraint(a, whole), b)

        assert kinds(sw.jit(gathered_once), *operands) == ["all-gather"]


def test_moving_an_axis_after_the_op_is_an_all_to_all(auto):
    """A difference that book/api.md states: beside a callback, XLA may gather."""
    rows = NamedSharding(auto, P("y"))
    negate = custom_partitioning(lambda a: -a)
    negate.def_partition(
        lambda mesh, *_: (mesh, jnp.negative, rows, (rows,)), sharding_rule="m n -> m n"
    )
    program = sw.jit(negate, out_shardings=NamedSharding(auto, P(None, "y")))
    assert kinds(program, put(X, auto, P("y"))) == ["all-to-all"]
    assert_close(program(put(X, auto, P("y"))), -X)
