"""A pseudo-spectral time step in a `scan`, beside jaxDecomp and beside its own floor.

The step is one of the Allen-Cahn equation, du/dt = laplacian(u) + u - u³. Its state is the
spectrum, so it has one inverse transform, for the cube, and one forward transform.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwise as sw
from benchmarks.fft import PENCILS, pencils
from benchmarks.reporting import MIB, save_table
from benchmarks.timing import STEPS, interleaved, repeated

ROUNDS = {128: 21, 256: 7}
DT = 1e-3
XY = ("x", "y")


def allen_cahn(forward, inverse, size, spectrum):
    """The field is a cube, so the spectrum's dimensions may be in any order."""
    frequencies = np.fft.fftfreq(size, 1 / size).astype(np.float32)
    i, j, k = (jnp.exp(-DT * frequencies[:n] ** 2) for n in spectrum.shape)
    u = inverse(spectrum)
    return (spectrum + forward(DT * (u - u**3))) * i[:, None, None] * j[:, None] * k


def transforms():
    """Each contender's forward and inverse transform."""
    found = {
        "Shardwise": (sw.rfftn, sw.irfftn),
        "Shardwise, spectrum transposed": (
            lambda u: sw.rfftn(u).transpose(1, 2, 0),
            lambda spectrum: sw.irfftn(spectrum.transpose(2, 0, 1)),
        ),
        "Shardwise, through pencils": (sw.rfftn, partial(sw.irfftn, out_sharding=PENCILS)),
    }
    try:
        import jaxdecomp
    except ImportError:
        return found
    return found | {"jaxDecomp": (jaxdecomp.pfft3d, lambda z: jaxdecomp.pifft3d(z).real)}


def exchanges_alone(block):
    """The two all-to-alls of a step, on pieces that need no packing."""
    for _ in range(2):
        block = lax.all_to_all(block, XY, 0, 0)
    return block


def transforms_alone(block):
    """The four local transforms of a step, each on dimensions that are already the last."""
    planes, size, half = block.shape
    lines = jnp.fft.ifft(block.reshape(planes, half, size))
    block = jnp.fft.rfft2(jnp.fft.irfft2(lines.reshape(block.shape)))
    return jnp.fft.fft(block.reshape(lines.shape)).reshape(block.shape)


def compare(size, rounds):
    values = np.random.default_rng(0).standard_normal((size,) * 3, np.float32)
    u = jax.device_put(values, pencils((2, 4)))
    on_one_device = repeated(partial(allen_cahn, jnp.fft.rfftn, jnp.fft.irfftn, size))
    expected = np.fft.irfftn(on_one_device(jnp.fft.rfftn(values)))

    loops = {}
    for name, (forward, inverse) in transforms().items():
        loop, spectrum = repeated(partial(allen_cahn, forward, inverse, size)), jax.jit(forward)(u)
        error = np.abs(jax.jit(inverse)(loop(spectrum)) - expected).max() / np.abs(expected).max()
        assert error < 1e-4, f"{name} is off by {error}"
        loops[name] = partial(loop, spectrum)

    per_device = partial(jax.shard_map, mesh=u.sharding.mesh, in_specs=P(XY), out_specs=P(XY))
    planes = sw.rfftn(u, out_sharding=P(XY))
    pieces = jax.jit(per_device(lambda block: block.reshape(8, -1)))(planes)
    floor = {
        "the exchanges alone": partial(repeated(per_device(exchanges_alone)), pieces),
        "the local transforms alone": partial(repeated(per_device(transforms_alone)), planes),
    }
    seconds = interleaved(loops | floor, rounds)
    for name, loop in (loops | floor).items():
        report = sw.explain(loop.func, *loop.args)
        yield {
            "size": f"{size}³",
            "step": name,
            "time (ms)": round(1e3 * seconds[name] / STEPS, 1),
            "time / floor": round(seconds[name] / sum(seconds[part] for part in floor), 2),
            "all-to-alls": sum(collective.count for collective in report.collectives) // STEPS,
            "sent (MiB)": round(report.bytes / STEPS / MIB, 2),
        }


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    save_table("spectral", [row for size in ROUNDS for row in compare(size, ROUNDS[size])])


if __name__ == "__main__":
    main()
