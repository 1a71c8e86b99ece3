"""`sw.jit` beside `jax.jit`: the same arguments, caches and errors."""

import functools
import gc
import inspect
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, put
from tests.partitioning.examples import layer, sharded_layer
from tests.partitioning.jit.comparison import W, X


def repeated(x, w, times=1, *, negate=False):
    """Its docstring."""
    total = sum(sharded_layer(x, w) for _ in range(times))
    return {"total": -total if negate else total, "nothing": None}


@pytest.mark.parametrize(
    "static",
    [{"static_argnums": 2}, {"static_argnums": [-1]}, {"static_argnames": "times"}],
    ids=str,
)
def test_static_arguments(operands, static):
    function = sw.jit(**static)(repeated)
    for times in (2, 3):
        assert_close(function(*operands, times)["total"], times * layer(X, W))


def test_keyword_arguments(operands):
    function = sw.jit(repeated, static_argnames=("times", "negate"))
    result = function(w=operands[1], x=operands[0], negate=True, times=2)
    assert_close(result, {"total": -2 * layer(X, W), "nothing": None})


@pytest.mark.parametrize("donate", [{"donate_argnums": 0}, {"donate_argnames": "x"}], ids=str)
def test_donation(auto, donate):
    x = put(X, auto, P("x"))
    result = sw.jit(lambda x, w: x + sharded_layer(x, w @ w.T), **donate)(x, W)
    assert x.is_deleted()
    assert_close(result, X + layer(X, W @ W.T))


def test_out_shardings_reach_the_op(auto, operands):
    function = sw.jit(sharded_layer, out_shardings=NamedSharding(auto, P("x", "y")))
    assert has_sharding(function(*operands), auto, P("x", "y"))
    assert kinds(function, *operands) == ["reduce-scatter"]


def test_compiler_options_reach_xla(operands):
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        sw.jit(sharded_layer, compiler_options={"no_such_option": True})(*operands)


@pytest.mark.parametrize("keep_unused, count", [(False, 2), (True, 3)])
def test_unused_arguments(operands, keep_unused, count):
    function = sw.jit(lambda unused, x, w: sharded_layer(x, w), keep_unused=keep_unused)
    (main,) = (
        line for line in function.lower(X, *operands).as_text().split("\n") if "@main" in line
    )
    assert main.count("%arg") == count
    assert_close(function(X, *operands), layer(X, W))


def test_refs_keys_and_closed_over_arrays(auto, operands):
    x, w = operands
    closed_over = jax.new_ref(put(np.zeros((12, 20), "f"), auto, P("x")))

    def accumulate(total, x, key):
        noise = sw.partitioned("i -> i")(jax.vmap(jax.random.normal))(jax.random.split(key, 12))
        total[...] += sharded_layer(x, w) + noise[:, None]
        closed_over[...] += sharded_layer(x, W)

    totals = [jax.new_ref(put(np.ones((12, 20), "f"), auto, P("x"))) for _ in range(2)]
    for jit, total in zip((sw.jit, jax.jit), totals, strict=True):
        for _ in range(2):
            jit(accumulate)(total, x, jax.random.key(0))
    assert_close(totals[0][...], totals[1][...])
    assert_close(closed_over[...], 4 * layer(X, W))


def test_weak_types_are_kept():
    assert jax.typeof(sw.jit(lambda x: x * 2)(1.0)).weak_type


def test_as_a_method(operands):
    class Model:
        w = W

        @sw.jit(static_argnums=0)
        def apply(self, x):
            return sharded_layer(x, self.w)

        def plain(self, x):
            return sharded_layer(x, self.w)

    model = Model()
    assert_close(model.apply(operands[0]), layer(X, W))
    first, second = sw.jit(model.plain), sw.jit(model.plain)  # equal, but two objects
    del first
    gc.collect()
    assert_close(second(operands[0]), layer(X, W))


def test_it_looks_like_the_function(operands):
    function = sw.jit(repeated)
    assert (function.__name__, function.__doc__) == ("repeated", "Its docstring.")
    assert inspect.signature(function) == inspect.signature(repeated)
    assert function.eval_shape(*operands)["total"].shape == (12, 20)
    assert function.trace(*operands).out_info["total"].shape == (12, 20)
    assert "module @jit_repeated" in function.lower(*operands).as_text()
    assert_close(function.lower(*operands).compile()(*operands)["total"], layer(X, W))


def test_it_traces_and_compiles_as_often_as_jax_jit(auto, operands, caplog):
    def counts(jit):
        traces = []

        def function(x, w):
            traces.append(x.shape)
            return sharded_layer(x, w)

        found = []
        by_rows = put(X, auto, P("y")), operands[1]
        for args in [operands, operands, by_rows, operands, (X[:4], operands[1])]:
            caplog.clear()
            with jax.log_compiles():
                jit(function)(*args)
            found.append((len(traces), caplog.text.count("Finished XLA compilation")))
        jit(function).lower(*operands)
        jit(function).clear_cache()
        jit(function)(*operands)
        return found, len(traces)

    assert counts(sw.jit) == counts(jax.jit) == ([(1, 1), (1, 0), (1, 1), (1, 0), (2, 1)], 3)


def test_a_repeated_call_runs_no_python(operands):
    function = sw.jit(lambda x, w: sharded_layer(x, w))
    function(*operands)
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    function(*operands)
    sys.setprofile(None)
    assert calls == []


def test_it_does_not_keep_the_function_alive(operands):
    def function(x, w):
        return sharded_layer(x, w)

    sw.jit(function)(*operands)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_threads_may_share_it(auto):
    function = sw.jit(lambda x, w: sharded_layer(x, w))
    specs = [P("x"), P("y"), P(None, "x"), P(None, "y")] * 2

    def lowered(spec):
        return "all_reduce" in function.lower(put(X, auto, spec), W).as_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lowered, specs)) == [False, False, True, True] * 2


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda f: jax.grad(lambda x, w: f(x, w).sum()),
        lambda f: lambda x, w: jax.vmap(f, (0, None))(x[None], w),
        lambda f: lambda x, w: jax.vmap(lambda scale: scale * f(x, w))(jnp.ones(3)),
    ],
    ids=["jit", "grad", "vmap", "closed over"],
)
def test_inside_a_transformation_it_is_jax_jit(operands, transform):
    assert_close(transform(sw.jit(sharded_layer))(*operands), transform(layer)(X, W))


def test_with_jit_disabled(operands):
    function = sw.jit(lambda x, w: sharded_layer(x, w) if x[0, 0] == X[0, 0] else None)
    with jax.disable_jit():
        assert_close(function(*operands), layer(X, W))


@pytest.mark.parametrize("checks", [jax.checking_leaks, jax.enable_checks, jax.debug_key_reuse])
def test_with_jaxs_checks(operands, checks):
    with checks(True) if checks is jax.debug_key_reuse else checks():
        assert_close(sw.jit(lambda x, w: sharded_layer(x, w))(*operands), layer(X, W))


def test_debug_nans_names_the_operation(operands):
    function = sw.jit(lambda x, w: jnp.log(sharded_layer(x, w)))
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="encountered in log"):
        function(*operands)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda jit: jit(3),
        lambda jit: jit(repeated, static_argnames="unknown"),
        lambda jit: jit(repeated, donate=0),
        lambda jit: jit(repeated)(X, W, 2),
        lambda jit: jit(repeated)(X, "text"),
        lambda jit: jit(repeated)(X),
        lambda jit: jit(repeated, static_argnums=2)(X, W, [2]),
        lambda jit: jit(functools.partial(lambda result: result, "text"))(),
    ],
)
def test_mistakes_get_the_errors_of_jax_jit(mistake):
    def error(jit):
        with pytest.raises((TypeError, ValueError)) as raised:
            mistake(jit)
        return raised.type, str(raised.value).split("\n")[:3]

    assert error(sw.jit) == error(jax.jit)


CACHED = """
import sys, jax, numpy as np, shardwise as sw
from tests.partitioning.examples import layer_by_hand

jax.config.update("jax_num_cpu_devices", 2)
jax.monitoring.register_event_listener(lambda event, **_: "cache_hits" in event and print("hit"))
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((4, 6), "f"), jax.NamedSharding(mesh, jax.P(None, "x")))
for scale in map(float, sys.argv[1:]):
    op = sw.partitioned("i j -> i j")(lambda x: x * scale)
    scaled, _ = sw.jit(lambda x: (op(x), layer_by_hand()(x, x.T)))(x)
    print(np.asarray(scaled)[0, 0])
"""


def test_the_persistent_cache_needs_no_flag(tmp_path):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def printed(*scales):
        command = [sys.executable, "-c", CACHED, *scales]
        return subprocess.check_output(command, env=os.environ | settings, text=True).split()

    assert printed("2") == ["2.0"]
    assert printed("3", "2") == ["3.0", "hit", "2.0"]
