"""What a kernel reads from outside itself is what it would have read at the call."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, put, random

X = random(8, 12)
elementwise = sw.partitioned("i j -> i j")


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


def test_a_loop_variable_is_read_at_the_call(mesh):
    def chain(x):
        for factor in (2, 3):
            x = sw.partitioned("i j -> i j")(lambda block: block * factor)(x)  # noqa: B023
        return x

    assert_close(jax.jit(chain)(put(X, mesh, P("x"))), 6 * X)


@dataclasses.dataclass
class Config:
    factor: float = 1.0
    unread: object = None

    @property
    def gain(self):
        return self.factor

    def __call__(self, x):
        return x * self.gain


def in_a_variable():
    factor = None

    def assign(value):
        nonlocal factor
        factor = value

    return lambda x: x * factor, assign


def in_a_global():
    return lambda x: x * globally, lambda value: globals().update(globally=value)  # noqa: F821


def in_a_dict():
    options = {"layer": {"factor": None}}
    return lambda x: x * options["layer"]["factor"], lambda v: options["layer"].update(factor=v)


def at_the_end_of_a_list():
    factors = []
    return lambda x: x * factors[-1], factors.append


def in_a_namespace():
    options = types.SimpleNamespace()
    return lambda x: x * options.factor, lambda value: setattr(options, "factor", value)


def behind_a_property():
    config = Config()
    return lambda x: x * config.gain, lambda value: setattr(config, "factor", value)


def in_the_kernel_itself():
    config = Config()
    return config, lambda value: setattr(config, "factor", value)


HOLDERS = [in_a_variable, in_a_global, in_a_dict, at_the_end_of_a_list, in_a_namespace]
HOLDERS += [behind_a_property, in_the_kernel_itself]


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_call_sees_the_value_of_its_time(mesh, holder):
    kernel, assign = holder()
    op, x = elementwise(kernel), put(X, mesh, P("x"))

    def chain(x, factors):
        for factor in factors:
            assign(factor)
            x = op(x)
        return x

    assert_close(chain(x, [2.0, 3.0, jnp.float32(5), jnp.float32(7)]), 210 * X)
    assert_close(jax.jit(lambda x: chain(x, [2.0, 3.0, 5.0]))(x), 30 * X)
    traced = jax.jit(jax.grad(lambda factors, x: chain(x, factors).sum()))([2.0, 3.0], x)
    assert_close(traced, [3 * X.sum(), 2 * X.sum()])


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
        config = Config(2.0, unread=other)
        return elementwise(lambda x: x * config.factor)(x)

    assert kinds(scale, put(X, mesh, P("x")), put(X, mesh, P("y"))) == []


def test_what_a_kernel_logs_is_kept_and_causes_no_new_trace(mesh):
    shapes, counts, tally = [], {"traces": 0}, types.SimpleNamespace(traces=0)

    @elementwise
    def logged(x):
        shapes.append(x.shape)
        counts["traces"] += 1
        tally.traces += 1
        return x

    x = put(X, mesh, P("x"))
    logged(x)
    traces = len(shapes)
    assert shapes[-1] == (4, 12)
    logged(x)
    assert len(shapes) == counts["traces"] == tally.traces == traces
