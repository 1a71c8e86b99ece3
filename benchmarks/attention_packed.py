"""Causal attention over packed sequences, beside the same with a dense mask and with no packing."""

import functools
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from benchmarks.attention import random_arrays, save_table
from benchmarks.reporting import MIB, peak_bytes
from benchmarks.timing import in_a_new_process, interleaved
from shardwise.ops.attention.kernels import dispatch

TIMED, LONGEST, DOCUMENTS = 8192, 131072, 16
ROUNDS = 21
WITH_NAN, UNGUARDED = "`segment_ids`, and a NaN", "`segment_ids`, not looking for a NaN"
OPTIONS = {
    "no packing": lambda ids: {},
    "`segment_ids`": lambda ids: {"segment_ids": ids},
    "a dense mask": lambda ids: {"mask": ids[:, None, :, None] == ids[:, None, None]},
}


def both_passes(options):
    def run(q, k, v, dout, ids):
        attend = functools.partial(sw.dot_product_attention, is_causal=True, **options(ids))
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(dout)

    return jax.jit(run)


def memory():
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")
    sharding = NamedSharding(jax.make_mesh((8,), ("x",), (AxisType.Auto,)), P(None, "x"))
    operands = [jax.ShapeDtypeStruct((1, LONGEST, 8, 64), np.float32, sharding=sharding)] * 4
    operands.append(jax.ShapeDtypeStruct((1, LONGEST), np.int32, sharding=sharding))
    return {
        name: peak_bytes(both_passes(options).lower(*operands).compile()) / MIB
        for name, options in OPTIONS.items()
    }


def main():
    jax.config.update("jax_platforms", "cpu")
    rng = np.random.default_rng(0)
    starts = np.sort(rng.choice(TIMED, DOCUMENTS - 1, replace=False))
    ids = rng.permutation(DOCUMENTS)[np.searchsorted(starts, np.arange(TIMED))][None]
    operands = jax.device_put([*random_arrays(4, 1, TIMED, 4, 64), ids.astype(np.int32)])
    runs = {name: functools.partial(both_passes(f), *operands) for name, f in OPTIONS.items()}
    np.testing.assert_allclose(runs["`segment_ids`"](), runs["a dense mask"](), atol=1e-4)
    q, k, v, *others = operands
    spoiled = q, k, v.at[0, TIMED // 2].set(np.nan), *others
    runs[WITH_NAN] = functools.partial(runs["`segment_ids`"].func, *spoiled)
    # With this flag never set, XLA drops both the search for a NaN and the kernel that follows it.
    jax.clear_caches()
    with mock.patch.object(dispatch, "_in_any_example", lambda _: False):
        unguarded = both_passes(OPTIONS["`segment_ids`"]).lower(*operands).compile()
    jax.clear_caches()
    runs[UNGUARDED] = functools.partial(unguarded, *operands)
    seconds, mib = interleaved(runs, ROUNDS), in_a_new_process(memory)

    visible = np.tril(ids == ids.T).sum() / np.tri(TIMED).sum()
    rows = [
        {
            "with": name,
            "visible scores": f"{1 if name == 'no packing' else visible:.2f}",
            "time": f"{seconds[name] / seconds['no packing']:.3f}",
            "memory (MiB)": f"{mib[name]:,.0f}" if name in mib else "",
        }
        for name in runs
    ]
    save_table("attention-packed", rows)


if __name__ == "__main__":
    main()
