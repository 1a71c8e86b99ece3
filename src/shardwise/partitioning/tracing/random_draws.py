"""Finds a kernel that would draw the same random numbers for different blocks.

On one device it draws for the whole array. If it draws fewer on a block, from a key that the
devices share, each of them repeats the others' dropout mask or samples.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from shardwise.partitioning.tracing.dependencies import Labels, Scan, dependencies
from shardwise.shardings.specs import Axes, AxisSizes

_DRAWS = ("random_bits", "random_gamma", "random_split", "rng_bit_generator")


class _Draw(NamedTuple):
    size: int  # counting each step of a scan that changes the key
    varying: Labels  # among them the mesh axes along which the key may differ


def repeats_of_a_draw(
    whole: Jaxpr, on_blocks: Jaxpr, operand_axes: Sequence[Axes], axis_sizes: AxisSizes
) -> float:
    """How many different blocks get the same random numbers. It is 1 if no two do."""
    repeats = 1.0
    for primitive, of_blocks in _draws(on_blocks, operand_axes).items():
        of_whole = _draws(whole, operand_axes)[primitive]
        if len(of_whole) != len(of_blocks):  # as with a Python loop. Pair only those that changed
            common = {draw.size for draw in of_whole} & {draw.size for draw in of_blocks}
            of_whole = [draw for draw in of_whole if draw.size not in common]
            of_blocks = [draw for draw in of_blocks if draw.size not in common]
        for needed, draw in zip(of_whole, of_blocks, strict=False):
            keys = math.prod(size for axis, size in axis_sizes.items() if axis in draw.varying)
            repeats = max(repeats, needed.size / max(draw.size * keys, 1))
    return repeats


def shared_key_error(name: str, factor: str) -> ValueError:
    return ValueError(
        f"The kernel of {name} draws random numbers for its block from a key that other blocks "
        "share, so they would all get the same numbers. Pass a key for each row, as an operand "
        f"with the pattern {factor!r}, and vmap the draw. Or make those keys in the kernel, with "
        f"jax.random.fold_in and each row's position, mesh_axes.offset({factor!r}) + "
        "jnp.arange(rows). Put a factor along which one key draws in need_replication_factors."
    )


def _draws(jaxpr: Jaxpr, operand_axes: Sequence[Axes]) -> dict[str, list[_Draw]]:
    """Each primitive's draws, in program order."""
    draws = defaultdict(list)
    for equation, labels in dependencies(jaxpr, operand_axes):
        if equation.primitive.name in _DRAWS:
            steps = math.prod(scan.length for scan in labels if isinstance(scan, Scan))
            size = math.prod(cast(ShapedArray, equation.outvars[-1].aval).shape)
            draws[equation.primitive.name].append(_Draw(steps * size, labels))
    return draws
