"""Jobs from real models, each written twice: with a Shardwise op, and as a careful `shard_map`.

`benchmarks/costs.py` tabulates what the two cost, and `tests/test_costs.py` asserts it. A job is a
function of `size`, where `size(large, small)` picks the size to compile or the size to run. It
returns our version, the peer, and the operands.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.sharding import AxisType, Mesh, NamedSharding

import shardwise as sw

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
FORWARD, BACKWARD = "forward", "backward"
AIM = 1.1  # the most that a job should cost, over its peer


class Operand(NamedTuple):
    shape: tuple[int, ...]
    spec: P = P()
    dtype: str = "float32"
    between: tuple[float, float] = (-0.5, 0.5)
    mesh: Mesh | None = None  # by default, the job's

    def sharding(self):
        return NamedSharding(self.mesh or jax.sharding.get_mesh(), self.spec)

    def abstract(self):
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.sharding())

    def random(self, rng):
        values = rng.uniform(*self.between, self.shape).astype(self.dtype)
        return jax.device_put(values, self.sharding())


class Cost(NamedTuple):
    bytes: int
    flops: int
    memory: int


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    build: Callable
    axis_type: AxisType = EXPLICIT
    mesh_shape: tuple[int, ...] = (8,)
    passes: tuple[str, ...] = (FORWARD, BACKWARD)
    is_gradient: bool = False  # whether `build` has taken the gradient itself

    @property
    def title(self):
        return f"{self.name} (Auto)" if self.axis_type == AUTO else self.name

    @contextlib.contextmanager
    def on_mesh(self):
        count = len(self.mesh_shape)
        names, types = ("x", "y")[:count], (self.axis_type,) * count
        devices = jax.devices("cpu")[: math.prod(self.mesh_shape)]
        with jax.set_mesh(jax.make_mesh(self.mesh_shape, names, types, devices=devices)):
            yield

    def in_pass(self, function, direction):
        return function if direction == FORWARD or self.is_gradient else gradient(function)

    def costs(self, direction):
        """Our cost and the peer's, at the large sizes. Nothing runs."""
        with self.on_mesh():
            *versions, operands = self.build(lambda large, small: large)
            args = [operand.abstract() for operand in operands]
            return [cost(self.in_pass(version, direction), args) for version in versions]

    def values(self):
        """Our results and the peer's, for each pass, at the small sizes."""
        with self.on_mesh():
            *versions, operands = self.build(lambda large, small: small)
            rng = np.random.default_rng(0)
            args = [operand.random(rng) for operand in operands]

            def run(version):
                return jax.jit(lambda *a: [self.in_pass(version, d)(*a) for d in self.passes])(
                    *args
                )

            return [run(version) for version in versions]


def gradient(function):
    """The gradient of the first result's sum of squares, for each operand of floats."""

    def loss(*args):
        return (jax.tree.leaves(function(*args))[0] ** 2).sum()

    def run(*args):
        floats = [i for i, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.floating)]
        return jax.grad(loss, floats)(*args)

    return run


def cost(function, args):
    jitted = jax.jit(function)
    compiled = jitted.lower(*args).compile()
    flops = int(compiled.cost_analysis().get("flops", 0))
    return Cost(
        sw.explain(jitted, *args).bytes, flops, compiled.memory_analysis().temp_size_in_bytes
    )


def stacked(layer):
    """`layer` in a loop over the first dimension of its weights, which come after the tokens."""
    return lambda x, *weights: lax.scan(lambda x, w: (layer(x, *w), None), x, weights)[0]


def indices(shape, spec, below):
    return Operand(shape, spec, "int32", (0, below))


def mlp(x, up, down):
    return jax.nn.gelu(x @ up) @ down


split_mlp = sw.partitioned("t d, d f, f e -> t e", reduction_factors="f")(mlp)


def mlp_layers(size):
    t, d, f = size((8192, 1024, 4096), (16, 6, 12))
    peer = jax.shard_map(mlp, in_specs=(P("x"), P(), P()), out_specs=P("x"))
    operands = Operand((t, d), P("x")), Operand((4, d, f)), Operand((4, f, d))
    return stacked(split_mlp), stacked(peer), operands


def tensor_parallel_mlp(size):
    t, d, f = size((16384, 4096, 16384), (16, 6, 12))
    operands = Operand((t, d), P("x")), Operand((d, f), P(None, "y")), Operand((f, d), P("y"))

    @jax.shard_map(in_specs=tuple(operand.spec for operand in operands), out_specs=P("x"))
    def peer(*blocks):
        return lax.psum(mlp(*blocks), "y")

    return split_mlp, peer, operands


def dense(x, w):
    return jnp.tanh(x @ w)


def fsdp_layers(size):
    t, d = size((16384, 1024), (256, 8))

    @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
    def peer(x, w):
        return dense(x, lax.all_gather(w, "x", tiled=True))

    ours = sw.partitioned("t d, d f -> t f")(dense)
    return stacked(ours), stacked(peer), (Operand((t, d), P("x")), Operand((4, d, d), P(None, "x")))


def microbatches(size):
    t, d, f = size((4096, 1024, 2048), (16, 6, 4))

    def add_gradients(matmul, batches, w, total):
        def step(total, x):
            return total + jax.grad(lambda w: (matmul(x, w) ** 2).sum())(w), None

        return lax.scan(step, total, batches)[0]

    def ours(batches, w):
        zeros = jax.reshard(jnp.zeros(w.shape), P(unreduced={"x"}))
        total = add_gradients(sw.matmul, batches, jax.reshard(w, P(reduced={"x"})), zeros)
        return jax.reshard(total, P())

    @jax.shard_map(in_specs=(P(None, "x"), P()), out_specs=P())
    def peer(batches, w):
        w = lax.pcast(w, "x", to="varying")
        return lax.psum(add_gradients(jnp.matmul, batches, w, jnp.zeros_like(w)), "x")

    return ours, peer, (Operand((4, t, d), P(None, "x")), Operand((d, f)))


def route(x, choices, w, axes, spare):
    """Each token times its expert's weights, or NaN if the expert has no place for it."""
    count = len(w) * lax.axis_size(axes)
    chosen = jax.nn.one_hot(choices, count, dtype=int)
    place = choices, (chosen * chosen.cumsum(0)).sum(1) - 1
    strict = {"mode": "fill", "wrap_negative_indices": False}
    slots = jnp.zeros((count, math.ceil(spare * len(x) / count), x.shape[1]), x.dtype)
    slots = slots.at[place].set(x, **strict)
    slots = lax.all_to_all(slots, axes, 0, 1, tiled=True) if axes else slots
    results = jnp.tanh(jnp.einsum("ecd,edf->ecf", slots, w))
    results = lax.all_to_all(results, axes, 1, 0, tiled=True) if axes else results
    return results.at[place].get(fill_value=jnp.nan, **strict)


def experts(size):
    t, d, spare = size((4096, 256, 2), (24, 5, 16))

    @sw.partitioned("t d, t, e d f -> t f", permutation_factors="e")
    def ours(x, choices, w, mesh_axes):
        return route(x, choices, w, mesh_axes["e"], spare)

    @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
    def peer(x, choices, w):
        return route(x, choices, w, ("x",), spare)

    return (
        ours,
        peer,
        (Operand((t, d), P("x")), indices((t,), P("x"), 16), Operand((16, d, d), P("x"))),
    )


def expert_layers(size):
    ours, peer, (x, *others) = experts(size)
    layers = [other._replace(shape=(3, *other.shape), spec=P(None, "x")) for other in others]
    return stacked(ours), stacked(peer), (x, *layers)


def grouped_matmul(size):
    t, d, f, tile = size((2048, 1024, 2048, 128), (16, 24, 32, 8))

    def multiply(x, choices, w, first):
        order, sizes = jnp.argsort(choices), jnp.bincount(choices, length=16)
        options = {"tiling": (tile,) * 3, "group_offset": jnp.int32(first), "interpret": True}
        return gmm(x[order], w, sizes, **options)[jnp.argsort(order)]

    @sw.partitioned(
        "t d, t, e d f -> t f",
        reduction_factors="e",
        multiple_of={"t": tile},
        need_replication_factors="f",
    )
    def ours(x, choices, w, mesh_axes):
        return multiply(x, choices, w, mesh_axes.offset("e"))

    @jax.shard_map(in_specs=P("x"), out_specs=P("x"), check_vma=False)
    def peer(x, choices, w):
        everyone = lax.all_gather((x, choices), "x", tiled=True)
        return lax.psum_scatter(
            multiply(*everyone, w, lax.axis_index("x") * len(w)), "x", tiled=True
        )

    return (
        ours,
        peer,
        (Operand((t, d), P("x")), indices((t,), P("x"), 16), Operand((16, d, f), P("x"))),
    )


def recurrence(size):
    t, d = size((32768, 1024), (24, 16))

    # Not `associative_scan`: JAX 0.11.2 crashes as it compiles that gradient in the peer.
    @jax.vmap
    def scan_chunks(decay, inputs):
        def step(so_far, token):
            so_far = token[0] * so_far[0], token[0] * so_far[1] + token[1]
            return so_far, so_far

        start = jnp.ones_like(decay[0]), jnp.zeros_like(inputs[0])
        return lax.scan(step, start, (decay, inputs))[1]

    def find_starts(kept, last):
        def step(state, chunk):
            return chunk[0] * state + chunk[1], state

        return lax.scan(step, jnp.zeros_like(last[0]), (kept, last))[1]

    within = sw.partitioned("c l d, c l d -> c l d, c l d", need_replication_factors="l")(
        scan_chunks
    )
    across = sw.partitioned("c d, c d -> c d", need_replication_factors="c")(find_starts)

    def ours(decay, inputs):
        kept, states = within(decay.reshape(8, -1, d), inputs.reshape(8, -1, d))
        return (states + kept * across(kept[:, -1], states[:, -1])[:, None]).reshape(t, d)

    @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
    def peer(decay, inputs):
        kept, states = scan_chunks(decay[None], inputs[None])
        summaries = lax.all_to_all((kept[:, -1], states[:, -1]), "x", 1, 0, tiled=True)
        starts = lax.all_to_all(find_starts(*summaries), "x", 0, 1, tiled=True)
        return (states + kept * starts[:, None])[0]

    return ours, peer, (Operand((t, d), P("x"), between=(0.5, 1)), Operand((t, d), P("x")))


def top_k(size):
    t, v, k = size((256, 131072, 64), (16, 96, 3))

    def candidates(chunks, first):
        values, ids = lax.top_k(chunks, k)
        return values, ids + (first + jnp.arange(chunks.shape[1]))[:, None] * chunks.shape[2]

    def best_of(values, ids):
        best, where = lax.top_k(lax.collapse(values, 1), k)
        return best, jnp.take_along_axis(lax.collapse(ids, 1), where, 1)

    @sw.partitioned("t c w -> t c k, t c k")
    def in_chunks(chunks, mesh_axes):
        return candidates(chunks, mesh_axes.offset("c"))

    def ours(logits):
        merge = sw.partitioned("t c k, t c k -> t j, t j")(best_of)
        return merge(*in_chunks(logits.reshape(t, 8, -1)))

    @jax.shard_map(in_specs=P(None, "x"), out_specs=P("x"))
    def winners(logits):
        mine = candidates(logits[:, None], lax.axis_index("x"))
        return best_of(*lax.all_to_all(mine, "x", 0, 1, tiled=True))

    return ours, lambda logits: jax.reshard(winners(logits), P()), (Operand((t, v), P(None, "x")),)


def embedding(size):
    v, d, t = size((131072, 1024, 4096), (80, 6, 16))

    def look_up(table, ids):
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    @sw.partitioned("v d, t -> t d", reduction_factors="v")
    def ours(table, ids, mesh_axes):
        return look_up(table, ids - mesh_axes.offset("v"))

    @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
    def peer(table, ids):
        ids = lax.all_gather(ids, "x", tiled=True) - lax.axis_index("x") * len(table)
        return lax.psum_scatter(look_up(table, ids), "x", tiled=True)

    return ours, peer, (Operand((v, d), P("x")), indices((t,), P("x"), v))


def block_scales(size, groups):
    m, k, n = size((64, 4096, 2048), (3, 64, 5))
    copies = max(1, jax.sharding.get_mesh().size // groups)  # devices that share a row of scales

    def multiply(x, codes, scales):
        return x @ (codes * jnp.repeat(scales, len(codes) // len(scales), 0))

    operands = (
        Operand((m, k), P(None, "x")),
        Operand((k, n), P("x"), "int8", (-127, 128)),
        Operand((groups, n), P("x") if copies == 1 else P()),
    )

    @jax.shard_map(in_specs=tuple(operand.spec for operand in operands), out_specs=P())
    def peer(x, codes, scales):
        if copies > 1:
            scales = lax.dynamic_slice_in_dim(scales, lax.axis_index("x") // copies, 1)
        return lax.psum(multiply(x, codes, scales), "x")

    rule = sw.Rule("m (b i), (b i) n, b n -> m n", reduction_factors=("b", "i"))
    return sw.partitioned(rule)(multiply), peer, operands


def stochastic_rounding(size):
    shape = size((8192, 1024), (16, 6))

    def round_randomly(x, key, first):
        def one_row(row, index):
            return jnp.floor(row + jax.random.uniform(jax.random.fold_in(key, index), row.shape))

        return jax.vmap(one_row)(x, first + jnp.arange(len(x)))

    @sw.partitioned("m n, -> m n", need_replication_factors="n")
    def ours(x, seed, mesh_axes):
        return round_randomly(x, jax.random.key(seed), mesh_axes.offset("m"))

    @jax.shard_map(in_specs=(P("x"), P()), out_specs=P("x"))
    def peer(x, seed):
        return round_randomly(x, jax.random.key(seed), lax.axis_index("x") * len(x))

    return ours, peer, (Operand(shape, P("x")), indices((), P(), 100))


def matmul_after_a_reshape(size):
    """The reshape leaves one mesh axis of 8 shared between a dimension of 4 and the next."""
    t, d = size((32768, 1024), (48, 5))

    def ours(x, w):
        return sw.matmul(x.reshape(4, -1, d), w).reshape(t, d)

    peer = jax.shard_map(jnp.matmul, in_specs=(P("x"), P()), out_specs=P("x"))
    return ours, peer, (Operand((t, d), P("x")), Operand((d, d)))


def matmul_on_two_meshes(size):
    m, k, n = size((1024, 1024, 32768), (3, 5, 24))
    line = Mesh(jax.sharding.get_mesh().devices.ravel(), ("all",), axis_types=(AUTO,))
    peer = jax.shard_map(jnp.matmul, in_specs=(P(), P(None, "y")), out_specs=P(None, "y"))
    return sw.matmul, peer, (Operand((m, k), mesh=line), Operand((k, n), P(None, "y")))


def multi_query_attention(size):
    """The queries are split by heads, and the one head of keys by tokens."""
    batch, t, s, heads, dim = size((8, 16, 8192, 32, 128), (2, 3, 40, 16, 4))
    # XLA cannot count the arithmetic of the C++ kernel.
    attend = functools.partial(sw.dot_product_attention, implementation="xla")
    by_heads, by_tokens = P(None, None, "x"), P(None, "x")

    @jax.shard_map(in_specs=(by_heads, by_tokens, by_tokens), out_specs=by_heads)
    def peer(q, k, v):
        out, lse = attend(lax.all_gather(q, "x", axis=2, tiled=True), k, v, return_lse=True)
        weight = jnp.exp(lse - lax.pmax(lax.stop_gradient(lse), "x"))[..., None]
        parts = out * weight, weight
        out, total = lax.psum_scatter(parts, "x", scatter_dimension=2, tiled=True)
        return out / total

    keys = Operand((batch, s, 1, dim), by_tokens)
    return attend, peer, (Operand((batch, t, heads, dim), by_heads), keys, keys)


def paged_attention(size):
    """The queries are split by sequences and by heads, and every device has the whole cache."""
    pages, page_size, dim, per_sequence = size((4096, 16, 128, 64), (20, 4, 6, 3))
    cache = Operand((8, pages, page_size, dim))
    operands = (
        Operand((8, 32, dim), P("x", "y")),
        cache,
        cache,
        Operand((8,), P("x"), "int32", (1, per_sequence * page_size)),
        indices((8, per_sequence), P("x"), pages),
    )

    @jax.shard_map(in_specs=tuple(operand.spec for operand in operands), out_specs=P("x", "y"))
    def peer(q, k, v, lengths, table):
        # A slice of the cache would be a copy. So view it as one head with all the pages, and
        # each of this device's two key heads as a sequence of its own.
        heads = 2 * lax.axis_index("y") + jnp.arange(2)
        table = lax.collapse(table[:, None] + pages * heads[:, None], 0, 2)
        k, v = (a.reshape(1, -1, page_size, dim) for a in (k, v))
        out = sw.paged_attention(q.reshape(len(table), -1, dim), k, v, lengths.repeat(2), table)
        return out.reshape(q.shape)

    return sw.paged_attention, peer, operands


JOBS = [
    Job("MLP, 4 layers", mlp_layers),
    Job("MLP, 4 layers", mlp_layers, AUTO, passes=(BACKWARD,)),
    Job("tensor-parallel MLP", tensor_parallel_mlp, mesh_shape=(2, 4)),
    Job("FSDP, 4 layers", fsdp_layers),
    Job("4 microbatches", microbatches, passes=(BACKWARD,), is_gradient=True),
    Job("experts", experts),
    Job("experts, 3 layers", expert_layers),
    Job("experts, 3 layers", expert_layers, AUTO, passes=(BACKWARD,)),
    Job("grouped matmul", grouped_matmul),
    Job("recurrence", recurrence),
    Job("top-k", top_k),
    Job("embedding", embedding),
    Job("32 scale blocks", functools.partial(block_scales, groups=32)),
    Job("2 scale blocks", functools.partial(block_scales, groups=2), mesh_shape=(4,)),
    Job("stochastic rounding", stochastic_rounding, passes=(FORWARD,)),
    Job("matmul after a reshape", matmul_after_a_reshape, AUTO),
    Job("matmul on two meshes", matmul_on_two_meshes, AUTO, mesh_shape=(2, 4)),
    Job("multi-query attention", multi_query_attention, passes=(BACKWARD,)),
    Job("multi-query attention", multi_query_attention, AUTO),
    Job("paged attention", paged_attention, mesh_shape=(2, 4), passes=(FORWARD,)),
]
