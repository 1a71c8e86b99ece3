"""A 7-point stencil in a loop, beside hand-written halo exchanges, jaxDecomp's and `jnp.roll`.

Each step is one of the heat equation, on a periodic cube in pencils.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shardwise as sw
from benchmarks.fft import PENCILS, pencils
from benchmarks.reporting import MIB, peak_bytes, save_table
from benchmarks.timing import STEPS, interleaved, repeated

ROUNDS = {128: 51, 256: 15}
RATE = 0.1
INNER = slice(1, -1)


def heat(padded):
    centre = padded[INNER, INNER, INNER]
    neighbours = (
        (padded[:-2, INNER, INNER] + padded[2:, INNER, INNER])
        + (padded[INNER, :-2, INNER] + padded[INNER, 2:, INNER])
        + (padded[INNER, INNER, :-2] + padded[INNER, INNER, 2:])
    )
    return centre + RATE * (neighbours - 6 * centre)


@sw.partitioned("i j k, i j k, i j k -> i j k", halo=[{"i": 1}, {"j": 1}, {"k": 1}])
def heat_from_faces(along_i, along_j, along_k):
    centre = along_i[INNER]
    neighbours = (
        (along_i[:-2] + along_i[2:])
        + (along_j[:, :-2] + along_j[:, 2:])
        + (along_k[..., :-2] + along_k[..., 2:])
    )
    return centre + RATE * (neighbours - 6 * centre)


def with_roll(u):
    neighbours = sum(jnp.roll(u, 1, dim) + jnp.roll(u, -1, dim) for dim in range(3))
    return u + RATE * (neighbours - 6 * u)


def by_hand(block, corners):
    """Pads once and writes the faces in place, which is faster than any concatenation."""
    padded, rows = jnp.pad(block, 1), []
    for dim, axis in enumerate(PENCILS):
        ends = [lax.slice_in_dim(block, *span, axis=dim) for span in ((-1, None), (0, 1))]
        starts = [1, 1, 1]
        if corners and dim == 1:
            starts[0] = 0
            ends = [
                jnp.concatenate([rows[0][:, column], end, rows[1][:, column]])
                for end, column in zip(ends, (slice(-1, None), slice(0, 1)), strict=True)
            ]
        for end, shift, start in zip(ends, (1, -1), (0, block.shape[dim] + 1), strict=True):
            if axis:
                count = lax.axis_size(axis)
                end = lax.ppermute(end, axis, [(d, (d + shift) % count) for d in range(count)])
            rows.append(end)
            starts[dim] = start
            padded = lax.dynamic_update_slice(padded, end, starts)
    return heat(padded)


def contenders(mesh):
    per_device = partial(jax.shard_map, mesh=mesh, in_specs=PENCILS, out_specs=PENCILS)
    found = {
        "Shardwise": sw.partitioned("i j k -> i j k", halo=dict.fromkeys("ijk", 1))(heat),
        "Shardwise, no corners": lambda u: heat_from_faces(u, u, u),
        "by hand": per_device(partial(by_hand, corners=True)),
        "by hand, no corners": per_device(partial(by_hand, corners=False)),
        "jnp.roll": with_roll,
    }
    try:
        import jaxdecomp
    except ImportError:
        return found

    def pad(block):
        return jnp.pad(jnp.pad(block, ((0, 0), (0, 0), (1, 1)), "wrap"), ((1, 1), (1, 1), (0, 0)))

    def with_jaxdecomp(u):
        return per_device(heat)(jaxdecomp.halo_exchange(per_device(pad)(u), (1, 1), (True, True)))

    return found | {"jaxDecomp": with_jaxdecomp}


def compare(size, rounds):
    values = np.random.default_rng(0).standard_normal((size,) * 3, np.float32)
    u = jax.device_put(values, pencils((2, 4)))
    expected = repeated(with_roll)(values)

    loops = {name: repeated(step) for name, step in contenders(u.sharding.mesh).items()}
    compiled = {name: loop.lower(u).compile() for name, loop in loops.items()}
    for name, run in compiled.items():
        np.testing.assert_allclose(run(u), expected, atol=1e-5, err_msg=name)
    seconds = interleaved({name: partial(run, u) for name, run in compiled.items()}, rounds)
    for name, loop in loops.items():
        report = sw.explain(loop, u)
        yield {
            "size": f"{size}³",
            "step": name,
            "time (ms)": round(1e3 * seconds[name] / STEPS, 1),
            "time / Shardwise's": round(seconds[name] / seconds["Shardwise"], 2),
            "permutes": sum(collective.count for collective in report.collectives) // STEPS,
            "sent (KiB)": round(report.bytes / STEPS / 1024, 1),
            "memory (MiB)": round(peak_bytes(compiled[name]) / MIB, 1),
        }


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    save_table("stencil", [row for size in ROUNDS for row in compare(size, ROUNDS[size])])


if __name__ == "__main__":
    main()
