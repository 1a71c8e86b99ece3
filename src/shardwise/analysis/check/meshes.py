"""Chooses the meshes that `check` splits over."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from shardwise.shardings.specs import prime_factors

_AXES = ("x", "y")


class Meshes(NamedTuple):
    main: list[Mesh]  # the first that the function runs on gets most cases, and the others a few
    uneven: list[Mesh]  # for uneven splits
    fitted: list[Mesh]  # for sizes that `main` splits fewer than three ways


def choose_meshes(given: Mesh | None, args: Sequence[object], sizes: Sequence[int]) -> Meshes:
    """`sizes` are those of the operands' dimensions."""
    if given is not None and not isinstance(given, Mesh):
        raise TypeError(f"check runs on devices, so it needs a jax.sharding.Mesh, but got {given}.")
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args))
    named: list[Mesh | AbstractMesh | None] = [given, jax.sharding.get_mesh()]
    named += [s.mesh for s in shardings if isinstance(s, NamedSharding)]
    chosen = next((m for m in named if isinstance(m, Mesh) and not m.empty), None)
    devices = jax.local_devices() if chosen is None else list(chosen.devices.flat)
    if len(devices) == 1:
        raise ValueError(
            "check needs a mesh of several devices: on one, nothing is split and every op passes. "
            "To simulate them, call jax.config.update('jax_num_cpu_devices', 8) before JAX's "
            "first computation, and pass a mesh of jax.devices('cpu')."
        )
    if given is not None:
        return Meshes([given], [], [])
    if chosen is not None:
        return Meshes([chosen], [], _fitted(chosen, devices, sizes))

    def own(rows: int, count: int) -> Mesh:
        return Mesh(np.reshape(devices[:count], (rows, -1)), _AXES, (AxisType.Auto,) * 2)

    # A larger mesh would divide fewer sizes. But a function may be tied to all the devices.
    counts = next(count for count in (8, 4, 2) if count <= len(devices)), len(devices)
    main = [own(prime_factors(n)[0] if prime_factors(n)[1:] else 1, n) for n in counts]
    uneven = [own(1, 3)] if len(devices) >= 3 else []
    return Meshes(list(dict.fromkeys(main)), uneven, _fitted(main[0], devices, sizes))


def _fitted(like: Mesh, devices: Sequence[jax.Device], sizes: Sequence[int]) -> list[Mesh]:
    """Of two devices, each is the other's left and right neighbour, which hides a wrong ring."""
    counts = {count for count in like.axis_sizes if count > 2}
    added = []
    for size in sorted(sizes):
        divisors = (count for count in range(3, min(size, len(devices)) + 1) if size % count == 0)
        if all(size % count for count in counts) and (count := next(divisors, 0)):
            counts.add(count)
            added.append(count)
    ones = (1,) * (len(like.axis_names) - 1)
    return [
        Mesh(np.reshape(devices[:count], (*ones, count)), like.axis_names, like.axis_types)
        for count in added
    ]
