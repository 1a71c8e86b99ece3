"""What a kernel reads from outside itself is what it would have read at the call."""

import contextlib
import copy
import functools
import gc
import itertools
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, put, random
from tests.partitioning import state
from tests.partitioning.state import COPIED, NOT_COPIED, WRAPPERS

pytestmark = pytest.mark.matrix

X = random(8, 12)
elementwise = sw.partitioned("i j -> i j")


def refused_if(condition):
    refusal = pytest.raises(ValueError, match=r"has changed since the call.*as an operand")
    return refusal if condition else contextlib.nullcontext()


@pytest.mark.parametrize("where", ["numpy", "one device", "sharded", "traced"])
def test_closed_over_array(mesh, where):
    w, x = random(12, 4), put(X, mesh, P("x"))

    def project(x, w):
        def helper(block):
            return block @ w

        return sw.partitioned("m k -> m n")(lambda block: helper(block))(x)

    if where == "traced":
        both = jax.jit(jax.grad(lambda x, w: jnp.sin(project(x, w)).sum(), (0, 1)))
        expected = jax.grad(lambda x, w: jnp.sin(x @ w).sum(), (0, 1))(X, w)
        assert_close(both(x, put(w, mesh, P("y"))), expected)
    else:
        held = {"numpy": w, "one device": jnp.asarray(w), "sharded": put(w, mesh, P("y"))}[where]
        assert_close(project(x, held), X @ w)
        assert_close(jax.jit(lambda x: project(x, held))(x), X @ w)


def in_a_global():
    return lambda: globally, lambda value: globals().update(globally=value)  # noqa: F821


@pytest.mark.parametrize("holder", [*COPIED, in_a_global])
def test_each_call_of_one_op_sees_the_value_of_its_time(mesh, holder):
    read, assign = holder()
    op, x = elementwise(lambda x: x * read()), put(X, mesh, P("x"))

    def chain(x, factors):
        for factor in factors:
            assign(factor)
            x = op(x)
        return x

    assert_close(chain(x, [2.0, 3.0, jnp.float32(5), jnp.float32(7)]), 210 * X)
    assert_close(jax.jit(lambda x: chain(x, [2.0, 3.0, 5.0]))(x), 30 * X)
    traced = jax.jit(jax.grad(lambda factors, x: chain(x, factors).sum()))([2.0, 3.0], x)
    assert_close(traced, [3 * X.sum(), 2 * X.sum()])


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("holder", [state.in_a_variable, *NOT_COPIED])
def test_a_changed_value_is_right_or_refused_behind_any_wrapper(mesh, axis_type, holder, wrap):
    read, assign = holder()

    def chain(x):
        for factor in (2.0, 3.0):
            assign(factor)
            x = elementwise(wrap(lambda x: x * read()))(x)
        assign(-1.0)
        return x

    def value_and_gradient(x):
        value, pull_back = jax.vjp(chain, x)
        return value, pull_back(x)[0]

    x = put(X, mesh, P("x"))
    assert_close(chain(x), 6 * X)
    is_in_a_rule = holder in state.IN_PLACE and wrap in state.RULES
    with refused_if(is_in_a_rule):  # JAX's trace of the forward rule holds the array itself
        assert_close(value_and_gradient(x), (6 * X, 6 * X))
    with refused_if(is_in_a_rule or (holder in NOT_COPIED and axis_type == AxisType.Auto)):
        assert_close(jax.jit(value_and_gradient)(x), (6 * X, 6 * X))


@pytest.mark.parametrize("holder", NOT_COPIED)
def test_an_eager_call_sees_what_the_copy_does_not(mesh, holder):
    read, assign = holder()
    op = elementwise(lambda x: x * read())
    for factor in (2.0, 3.0, 0.0, -0.0):
        assign(factor)
        for x in (X, put(X, mesh, P("x"))):
            np.testing.assert_array_equal(op(x), X * factor)
            np.testing.assert_array_equal(jax.vmap(op)(x[None])[0], X * factor)


def test_a_repeated_eager_call_traces_the_kernel_once(mesh):
    shapes = []
    op = elementwise(lambda x: shapes.append(x.shape) or x)
    for spec, block in [(P("x"), (4, 12)), (P("y"), (2, 12)), (None, (8, 12))]:
        x = put(X, mesh, spec) if spec else X
        op(x)
        shapes.clear()
        assert_close(op(x), X)
        assert shapes == [block]


def test_an_eager_call_sees_a_change_in_the_structure_of_its_results(mesh):
    read, assign = state.in_another_module()
    op, x = elementwise(lambda x: read()(x)), put(X, mesh, P("x"))
    for pack in (lambda x: x, lambda x: (x,), lambda x: {"a": x}, lambda x: {"b": x}):
        assign(pack)
        assert_close([op(x), op(x)], [pack(X)] * 2)


def test_a_rule_that_alone_has_changed_is_seen(mesh, axis_type):
    settings = types.ModuleType("settings")
    kernel = jax.custom_vjp(lambda x: x)
    kernel.defvjp(lambda x: (x, None), lambda _, g: (g * settings.scale,))
    op, x = elementwise(kernel), put(X, mesh, P("x"))

    def gradients(x):
        found = []
        for settings.scale in (2.0, 3.0):
            found += jax.vjp(op, x)[1](x)
        return found

    assert_close(gradients(x), [2 * X, 3 * X])
    with refused_if(axis_type == AxisType.Auto):
        assert_close(jax.jit(gradients)(x), [2 * X, 3 * X])


def test_a_mended_collective_is_seen_though_the_whole_kernel_traces_alike(mesh):
    helpers = types.ModuleType("helpers")
    op = sw.partitioned("i j -> i", permutation_factors="j")(
        lambda x, mesh_axes: helpers.total(x.sum(1), mesh_axes["j"])
    )
    x = put(X, mesh, P(None, "x"))
    for helpers.total, times in [(lax.pmean, 0.5), (lax.psum, 1)]:
        assert_close(op(x), times * X.sum(1))
        assert_close(jax.jit(lambda x: op(x))(x), times * X.sum(1))


def test_a_kernel_that_consumes_its_state_is_refused_unless_one_trace_is_enough(mesh):
    counter = itertools.count(2)
    op = elementwise(lambda x: x * next(counter))
    assert_close(op(X), 2 * X)
    for function in (op, jax.jit(op)):
        with refused_if(True):
            function(put(X, mesh, P("x")))


def test_a_change_between_lowering_and_compiling_runs_the_kernel_whole():
    read, assign = state.in_another_module()
    x = put(X, make_mesh(AxisType.Auto, x=2, y=4), P("x"))
    assign(2.0)
    lowered = jax.jit(elementwise(lambda x: x * read())).lower(x)
    assign(3.0)
    with pytest.warns(UserWarning, match="runs it whole.*has changed since the call"):
        assert_close(lowered.compile()(x), 2 * X)


@pytest.mark.parametrize("wrap", [state.behind_jit, state.behind_remat, state.BehindAClass])
def test_a_tracer_behind_a_wrapper(mesh, wrap):
    def loss(scale, x):
        return elementwise(wrap(lambda x: x * scale))(x).sum()

    assert_close(jax.jit(jax.grad(loss))(2.0, put(X, mesh, P("x"))), X.sum())


def test_a_kernel_that_calls_another_op(mesh):
    scale = None
    inner = elementwise(lambda x: x * scale)
    outer = elementwise(lambda x: inner(x) + 1)

    def chain(factors, x):
        nonlocal scale
        for scale in (*factors, 5.0):  # noqa: B007
            x = outer(x)
        return x.sum()

    found = jax.jit(jax.value_and_grad(chain))([2.0], put(X, mesh, P("x")))
    assert_close(found, (((2 * X + 1) * 5 + 1).sum(), [5 * X.sum()]))


def test_a_long_chain_of_objects(mesh):
    layer = None
    for index in range(3000):
        layer = types.SimpleNamespace(previous=layer, index=index)
    op, x = elementwise(lambda x: x + layer.previous.index), put(X, mesh, P("x"))
    assert_close([op(x), jax.jit(op)(x)], [X + 2998] * 2)


def test_an_op_that_has_run_can_be_deep_copied(mesh):
    op, x = elementwise(state.BehindAClass(jnp.sin)), put(X, mesh, P("x"))
    assert_close(op(x), np.sin(X))
    assert_close(copy.deepcopy({"activation": op})["activation"](x), np.sin(X))


def test_a_custom_rule_that_closes_over_an_operand(mesh):
    @sw.partitioned("i j, i j -> i j")
    def reweighted(x, weights):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (g * weights,))
        return identity(x)

    x, gradient = put(X, mesh, P("x")), jax.grad(lambda x, w: reweighted(x, w).sum())
    with jax.set_mesh(mesh):
        assert_close([gradient(x, 2 * x), jax.jit(gradient)(x, 2 * x)], [2 * X, 2 * X])


def test_a_dict_keeps_its_order(mesh):
    def model(x, w):
        steps = {"scale": lambda x: x * w, "add": lambda x: x + 1}

        def kernel(x):
            for step in steps.values():
                x = step(x)
            return x

        return elementwise(kernel)(x)

    assert_close(jax.jit(model)(put(X, mesh, P("x")), 3.0), 3 * X + 1)


def renamed(scale):
    helper = functools.wraps(jnp.negative)(lambda x: x * scale)
    return lambda x: jax.jit(helper)(x)


def behind_a_property_of_the_same_name(scale):
    holder = type("Holder", (), {"scale": property(lambda self: vars(self)["scale"])})()
    vars(holder)["scale"] = scale
    return lambda x: x * holder.scale


def in_a_list_that_holds_itself(scale):
    values = [scale]
    values.append(values)
    return lambda x: x * values[0]


@pytest.mark.parametrize(
    "make", [renamed, behind_a_property_of_the_same_name, in_a_list_that_holds_itself]
)
def test_a_copy_stands_for_the_original(mesh, make):
    def scaled(x, scale):
        held = [make(scale)]
        result = elementwise(lambda x: held[0](x))(x)
        held.clear()
        return result

    assert_close(jax.jit(scaled)(put(X, mesh, P("x")), 3.0), 3 * X)


def test_a_tracer_that_moves_to_another_variable(mesh):
    scale, shift = 1.0, 0.0
    op = elementwise(lambda x: x * scale + shift)

    def both(x, value):
        nonlocal scale, shift
        scale, shift = value, 0.0
        scaled = op(x)
        scale, shift = 1.0, value
        return scaled, op(x)

    assert_close(jax.jit(both)(put(X, mesh, P("x")), 3.0), (3 * X, X + 3))


def test_an_attribute_that_the_kernel_never_names_is_not_gathered(mesh):
    def scale(x, other):
        config = state.Config(2.0, unread=other)
        return elementwise(lambda x: x * config.scale)(x)

    assert kinds(scale, put(X, mesh, P("x")), put(X, mesh, P("y"))) == []


def test_a_global_named_like_an_attribute_is_not_an_operand(mesh, monkeypatch):
    monkeypatch.setitem(globals(), "scale", put(X, mesh, P("x")))
    config = state.Config(2.0)
    assert elementwise(lambda x: x * config.scale)(X).sharding.num_devices == 1


def test_what_a_kernel_logs_is_kept_and_causes_no_compilation(mesh, caplog):
    shapes, counts, tally = [], {"traces": 0}, types.SimpleNamespace(traces=0)

    @elementwise
    def logged(x):
        shapes.append(x.shape)
        counts["traces"] += 1
        tally.traces += 1
        return x

    x = put(X, mesh, P("x"))
    for function in (jax.jit(logged), logged):
        function(x)
        assert shapes[-1] == (4, 12)
    with jax.log_compiles():
        logged(x)
    assert "Compiling" not in caplog.text
    assert len(shapes) == counts["traces"] == tally.traces


@pytest.mark.parametrize("use", [lambda f: f, jax.jit, lambda f: lambda x: jax.vjp(f, x)[1](x)])
def test_a_dropped_op_frees_what_it_closed_over(mesh, use):
    def once():
        weights = np.ones(12, np.float32), jnp.ones(12)
        op = elementwise(lambda x: x * weights[0] * weights[1])
        jax.block_until_ready(use(op)(put(X, mesh, P("x"))))
        return list(map(weakref.ref, [op, *weights]))

    references = [once() for _ in range(3)]
    gc.collect()  # frees the op, whereupon JAX drops what it had cached for it
    gc.collect()
    assert not any(reference() is not None for reference in references[0] + references[1])


def test_no_tracer_outlives_its_trace(mesh):
    with jax.checking_leaks():
        result = jax.jit(lambda x, s: elementwise(lambda x: x * s)(x))(put(X, mesh, P("x")), 2.0)
    assert_close(result, 2 * X)
