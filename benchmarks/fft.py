"""Distributed FFTs beside `jnp.fft` and jaxDecomp: time, bytes sent and memory a device.

jaxDecomp is optional: `pip install jaxdecomp`. It runs with its defaults, so its result has its
dimensions permuted, while the others pay for NumPy's order.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from benchmarks.reporting import MIB, new_plot, peak_bytes, save_plot, save_table
from benchmarks.timing import in_a_new_process, interleaved

ROUNDS = {128: 101, 256: 21}
PENCILS = P("x", "y", None)
LARGE = (2048,) * 3
LARGE_MESHES = [(2, 4), (4, 8), (8, 16), (16, 32)]


def pencils(mesh_shape):
    # Auto axes, since jaxDecomp takes no others.
    devices = jax.devices("cpu")[: np.prod(mesh_shape)]
    mesh = jax.make_mesh(mesh_shape, ("x", "y"), (AxisType.Auto,) * 2, devices=devices)
    return NamedSharding(mesh, PENCILS)


def contenders(real):
    if real:
        found = {
            "Shardwise": partial(sw.rfftn, out_sharding=P(None, ("x", "y"), None)),
            "jnp.fft": jnp.fft.rfftn,
        }
    else:
        found = {
            "Shardwise": sw.fftn,
            "Shardwise, into a slab": partial(sw.fftn, out_sharding=P(None, None, ("x", "y"))),
            "jnp.fft": jnp.fft.fftn,
        }
    try:
        import jaxdecomp
    except ImportError:
        return found
    return found | {"jaxDecomp": jaxdecomp.pfft3d}


def check_values(name, result, expected):
    result = np.asarray(result)
    if name == "jaxDecomp":  # which has no real transform, so it returns every frequency
        result = result.transpose(2, 0, 1)[..., : expected.shape[-1]]
    error = np.abs(result - expected).max() / np.abs(expected).max()
    assert error < 1e-5, f"{name} is off by {error}"


def compare(size, real, rounds):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((size,) * 3, np.float32)
    if not real:
        values = values + 1j * rng.standard_normal(values.shape, np.float32)
    expected = np.fft.rfftn(values) if real else np.fft.fftn(values)
    a = jax.device_put(values, pencils((2, 4)))

    functions = {name: jax.jit(function) for name, function in contenders(real).items()}
    compiled = {name: function.lower(a).compile() for name, function in functions.items()}
    for name, run in compiled.items():
        check_values(name, run(a), expected)
    seconds = interleaved({name: partial(run, a) for name, run in compiled.items()}, rounds)
    for name, function in functions.items():
        report = sw.explain(function, a)
        yield {
            "size": f"{size}³",
            "transform": name,
            "time (ms)": round(1e3 * seconds[name], 1),
            "time / Shardwise's": round(seconds[name] / seconds["Shardwise"], 2),
            "sent (MiB)": round(report.bytes / MIB, 2),
            "memory (MiB)": round(peak_bytes(compiled[name]) / MIB, 2),
        }


def scaling():
    """Compiles a transform too large to run here, for more and more devices."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 512)
    rows = []
    for mesh_shape in LARGE_MESHES:
        sharding = pencils(mesh_shape)
        a = jax.ShapeDtypeStruct(LARGE, np.complex64, sharding=sharding)
        transform = jax.jit(sw.fftn)
        peak, report = peak_bytes(transform.lower(a).compile()), sw.explain(transform, a)
        rows.append(
            {
                "devices": sharding.mesh.size,
                "mesh": "×".join(map(str, mesh_shape)),
                "all-to-alls": report.kinds.count("all-to-all"),
                "sent (MiB)": round(report.bytes / MIB),
                "memory (MiB)": round(peak / MIB),
                "memory × devices (GiB)": round(peak * sharding.mesh.size / 2**30),
            }
        )
    return rows


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_logging_level", "ERROR")  # XLA warns that jnp.fft gathers
    for kind, plot in zip(("complex", "real"), new_plot(2, sharey=True), strict=True):
        rows = [row for n in ROUNDS for row in compare(n, kind == "real", ROUNDS[n])]
        save_table(f"fft-{kind}", rows)
        largest = [row for row in rows if row["size"] == "256³" and "," not in row["transform"]]
        names, times = ([row[key] for row in largest] for key in ("transform", "time (ms)"))
        plot.bar_label(plot.barh(names, times, color=["C0", "C1", "C2"]), fmt="%.0f", padding=4)
        plot.set(title=f"{kind}, 256³", xlabel="time (ms)", xlim=(0, 1.3 * max(times)))
    plot.invert_yaxis()
    save_plot("fft-time")
    save_table("fft-scaling", in_a_new_process(scaling))


if __name__ == "__main__":
    main()
