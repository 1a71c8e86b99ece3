"""Pins a traced array to a sharding, whatever the types of the mesh's axes."""

import functools

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwise.shardings.specs import only, to_partition_spec, to_spec


# Jitted, since an eager constraint on a mixed mesh would drop the Explicit axes.
@functools.partial(jax.jit, static_argnums=1)
def constrain(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """`reshard` on the Explicit axes, and `with_sharding_constraint` on the Auto ones.

    The enclosing jit then runs on the mesh's devices, even if none of its arguments is on them.
    """
    mesh, spec = sharding.mesh, to_spec(sharding.spec, x.ndim)
    explicit, auto = (
        sharding.update(spec=to_partition_spec(only(spec, axes)))
        for axes in (mesh.explicit_axes, mesh.auto_axes)
    )
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, explicit)
    if mesh.auto_axes:
        return jax.lax.with_sharding_constraint(x, auto)
    if isinstance(mesh, Mesh):  # `reshard` alone names no devices
        return jax.jit(identity, out_shardings=sharding)(x)
    return x


def typed_as(x: jax.Array, type_: jax.core.AbstractValue | jax.ShapeDtypeStruct) -> jax.Array:
    """Reshards `x` to the Explicit axes of `type_`, unless it has them already."""
    current, target = (getattr(t, "sharding", None) for t in (jax.typeof(x), type_))
    if current is None:  # a token
        return x
    rank, spec = jax.typeof(x).ndim, PartitionSpec() if target is None else target.spec
    now, wanted = ((to_spec(s, rank), s.reduced, s.unreduced) for s in (current.spec, spec))
    if now == wanted:
        return x
    mesh = current.mesh if target is None or target.mesh.empty else target.mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def identity(x: jax.Array) -> jax.Array:
    return x
