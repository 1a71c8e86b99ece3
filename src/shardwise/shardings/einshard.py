"""Shardings named by how many ways each dimension is split, with no mesh to set up."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from shardwise._messages import short_repr, shorten
from shardwise.shardings.constraint import constrain
from shardwise.shardings.expression import Expression, error, parse
from shardwise.shardings.known import is_staged, known_sharding
from shardwise.shardings.specs import prime_factors


def make_sharding(
    expression: str, *, n_dims: int | None = None, mesh: Mesh | AbstractMesh | None = None
) -> NamedSharding:
    """Builds a sharding from an expression in the notation of the `einshard` package.

    The left of `->` names the array's dimensions, with `...` for any that stay whole. The right
    repeats the names and says how to split them. On eight devices:

    ===================  ==========================================
    `"a b -> a2 b4"`     2 by 4 blocks
    `"a b -> a* b"`      8 blocks of rows: a star takes what is left
    `"a b -> 2 a b*"`    4 blocks of columns, 2 copies of each
    `"a b -> * a* b*"`   all stars are equal, here 2
    `"... -> * ..."`     replicated
    ===================  ==========================================

    The right is a grid of all the devices, in row-major order, so reordering it changes which
    device holds a block. It never transposes the array. Prefer a `PartitionSpec` where the roles
    of mesh axes matter, such as a fast axis within a host and a slow one between hosts.

    Args:
        expression: The expression, of up to 50,000 characters. Names consist of letters and
            underscores.
        n_dims: The array's rank. Needed only where a name follows an ellipsis on the left.
        mesh: The mesh whose axes do the splitting; each count must then be a product of its axis
            sizes. By default, that of `jax.set_mesh`. Without one, all expressions share one mesh
            with an Auto axis for each prime factor of the device count, so their arrays can meet
            in an op. Its devices follow a TPU's wiring, as in a one-axis `jax.make_mesh`. Where the
            mesh's axes do not follow the grid's order, the blocks are the same but other devices
            hold them. On the shared mesh that happens only if the device count is not a prime
            power.

    Returns:
        The sharding.

    Raises:
        ValueError: If the expression is malformed, or does not fit the rank or the devices.

    Example:
        >>> sw.make_sharding("a b -> a2 b*").shard_shape((16, 12))
        (8, 3)
    """
    if n_dims is not None and n_dims < 0:
        raise ValueError(f"n_dims cannot be negative, but it is {shorten(n_dims)}.")
    return _sharding(parse(expression), n_dims, mesh)


def einshard(
    x: jax.typing.ArrayLike, expression: str, *, mesh: Mesh | AbstractMesh | None = None
) -> jax.Array:
    """Shards an array as an expression says. See `make_sharding` for the notation.

    Eagerly it is `jax.device_put`. Under `jit` or `vmap` it is
    `jax.lax.with_sharding_constraint` on Auto axes and `jax.sharding.reshard` on Explicit ones.

    Args:
        x: The array.
        expression: How to split it.
        mesh: As for `make_sharding`, except that an array on Explicit axes keeps its own mesh if
            none is given or set, since that mesh is part of its type.

    Returns:
        An array with the values of `x`.

    Raises:
        ValueError: As for `make_sharding`, or if a dimension does not divide evenly.

    Example:
        >>> sw.einshard(jnp.ones((16, 32)), "m k -> m* k").addressable_shards[0].data.shape
        (2, 32)
    """
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(
            f"einshard takes an array and then an expression, but got a {type(x).__name__} first. "
            "For a pytree, use jax.tree.map."
        )
    parsed, shape = parse(expression), np.shape(x)
    if mesh is None and jax.sharding.get_abstract_mesh().empty and isinstance(x, jax.Array):
        typed = jax.typeof(x).sharding
        mesh = (known_sharding(x) or typed).mesh if typed.mesh.explicit_axes else None
    sharding = _sharding(parsed, len(shape), mesh)
    sizes = dict(zip(parsed.dimensions(len(shape)), shape, strict=True))
    grid = parsed.grid(math.prod(_free_axes(sharding.mesh).values()))
    for element, ways in zip(parsed.right, grid, strict=True):
        if sizes.get(element.name, 0) % ways:
            name, size = short_repr(element.name), sizes[element.name]
            cause = f"{name} has size {size}, which does not split {ways} ways"
            raise error(parsed.text, cause, element.position)

    if not is_staged(x) and isinstance(sharding.mesh, Mesh):
        placed = jax.device_put(x, sharding)
        if not is_staged(placed):  # under jit, device_put of a constant constrains nothing
            return placed
    return constrain(jnp.asarray(x), sharding)


def _sharding(
    expression: Expression, n_dims: int | None, mesh: Mesh | AbstractMesh | None
) -> NamedSharding:
    if mesh is None:
        mesh = _default_mesh()
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    names = expression.dimensions(n_dims)
    sizes = _free_axes(mesh)
    grid = expression.grid(math.prod(sizes.values()))
    split = {e.name: ways for e, ways in zip(expression.right, grid, strict=True) if e.name}

    owners = [element.name for element in expression.right]
    assignment = _assign_axes(list(sizes.values()), grid)
    if assignment is None:  # try again with all the replicated grid axes merged into one
        owners = [*split, ""]
        copies = math.prod(grid) // math.prod(split.values())
        assignment = _assign_axes(list(sizes.values()), [*split.values(), copies])
    if assignment is None:
        split_elements = [e for e in expression.right if split.get(e.name, 1) > 1]
        counts = shorten(" and ".join(f"{e.name!r} {split[e.name]} ways" for e in split_elements))
        cause = (
            f"whole axes of the mesh {sizes} cannot split {counts}; "
            "change the counts, or use a mesh with smaller axes"
        )
        raise error(expression.text, cause, split_elements[0].position)

    axes: dict[str, tuple[str, ...]] = dict.fromkeys([*names, *owners], ())
    # Under jit, JAX puts a dimension's Explicit axes before its Auto ones.
    for index, axis in sorted(enumerate(sizes), key=lambda pair: pair[1] in mesh.auto_axes):
        axes[owners[assignment[index]]] += (axis,)
    return NamedSharding(mesh, PartitionSpec(*(axes[name] or None for name in names)))


def _assign_axes(sizes: Sequence[int], counts: Sequence[int]) -> list[int] | None:
    """For each axis size, an index into `counts`, so that each count is the product of its sizes.

    The earliest count is tried first, which keeps row-major order wherever that is possible.
    Returns None if there is no such assignment.
    """
    if not sizes:
        return []
    for index, count in enumerate(counts):
        if count % sizes[0] == 0 and count not in counts[:index]:
            left = [*counts[:index], count // sizes[0], *counts[index + 1 :]]
            if (rest := _assign_axes(sizes[1:], left)) is not None:
                return [index, *rest]
    return None


def _free_axes(mesh: Mesh | AbstractMesh) -> dict[str, int]:
    """The axes that can split something: not of size 1, nor taken by a `shard_map`."""
    return {axis: n for axis, n in mesh.shape.items() if n > 1 and axis not in mesh.manual_axes}


def _default_mesh() -> Mesh | AbstractMesh:
    abstract = jax.sharding.get_abstract_mesh()
    if abstract.empty:
        return _prime_mesh()
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:  # while tracing, JAX gives out only the abstract mesh
        return abstract
    return concrete if concrete.abstract_mesh == abstract else abstract


def _prime_mesh() -> Mesh:
    default = jax.config.values["jax_default_device"]
    devices = jax.devices(getattr(default, "platform", default))
    slices: dict[int, list[jax.Device]] = {}  # a TPU's wiring ends at the edge of a slice
    for device in devices:
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    wired = [create_device_mesh((len(part),), part) for part in slices.values()]
    grid = np.concatenate(wired).reshape(prime_factors(len(devices)) or 1)
    return Mesh(grid, tuple(f"d{i}" for i in range(grid.ndim)), (AxisType.Auto,) * grid.ndim)
