"""The route for Auto axes: `custom_partitioning`, with a rule and all three callbacks."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding

from shardwise.partitioning.op import NO_MESH, Op, calls_host
from shardwise.partitioning.per_device import per_device_function, plan_op
from shardwise.partitioning.placement import Wishes, open_specs
from shardwise.partitioning.plan import Plan, make_plan, result_specs
from shardwise.partitioning.signature import UNNAMED, Array, Factor, Signature
from shardwise.shardings.decoding import decode
from shardwise.shardings.specs import AxisSizes, Spec, to_partition_spec


def with_callbacks(op: Op, mesh: AbstractMesh, wishes: Wishes) -> Callable[..., Sequence[Any]]:
    """The op as a function that XLA will call back to partition."""
    axis_sizes = dict(mesh.shape)

    def specs(arrays: Sequence[jax.ShapeDtypeStruct]) -> list[Spec]:
        return [decode(array.sharding, array.shape, axis_sizes) for array in arrays]

    def shardings(specs: Sequence[Spec]) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(mesh, to_partition_spec(spec)) for spec in specs)

    def infer(_: Any, operands: Any, __: Any) -> tuple[NamedSharding, ...]:
        wished = open_specs(op, wishes)
        return shardings(result_specs(op.signature, axis_sizes, specs(operands), wished))

    def propagate(_: Any, results: Any) -> tuple[Any, ...]:
        return tuple(result.sharding for result in results)

    def partition(_: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        arriving, wanted = specs(operands), specs(results)
        with jax.sharding.use_abstract_mesh(NO_MESH):
            plan = _workable_plan(op, axis_sizes, arriving, wanted)
        function = per_device_function(op, plan, axis_sizes)

        def per_device(*blocks: jax.Array) -> tuple[jax.Array, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return tuple(function(*blocks))

        return mesh, per_device, shardings(wanted), shardings(arriving)

    def whole(*operands: jax.Array) -> tuple[jax.Array, ...]:
        # With several devices JAX only asks this for its types, and refuses one with constants.
        return tuple(
            jax.lax.full(result.shape, 0, dtype)
            for result, dtype in zip(op.signature.results, op.result_dtypes, strict=True)
        )

    rule, sizes = shardy_rule(op.signature)
    call = custom_partitioning(whole)
    call.def_partition(
        partition,
        infer_sharding_from_operands=infer,
        propagate_user_sharding=propagate,
        decode_shardings=False,
        sharding_rule=rule,
        **sizes,
    )
    return call if op.signature.operands else lambda: op.run({}, {}, ())


def shardy_rule(signature: Signature) -> tuple[str, dict[str, int]]:
    """The signature in Shardy's notation, and the sizes that it asks for.

    Shardy only propagates, so the factors' kinds are left out. A dimension that should take no
    part gets a factor of its own.
    """
    fresh = count()
    names: dict[str, str] = {}
    plain: set[str] = set()
    compound: dict[str, int] = {}

    def dimension(factors: tuple[Factor, ...]) -> str:
        kept = [factor for factor in factors if factor.size != 1]  # refused in brackets
        if not kept or any(factor.name == UNNAMED or factor.size == 0 for factor in kept):
            return f"own{next(fresh)}"
        # A factor in brackets has one size, so one that changes size is linked only outside them.
        words = [
            f"own{next(fresh)}"
            if len(kept) > 1 and factor.name in resized
            else names.setdefault(factor.name, f"f{len(names)}")
            for factor in kept
        ]
        if len(kept) == 1:
            plain.update(words)
            return words[0]
        compound.update(zip(words, (factor.size for factor in kept), strict=True))
        return f"({' '.join(words)})"

    def side(arrays: tuple[Array, ...]) -> str:
        return ", ".join(" ".join(map(dimension, array.dims)) for array in arrays)

    factors = {f for array in signature.operands + signature.results for f in array.factors}
    resized = {f.name for f in factors for g in factors if f.name == g.name and f != g}
    text = f"{side(signature.operands)} -> {side(signature.results)}"
    return text, {name: size for name, size in compound.items() if name not in plain}


def _workable_plan(op: Op, axis_sizes: AxisSizes, arriving: Any, wanted: Any) -> Plan:
    """The plan; or, if the kernel fails at its local shapes, one that leaves the kernel whole.

    The caller did not choose these shapes, and XLA would turn an exception into an internal error.
    """
    try:
        plan = plan_op(op, axis_sizes, arriving, wanted)
        if calls_host(op.trace(plan.factor_axes, axis_sizes)):
            raise RuntimeError("a host callback crashes inside custom_partitioning")
    except Exception as error:
        warnings.warn(  # noqa: B028
            f"The kernel of {op.name} fails on the blocks that XLA chose for it, so every device "
            f"runs it whole. Mend it, or put the factor that it cannot split in "
            f"need_replication_factors. The failure was {type(error).__name__}: {error}"
        )
        return make_plan(replace(op.signature, splittable=()), axis_sizes, arriving, wanted)
    return plan
