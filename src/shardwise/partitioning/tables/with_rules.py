"""`with_rules`: a function whose custom calls and composites are partitioned by a table."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from shardwise.partitioning.closures import Latest, Same, snapshot
from shardwise.partitioning.op import with_replaced
from shardwise.partitioning.partitioned import PartitionedOp
from shardwise.partitioning.rule import Rule
from shardwise.partitioning.tables.entries import Table
from shardwise.partitioning.tables.rewriting import Rewriter, names_in


def with_rules(
    fn: Callable[..., Any], table: Mapping[str, str | Rule | Callable[..., Any]]
) -> Callable[..., Any]:
    """Partitions the custom calls and composites in a function that you cannot or will not edit.

    Finds each `jax.ffi.ffi_call` by its target and each `jax.lax.composite` by its name, also
    inside jit, scan, while, cond, remat and both passes of a `custom_jvp` or `custom_vjp`. Those
    that the table lists are partitioned as by `partitioned`. Where you own the call, prefer to use
    `partitioned` there.

    `fn` is traced, so it must return what it changes. Arguments that are not arrays are static. On
    Explicit axes a listed call's result becomes split in its type, and JAX may then refuse a later
    operation that `fn` wrote for a whole array; `jax.sharding.auto_axes` around the new function
    avoids that.

    Args:
        fn: The function. It is not changed.
        table: For each target or name, an entry of one of two kinds.

            A rule, for a custom call only: a string, a `Rule`, or a function that returns one from
            the operands (each a `ShapeDtypeStruct`) and the call's attributes (as keywords). The
            call keeps its layouts, aliases and attributes, and gets the local shapes.

            A `partitioned` op, which replaces the call and gets its operands, and its attributes as
            static keywords. For a composite, make it of the composite or of its decomposition:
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
    entries = Table({name: _checked(name, entry) for name, entry in table.items()})

    def with_rules_applied(call: Any, *arrays: Any) -> Any:
        tree, leaves, positions, _ = call

        def flat(*arrays: Any) -> Any:
            filled = with_replaced(leaves, dict(zip(positions, arrays, strict=True)))
            args, kwargs = tree.unflatten(filled)
            results = fn(*args, **kwargs)
            _refuse_updates(arrays, jax.tree.leaves((args, kwargs)))
            return results

        traced, returned = _trace(flat, arrays)
        _warn_of_unmatched(entries, traced)
        return jax.tree.unflatten(
            jax.tree.structure(returned), Rewriter(entries).run(traced, arrays)
        )

    # JAX remembers traces by function, and each partial is a new one.
    jitted = Latest(lambda: jax.jit(functools.partial(with_rules_applied), static_argnums=0))

    @functools.wraps(fn, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {index: leaf for index, leaf in enumerate(leaves) if _is_array(leaf)}
        static = tuple(with_replaced(leaves, dict.fromkeys(arrays)))
        call = (tree, static, tuple(arrays), tuple(map(type, static)))
        closed_over, _, state = snapshot(fn)
        return jitted.at([*state, *map(Same, closed_over)])(call, *arrays.values())

    return rewritten


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and not isinstance(leaf, type)  # jnp.float32 has a dtype too


def _refuse_updates(given: Sequence[Any], leaves: Sequence[Any]) -> None:
    if not set(map(id, given)) <= set(map(id, leaves)):
        raise ValueError(
            "The function changes an array inside one of its arguments, as a Flax NNX module with "
            "BatchNorm or Dropout does, and with_rules would lose the change. Wrap a function that "
            "returns the new state: see nnx.split and nnx.merge."
        )


def _trace(function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, Any]:
    trace = jax.make_jaxpr(function, return_shape=True)
    try:
        return trace(*arrays)
    except Exception:
        # Explicit axes refuse what a listed op may well handle, such as a decomposition that
        # contracts a split dimension. So trace as if all were whole: the types return in the run.
        avals = list(map(jax.typeof, arrays))
        if not any(aval.sharding.mesh.explicit_axes for aval in avals):
            raise
    return trace(*(a.update(sharding=a.sharding.update(spec=PartitionSpec())) for a in avals))


def _checked(name: object, entry: object) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"A table's keys are targets or composite names, as strings, not {name!r}.")
    if isinstance(entry, str):
        try:
            return Rule(entry)
        except ValueError as error:
            raise ValueError(f"In the table's entry for {name!r}: {error}") from None
    if not isinstance(entry, Rule | PartitionedOp) and not callable(entry):
        raise TypeError(
            f"The table's entry for {name!r} is {entry!r}. Give a rule, a function that returns "
            "one, or a partitioned op."
        )
    return entry


def _warn_of_unmatched(table: Table, traced: Any) -> None:
    if table.names <= names_in(traced, derivatives=False):
        return
    found = names_in(traced, derivatives=True)
    if unmatched := table.names - found:
        warnings.warn(  # noqa: B028
            f"The table's entries {sorted(unmatched)} match nothing. The function's custom calls "
            f"and composites are {sorted(found)}. An operation that becomes a custom call only "
            "when it is lowered, as jnp.linalg's do, cannot be listed."
        )
