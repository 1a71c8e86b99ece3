"""The first call of a chapter: it sets up the devices, and the style of any plots."""

import contextlib

import jax

from shardwise.notebook.plot_style import apply_plot_style


def simulate_devices(count: int = 8) -> list[jax.Device]:
    """Makes JAX run on simulated CPU devices, even where a GPU or a TPU is attached.

    Call it before anything else uses JAX. Calling it again is harmless. It also applies the
    book's Matplotlib style.

    Args:
        count: How many devices to simulate.

    Returns:
        `count` CPU devices.

    Raises:
        RuntimeError: If JAX has already started with too few of them, or on an accelerator.
    """
    _request_cpu_devices(count)
    apply_plot_style()
    jax.config.update("jax_platforms", "cpu")
    if jax.default_backend() != "cpu":
        raise _too_late(f"on the {jax.default_backend()} platform")
    return _cpu_devices(count)


def use_devices(count: int = 8) -> list[jax.Device]:
    """Finds `count` accelerators or, where there are fewer, simulates that many CPU devices.

    Call it before anything else uses JAX, and pass the result to `jax.make_mesh`. Accelerators that
    are too few stay in `jax.devices()`. Wherever there is one, matmuls are set to full precision,
    so that a comparison with NumPy holds as it does on a CPU. It also applies the book's Matplotlib
    style.

    Args:
        count: How many devices are needed.

    Returns:
        `count` devices of one platform.

    Raises:
        RuntimeError: If JAX has already started with too few devices.
    """
    _request_cpu_devices(count)
    apply_plot_style()
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")

    if jax.default_backend() == "cpu":
        return _cpu_devices(count)
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.device_count() >= count:
        return jax.devices()[:count]
    devices = _cpu_devices(count)
    # Keeps a chapter's one-device references on the platform of its mesh.
    jax.config.update("jax_default_device", devices[0])
    return devices


def _request_cpu_devices(count: int) -> None:
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    # JAX refuses the change once it has started. `_cpu_devices` then checks the count.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def _cpu_devices(count: int) -> list[jax.Device]:
    devices = jax.devices("cpu")
    if len(devices) < count:
        raise _too_late(f"with {len(devices)} of the {count} CPU devices that are needed")
    return devices[:count]


def _too_late(how: str) -> RuntimeError:
    return RuntimeError(
        f"JAX has already started {how}, and its devices cannot change afterwards. "
        "Restart the kernel, and run this cell before anything else that uses JAX."
    )
