"""`fftn`, `ifftn`, `rfftn` and `irfftn`: one partitioned op, and the rule that it needs."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardwise.ops.fft.forecast import with_forecasts
from shardwise.ops.fft.kernel import transform_block
from shardwise.ops.fft.result_sharding import destination_dims, result_spec
from shardwise.ops.fft.transform import Transform, describe
from shardwise.ops.promotion import standard_promotion
from shardwise.partitioning.partitioned import builtin
from shardwise.partitioning.rule.rule import Rule
from shardwise.shardings.known import known_sharding, mesh_of
from shardwise.shardings.out_sharding import OutSharding, resolve
from shardwise.shardings.specs import Axes, to_open_spec, to_partition_spec, to_spec


def fftn(
    a: ArrayLike,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: str | None = None,
    *,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The discrete Fourier transform of a sharded array, which stays sharded.

    It gives the values of `jnp.fft.fftn`, in the same order, and raises the same errors. Prefer it
    whenever a transformed dimension is split, since `jnp.fft.fftn` then gathers the array. A slab
    costs one all-to-all, pencils cost two, and split batch dimensions cost nothing.

    **The result's sharding.** Batch dimensions keep their mesh axes. Those of the transformed
    dimensions shift one place to the left, and the first dimension's go to the last:
    `P("x", "y", None)` becomes `P("y", None, "x")`. If they do not divide the sizes there, they
    shift on until they do, at worst back to where they were. `ifftn` shifts to the right, so a
    round trip restores the sharding.

    On Auto axes under jit, the shift must be chosen before the operand's sharding is known. It
    goes one place, among those dimensions that the same mesh axes divide. So on a 2×4 mesh the
    axes of a 100×100×50 array swap between its first two dimensions. Pencils then take three
    all-to-alls, or two larger ones.

    **Gathers.** Mesh axes that the result cannot take are gathered. That happens only if `s` gives
    it sizes that they do not divide, or on Auto axes under jit if several axes share a dimension
    and together do not divide the one that they shift to. `out_sharding` avoids the latter. A long
    1-D transform stays split, for three all-to-alls.

    Args:
        a: The array, sharded in any way.
        s: The length of each transformed dimension, to which `a` is cropped or padded with zeros.
        axes: The dimensions to transform. The default is the last `len(s)`, or all.
        norm: `"backward"` (the default), `"ortho"` or `"forward"`.
        out_sharding: Another sharding for the result. The transform finds its own way there,
            which often costs less than resharding afterwards.

    Example:
        >>> mesh = jax.make_mesh((2, 4), ("x", "y"))
        >>> a = jax.device_put(jnp.ones((8, 16, 32)), NamedSharding(mesh, P("x", "y")))
        >>> sw.fftn(a).sharding.spec
        P('y', None, 'x')
        >>> sw.explain(sw.fftn, a).kinds
        ['all-to-all', 'all-to-all']
    """
    return _transform(jnp.fft.fftn, a, s, axes, norm, out_sharding)


def ifftn(
    a: ArrayLike,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: str | None = None,
    *,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The inverse of `fftn`, with the values of `jnp.fft.ifftn`.

    Its arguments and costs are those of `fftn`. Mesh axes shift to the right, so
    `P("y", None, "x")` becomes `P("x", "y", None)`.
    """
    return _transform(jnp.fft.ifftn, a, s, axes, norm, out_sharding)


def rfftn(
    a: ArrayLike,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: str | None = None,
    *,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The transform of a real, sharded array, with the values of `jnp.fft.rfftn`.

    Its arguments are those of `fftn`, and it moves about half as much data. The last of `axes`
    keeps `n // 2 + 1` frequencies. That is usually odd, so this half dimension is left whole.

    **The result's sharding.** The mesh axes of all transformed dimensions go, in order, to the
    transformed dimension that follows the first split one, skipping the half dimension. So
    `P("x", None, None)` becomes `P(None, "x", None)` with one all-to-all, and `P("x", "y", None)`
    becomes `P(None, ("x", "y"), None)` with two. If together the axes divide no such dimension,
    they shift as in `fftn`. Failing that, each goes to the first dimension with room, batch
    dimensions last.

    Under jit on a mesh of Auto axes, a 3-D transform does the same if its first two sizes are
    multiples of the number of devices. In any other case with Auto axes, a mixed mesh included,
    the axes shift as in `fftn` but skip the half dimension: `P("x", "y", None)` becomes
    `P("y", "x", None)`. On a 2×4 mesh that sends about a third more than the way to slabs. In a
    time loop, which could stay in slabs, it sends about 2.3 times as much. Where the sizes allow
    it, `out_sharding=P(None, ("x", "y"))` gives the slabs.

    **Gathers.** Beyond the cases of `fftn`, a mesh axis is gathered if no dimension of the result
    has room for it, and in a real transform of a 1-D array. On Auto axes under jit, a mesh axis
    that splits the last of `axes` is also gathered, unless `out_sharding` says where it should go.

    Example:
        >>> mesh = jax.make_mesh((2, 4), ("x", "y"))
        >>> a = jax.device_put(jnp.ones((8, 16, 32)), NamedSharding(mesh, P("x", "y")))
        >>> jax.typeof(sw.rfftn(a))
        ShapedArray(complex64[8,16@(x,y),17])
    """
    return _transform(jnp.fft.rfftn, a, s, axes, norm, out_sharding)


def irfftn(
    a: ArrayLike,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: str | None = None,
    *,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The inverse of `rfftn`, with the values of `jnp.fft.irfftn`.

    Give `s` if the last length is odd. Mesh axes move as in `rfftn`, so in three dimensions
    `P(None, "x", None)` returns to `P("x", None, None)`. But `P(None, ("x", "y"), None)` does not
    record whether the field was in pencils, and becomes the slab `P(("x", "y"), None, None)` with
    one all-to-all. `out_sharding=P("x", "y")` restores the pencils with two.

    So on Explicit pencils `a + irfftn(rfftn(a))` raises a `ShardingTypeError`, and needs that
    `out_sharding`. In a time loop, it is cheaper to keep `a` in slabs: a round trip then takes two
    all-to-alls, and not four.

    Example:
        >>> mesh, pencils = jax.make_mesh((2, 4), ("x", "y")), P("x", "y")
        >>> a = jax.device_put(jnp.ones((8, 16, 32)), NamedSharding(mesh, pencils))
        >>> spectrum = sw.rfftn(a, out_sharding=P(None, ("x", "y")))
        >>> jax.typeof(sw.irfftn(spectrum))
        ShapedArray(float32[8@(x,y),16,32])
        >>> jax.typeof(a + sw.irfftn(spectrum, out_sharding=pencils))
        ShapedArray(float32[8@x,16@y,32])
    """
    return _transform(jnp.fft.irfftn, a, s, axes, norm, out_sharding)


def _transform(
    reference: Callable[..., jax.Array],
    a: ArrayLike,
    s: Sequence[int] | None,
    axes: Sequence[int] | None,
    norm: str | None,
    out_sharding: OutSharding,
) -> jax.Array:
    if not (isinstance(a, ArrayLike) or hasattr(a, "__jax_array__")):
        raise TypeError(
            f"{reference.__name__} needs an array, but got a {type(a).__name__}. "
            "Convert it with jnp.asarray."
        )
    a = jnp.asarray(a)
    s, axes = (None if ints is None else tuple(map(operator.index, ints)) for ints in (s, axes))
    transform = describe(reference, jax.ShapeDtypeStruct(a.shape, a.dtype), s, axes, norm)
    if not transform.dims:
        a = reference(a, axes=())  # which only converts the dtype

    sharding = known_sharding(a)
    if out_sharding is None and sharding is not None:
        spec = result_spec(transform, to_spec(sharding.spec, a.ndim), sharding.mesh.shape)
        out_sharding = to_partition_spec(spec)
    resolved = resolve(out_sharding, transform.result_shape, [a])

    # A result dimension reuses an operand's factor only if XLA is to choose its axes. Otherwise it
    # gets its own factor, so that the kernel finds the requested axes in `mesh_axes`.
    out_spec = (None,) * a.ndim if resolved is None else to_open_spec(resolved.spec, a.ndim)
    factors = [f"out{dim}" for dim in range(a.ndim)]
    for dim, to in destination_dims(transform, mesh_of([a]).shape).items():
        if out_spec[to] is None:
            factors[to] = f"in{dim}"
    op = partial(fft, transform=transform, factors=tuple(factors), out_sharding=out_sharding)
    return with_forecasts(op, a, transform) if resolved is None else op([], a)


def _rule(
    forecasts: Sequence[object], a: object, transform: Transform, factors: tuple[str, ...]
) -> Rule:
    operand = [f"in{dim}" for dim in range(len(factors))]
    patterns = ", ".join(" ".join(operand) for _ in (*forecasts, a))
    return Rule(
        f"{patterns} -> {' '.join(factors)}",
        permutation_factors=(*operand, *factors),
        share_axes=product({*operand} - {*factors}, {*factors} - {*operand}),
    )


@builtin(_rule, static_argnames=("transform", "factors"))
@standard_promotion()
def fft(
    forecasts: list[jax.Array],
    a: jax.Array,
    transform: Transform,
    factors: tuple[str, ...],
    mesh_axes: Mapping[str, Axes],
) -> jax.Array:
    """`forecasts` are never read. They only guide propagation: see `with_forecasts`."""
    source = tuple(mesh_axes[f"in{dim}"] for dim in range(a.ndim))
    return transform_block(a, transform, source, tuple(mesh_axes[factor] for factor in factors))
