"""Raw `custom_partitioning` ops, of the kinds that the chapters build, and what they send."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.partitioning.examples import layer, layer_by_hand
from tests.tpu.cases import (
    ALL_TO_ALL,
    ALONG_K,
    PERMUTE,
    PRODUCT,
    REAL,
    REDUCE,
    SLAB,
    XY,
    block,
)


def by_hand(kernel, rule, lower_fn, *, result_spec=lambda spec: spec):
    """An op that leaves its operands as they are. `lower_fn` also gets the first one's spec."""

    def partition(mesh, operands, _):
        shardings = tuple(operand.sharding for operand in operands)
        spec = shardings[0].spec
        result = NamedSharding(mesh, result_spec(spec))
        return mesh, lambda *blocks: lower_fn(spec, *blocks), result, shardings

    op = custom_partitioning(kernel)
    op.def_partition(partition, sharding_rule=rule)
    return op


def fftn(z):
    return jnp.fft.fftn(z)


def fftn_of_slab(spec, z):
    z = lax.all_to_all(jnp.fft.fftn(z, axes=(1, 2)), spec[0], 1, 0, tiled=True)
    return jnp.fft.fft(z, axis=0)


def roll(u):
    return jnp.roll(u, 1, axis=1)


def roll_block(spec, u):
    size = lax.axis_size(spec[1])
    edge = lax.ppermute(u[:, -1:], spec[1], [(i, (i + 1) % size) for i in range(size)])
    return jnp.concatenate([edge, u[:, :-1]], axis=1)


layer_op = layer_by_hand()
slab_op = by_hand(fftn, "i j k -> j i k", fftn_of_slab, result_spec=lambda s: P(None, s[0]))
roll_op = by_hand(roll, "i j k -> i j k", roll_block)


def three_times(step):
    return lambda u: lax.scan(lambda u, _: (jnp.sin(step(u)), None), u, length=3)[0]


def gradients(op):
    """Of a loss, with a `custom_vjp` around the op, since the op itself has no derivative."""
    wrapped = jax.custom_vjp(lambda x, w: op(x, w))
    wrapped.defvjp(lambda x, w: (op(x, w), (x, w)), lambda xw, dy: jax.vjp(layer, *xw)[1](dy))
    return jax.grad(lambda x, w: (wrapped(x, w) ** 2).sum(), (0, 1))


SUM = {(REDUCE, ("y",)): PRODUCT * 3 / 2}

# The function with the op, the same in plain JAX, the operands, and the bytes by kind and axes.
CASES = {
    "a sum over k": (layer_op, layer, ALONG_K, SUM),
    "a custom_vjp": (gradients(layer_op), gradients(layer), ALONG_K, SUM),
    "a slab FFT": (slab_op, fftn, [SLAB], {(ALL_TO_ALL, XY): block(SLAB) * 7 / 8}),
    "a halo in a scan": (
        three_times(roll_op),
        three_times(roll),
        [REAL],
        {(PERMUTE, ("y",)): 3 * 16 * 128 * 4},
    ),
}
