"""The guard refuses a kernel whose fingerprint differs, so an unchanged one must never differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import tpu as pltpu

import shardwise as sw
from shardwise.partitioning.tracing.context import without_trace_caches
from shardwise.partitioning.tracing.fingerprint import Trace
from tests.partitioning import state

TYPE = jax.ShapeDtypeStruct((8, 8), np.float32)


def pallas(x, n):
    def body(x_ref, out_ref, scratch):
        scratch[...] = x_ref[...]
        out_ref[...] = scratch[...]

    spec = pl.BlockSpec((4, 8), lambda i: (i // n, 0))
    return pl.pallas_call(
        body,
        TYPE,
        grid=(2,),
        in_specs=[spec],
        out_specs=spec,
        scratch_shapes=[pltpu.VMEM((4, 8), np.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )(x)


def hand_partitioned(x, n):
    op = custom_partitioning(lambda x: x * n)
    op.def_partition(lambda *_: None, sharding_rule="i j -> i j")
    return op(x)


def with_a_ref(x, n):
    ref = jax.new_ref(x)
    ref[0] += n
    return ref[...]


def long_array(n):
    return np.where(np.arange(5000) == 2500, n, 0).astype(np.float32)


# Each computes something else for another n.
KERNELS = {
    "literal": lambda x, n: x * n,
    "sign of zero": lambda x, n: x * (0.0 if n == 1 else -0.0),
    "deep in a constant": lambda x, n: x[0, 0] * long_array(n),
    "device constant": lambda x, n: x * jax.device_put(np.full(8, n)),
    "constant behind jit": lambda x, n: jax.jit(lambda x: x[0, 0] * long_array(n))(x),
    "wiring": lambda x, n: (lambda a, b: a - b if n == 1 else b - a)(x + 1, x * 2),
    "key": lambda x, n: x * jax.random.normal(jax.random.key(n), x.shape),
    "scan": lambda x, n: lax.scan(lambda c, row: (c * n, row), x[0], x),
    "while": lambda x, n: lax.while_loop(lambda x: x[0, 0] < n, lambda x: x + 1, x),
    "cond": lambda x, n: lax.cond(x[0, 0] > 0, lambda: x, lambda: x * n),
    "platform": lambda x, n: lax.platform_dependent(x, cpu=lambda x: x * n, default=jnp.sin),
    "remat": lambda x, n: jax.checkpoint(
        lambda x: checkpoint_name(x * n, "a"),
        policy=jax.checkpoint_policies.save_only_these_names("a"),
    )(x),
    "custom_vjp": lambda x, n: state.behind_custom_vjp(lambda x: jax.nn.relu(x * n))(x),
    "custom_vmap": lambda x, n: jax.custom_batching.sequential_vmap(lambda x: x * n)(x),
    "solve": lambda x, n: jnp.linalg.solve(x * n, x),
    "scatter and sort": lambda x, n: jnp.sort(x.at[jnp.array([n])].max(1.0)),
    "reduce": lambda x, n: lax.reduce(x, 0.0, lambda a, b: a + n * b, (0,)),
    "convolution": lambda x, n: lax.conv(x[None, None], x[None, None, :2, :2], (n, n), "SAME"),
    "ffi attribute": lambda x, n: jax.ffi.ffi_call("target", TYPE)(x, table=long_array(n), o={}),
    "composite": lambda x, n: lax.composite(lambda x, **_: x, "a.b")(x, table=long_array(n)),
    "pallas index map": pallas,
    "custom_partitioning": hand_partitioned,
    "callback": lambda x, n: jax.pure_callback(lambda x: x, TYPE, x * n),
    "io callback": lambda x, n: io_callback(lambda x: x, TYPE, x * n),
    "print": lambda x, n: jax.debug.print(f"{n} {{}}", x),
    "ref": with_a_ref,
    "nested op": lambda x, n: sw.partitioned("i j -> i j")(lambda x: x * n)(x),
    "attention": lambda x, n: sw.dot_product_attention(*[x[:, None]] * 3, scale=n),
    "gradient": lambda x, n: jax.grad(lambda x: jax.nn.softmax(x * n)[0, 0])(x),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_structure_differs_exactly_if_the_kernel_does(name):
    def structure(n):
        with without_trace_caches():
            return Trace(jax.make_jaxpr(lambda x: KERNELS[name](x, n))(TYPE)).fingerprint.structure

    assert structure(1) == structure(1) != structure(2)


def test_an_eager_call_never_runs_an_earlier_calls_callback():
    read, assign = state.in_another_module()

    @sw.partitioned("i j -> i j")
    def scaled(x):
        scale = np.float32(read())
        return jax.pure_callback(lambda x: x * scale, TYPE, x)

    for scale in (2, 3):
        assign(scale)
        assert scaled(np.ones((8, 8), np.float32))[0, 0] == scale
