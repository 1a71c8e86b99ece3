"""An op takes its arguments as the plain kernel does."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, put, random

X = random(8, 12)
elementwise = sw.partitioned("i j -> i j")


class Layer:
    stored = elementwise(jnp.negative)

    def __init__(self, scale):
        self.scale = scale

    @sw.partitioned("i j -> i j", static_argnums=0)
    def scaled(self, x):
        return self.scale * x

    @classmethod
    @sw.partitioned("i j -> i j", static_argnums=0)
    def doubled(cls, x):
        return 2 * x


def test_a_method(mesh):
    layer, x = Layer(2.0), put(X, mesh, P("x"))

    def chain(x, last):
        for layer.scale in (2.0, 3.0, last):
            x = layer.scaled(x)
        return x

    assert_close([chain(x, 5.0), jax.jit(chain)(x, 5.0)], [30 * X, 30 * X])
    assert_close(Layer.scaled(Layer(3.0), x), 3 * X)
    assert_close([Layer.doubled(x), layer.doubled(x)], [2 * X, 2 * X])
    assert Layer(1.0).scaled.plan(x).factor_axes["i"] == ("x",)
    assert list(inspect.signature(layer.scaled).parameters) == ["x", "out_sharding"]


def test_an_op_without_self_is_not_bound():
    assert_close(Layer(1.0).stored(X), -X)


def softmax_rule(axis):
    return sw.Rule("i j -> i j", need_replication_factors="ij"[axis])


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, axis: softmax_rule(axis),
        lambda x, *, axis: softmax_rule(axis),
        lambda x, dimension: softmax_rule(dimension),
        lambda x, axis=0: softmax_rule(axis),
        lambda x: softmax_rule(1),
        lambda *args: softmax_rule(len(args)),
    ],
)
def test_a_rule_function_gets_the_defaults_that_it_takes(mesh, rule):
    op = sw.partitioned(rule, static_argnames="axis")(lambda x, axis=1: jax.nn.softmax(x, axis))
    assert_close(op(put(X, mesh, P("x", "y"))), jax.nn.softmax(X, 1))


@pytest.mark.parametrize(
    "rule", ["i j, -> i j", lambda x, scale: f"i j, {'i' * scale.ndim} -> i j"]
)
def test_a_default_is_an_operand_if_the_rule_has_a_pattern_for_it(mesh, rule):
    op = sw.partitioned(rule)(lambda x, scale=2.0, shift=None, mode="fast": x * scale)
    x = put(X, mesh, P("x"))
    assert_close([op(x), jax.jit(op)(x), op(x, 3.0)], [2 * X, 2 * X, 3 * X])
    assert_close(elementwise(lambda x, scale=2.0: x * scale)(x), 2 * X)


@pytest.mark.parametrize("out_sharding", [None, P(None, "x"), P()])
@pytest.mark.parametrize("rule", ["i j -> i j", sw.Rule("i j -> k j", reduction_factors="i")])
def test_a_weak_result_stays_weak(mesh, rule, out_sharding):
    op = sw.partitioned(rule)(lambda x: x * 2 if rule == "i j -> i j" else x[:4] * 0)
    x = put(jnp.full((16, 12), 1.0), mesh, P("y"))
    for function in (op, jax.jit(op, static_argnames="out_sharding")):
        assert function(x, out_sharding=out_sharding).weak_type
        assert not function(x.astype(np.float32), out_sharding=out_sharding).weak_type


def test_a_ref_is_read_as_an_array(mesh):
    op, ref = elementwise(lambda ref: 2 * ref[...]), jax.new_ref(put(X, mesh, P("x")))
    with jax.set_mesh(mesh):
        assert_close([op(ref), jax.jit(op)(ref)], [2 * X, 2 * X])
        assert kinds(lambda x: op(jax.new_ref(x)), put(X, mesh, P("x"))) == []


def test_writing_to_a_ref_is_refused(mesh):
    ref = jax.new_ref(jnp.zeros((8, 12)))

    def write(ref, x):
        ref[0, 0] = x[0, 0]
        return x

    with pytest.raises(TypeError, match=r"was given a Ref.*Return the new value"):
        sw.partitioned("i j, i j -> i j")(write)(ref, X)
    closing_over = elementwise(lambda x: write(ref, x))
    for function, x in [(closing_over, put(X, mesh, P("x"))), (jax.jit(closing_over), X)]:
        with pytest.raises(TypeError, match="closes over a Ref"):
            function(x)
    closing_over(X)
    assert ref[0, 0] == X[0, 0]


def test_a_kernel_may_make_refs_of_its_own(mesh):
    @elementwise
    def incremented(x):
        ref = jax.new_ref(x)
        ref[...] += 1
        return ref[...]

    x = put(X, mesh, P("x", "y"))
    assert_close([incremented(x), jax.jit(incremented)(x)], [X + 1, X + 1])
    assert kinds(incremented, x) == []


@pytest.mark.parametrize("op", [elementwise(jnp.sin), lambda x: sw.matmul(x, jnp.eye(12))])
def test_symbolic_shapes_work_on_one_device_and_are_refused_on_more(mesh, op):
    export = jax.export.export(jax.jit(jax.grad(lambda x: op(x).sum())))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b, 12"), np.float32)
    assert_close(export(rows).call(X), jax.grad(lambda x: op(x).sum())(X))
    with pytest.raises(ValueError, match=r"symbolic shapes.*fixed sizes"):
        export(rows.update(sharding=NamedSharding(mesh, P("x"))))
