"""The per-device function that every route runs: reshard, call the kernel, sum and reshard."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from shardwise._reasons import because, stated_reason
from shardwise.partitioning import resharding
from shardwise.partitioning.op import Op, equations
from shardwise.partitioning.plan import Plan, Transfer, make_plan
from shardwise.shardings.specs import AxisSizes, Spec


def plan_op(
    op: Op, axis_sizes: AxisSizes, arriving: Sequence[Spec], wanted: Sequence[Spec]
) -> Plan:
    plan = make_plan(op.signature, axis_sizes, arriving, wanted, op.unread)
    if _reduces_across_blocks(op, plan, axis_sizes):
        unshared = replace(op.signature, may_share_axes=frozenset())
        return make_plan(unshared, axis_sizes, arriving, wanted, op.unread)
    return plan


def per_device_function(
    op: Op, plan: Plan, axis_sizes: AxisSizes
) -> Callable[..., Sequence[jax.Array]]:
    split_axes = {axis: size for axis, size in axis_sizes.items() if size > 1}

    def move(block: jax.Array, transfer: Transfer) -> jax.Array:
        with because(f"{op.name}: {transfer}"):
            return resharding.apply(block, transfer.steps, split_axes)

    def body(*blocks: jax.Array) -> Sequence[jax.Array]:
        results = op.run(plan.factor_axes, axis_sizes, list(map(move, blocks, plan.operands)))
        return list(map(move, results, plan.results))

    def without_dead_code(*blocks: jax.Array) -> Sequence[jax.Array]:
        # A derivative traces the whole forward pass, collectives included, and may need none of it.
        with op.tracing():
            traced = jax.make_jaxpr(body)(*blocks)
            live, _ = dce_jaxpr(traced.jaxpr, [True] * len(plan.results), instantiate=True)
            return jax.core.eval_jaxpr(live, traced.consts, *blocks)

    return without_dead_code


def _reduces_across_blocks(op: Op, plan: Plan, axis_sizes: AxisSizes) -> bool:
    """Whether the kernel has its own `psum` along an axis that splits two factors.

    A ring is right when its axis also splits the queries. A `psum` would add up unrelated blocks.
    The package's own kernels allow for that, and are known by the reasons that they state.
    """
    shared = {
        axis
        for axes, other_axes in combinations(plan.factor_axes.values(), 2)
        for axis in set(axes) & set(other_axes)
    }
    return bool(shared and shared & _reduced_axes(op.trace(plan.factor_axes, axis_sizes)))


def _reduced_axes(traced: ClosedJaxpr) -> set[str]:
    return {
        axis
        for equation in equations(traced.jaxpr)
        if equation.primitive.name.startswith(("psum", "pmax", "pmin"))
        and not stated_reason(str(equation.source_info.name_stack))
        for axis in equation.params["axes"]
    }
