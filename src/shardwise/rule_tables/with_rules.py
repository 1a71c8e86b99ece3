"""`with_rules`: a function whose custom calls and composites are partitioned by a table."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, primitives
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.fingerprint import Trace
from shardwise.rule_tables.entries import Table, checked_entry
from shardwise.rule_tables.rewriting import Rewriter, names_in


def with_rules(
    fn: Callable[..., Any], table: Mapping[str, str | Rule | Callable[..., Any]]
) -> Callable[..., Any]:
    """Partitions the custom calls, composites and primitives in a function that you cannot edit.

    Finds each `jax.ffi.ffi_call` by its target, and each `jax.lax.composite` or primitive by its
    name, also inside jit, scan, while, cond, remat and both passes of a `custom_jvp` or
    `custom_vjp`. Those that the table lists are partitioned as by `partitioned`. Where you own the
    call, prefer to use `partitioned` there.

    Most libraries make their custom call from a primitive of their own, such as klujax's
    `solve_f64`. List that primitive, with a rule for its operands as `jax.make_jaxpr` shows them.
    It keeps the library's derivatives, if `grad` is outside `with_rules`.

    `fn` is traced, so it must return what it changes. Arguments that are not arrays are static. On
    Explicit axes a listed call's result becomes split in its type, and JAX may then refuse a later
    operation that `fn` wrote for a whole array; `jax.sharding.auto_axes` around the new function
    avoids that.

    Args:
        fn: The function. It is not changed.
        table: For each target or name, an entry of one of two kinds.

            - A rule, for a custom call or a primitive: a string, a `Rule`, or a function that
              returns one from the operands (each a `ShapeDtypeStruct`) and the call's attributes
              or the primitive's parameters (as keywords). The call keeps its layouts, aliases and
              attributes, and gets the local shapes.
            - A `partitioned` op, which replaces the call and gets its operands, and its attributes
              as static keywords. For a composite, make it of the composite or of its decomposition:
              either way each device runs one composite of the same name, version and attributes.

    Warns:
        UserWarning: If an entry matches nothing. The warning lists the names that were found.

    Example:
        >>> def softmax(x):
        ...     return jax.nn.softmax(x)
        >>> model = jax.lax.composite(softmax, "my.softmax")
        >>> op = sw.partitioned("b v -> b v", need_replication_factors=("v",))(softmax)
        >>> sw.with_rules(model, {"my.softmax": op})(jnp.ones((4, 2))).shape
        (4, 2)
    """
    if not callable(fn) or not isinstance(table, Mapping):
        raise TypeError(
            "with_rules takes a function and a mapping, such as {'target': 'i -> i'}, but got a "
            f"{type(fn).__name__} and a {type(table).__name__}."
        )
    entries = {name: checked_entry(name, entry) for name, entry in table.items()}
    executables = Cache()

    @functools.wraps(fn, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = list(filter(_is_array, leaves))
        static = tuple(None if _is_array(leaf) else leaf for leaf in leaves)

        def call_fn(*arrays: jax.Array) -> object:
            given = iter(arrays)
            leaves = [next(given) if leaf is None else leaf for leaf in static]
            args, kwargs = jax.tree.unflatten(tree, leaves)
            results = fn(*args, **kwargs)
            _refuse_updates(arrays, jax.tree.leaves((args, kwargs)))
            return results

        closed, returned = _trace(call_fn, arrays)
        _warn_of_unmatched(entries, closed)
        program = Trace(jax.make_jaxpr(lambda *xs: Rewriter(entries).run(closed, xs))(*arrays))

        def with_rules_applied(*arrays: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(program.closed.jaxpr, program.closed.consts, *arrays)

        executable = jax.jit(with_rules_applied)
        # The fingerprint leaves out custom rules, which a transformation of this call would use.
        is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
        if not (program.closes_over_tracer or (is_traced and program.fingerprint.has_rules)):
            key = tree, static, is_traced, tuple(program.closed.in_avals)
            executable = executables.get(key, lambda: executable, program.fingerprint)
        return jax.tree.unflatten(jax.tree.structure(returned), executable(*arrays))

    return rewritten


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and not isinstance(leaf, type)  # jnp.float32 has a dtype too


def _refuse_updates(given: Sequence[object], leaves: Sequence[object]) -> None:
    if not set(map(id, given)) <= set(map(id, leaves)):
        raise ValueError(
            "The function changes an array inside one of its arguments, as a Flax NNX module with "
            "BatchNorm or Dropout does, and with_rules would lose the change. Wrap a function that "
            "returns the new state: see nnx.split and nnx.merge."
        )


def _trace(function: Callable[..., object], arrays: Sequence[jax.Array]) -> tuple[ClosedJaxpr, Any]:
    trace = jax.make_jaxpr(function, return_shape=True)
    try:
        return trace(*arrays)
    except _compat.SHARDING_ERRORS:
        # Explicit axes refuse what a listed op may well handle, such as a decomposition that
        # contracts a split dimension. So trace with whole operands. `Rewriter` restores the types.
        avals = list(map(jax.typeof, arrays))
        if not any(aval.sharding.mesh.explicit_axes for aval in avals):
            raise
    return trace(*(a.update(sharding=a.sharding.update(spec=PartitionSpec())) for a in avals))


def _warn_of_unmatched(table: Table, closed: ClosedJaxpr) -> None:
    if table.keys() <= names_in(closed, derivatives=False):
        return
    found = names_in(closed, derivatives=True)
    if unmatched := table.keys() - found:
        of_jax = {p.name for p in vars(primitives).values() if isinstance(p, Primitive)}
        warnings.warn(  # noqa: B028
            f"The table's entries {sorted(unmatched)} match nothing. The function's custom calls, "
            f"composites and primitives are {sorted(found - of_jax)}, and JAX's own "
            f"{sorted(found & of_jax)}. If a primitive makes the custom call, list the primitive."
        )
