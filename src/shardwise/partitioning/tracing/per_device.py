"""The per-device function that `shard_map` and the callbacks both run.

It reshards the operands and fills their halos, and calls the kernel. Then it adds the results'
margins to the neighbours, reduces and reshards.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from shardwise import _compat
from shardwise._reasons import because
from shardwise.partitioning.planning.plan import Plan, Transfer, make_plan, useful_cuts
from shardwise.partitioning.rule.signature import Assignment, Signature, declared_name
from shardwise.partitioning.tracing.collectives import permute_in_mesh_order, reshard
from shardwise.partitioning.tracing.context import NO_MESH
from shardwise.partitioning.tracing.fingerprint import Trace
from shardwise.partitioning.tracing.halos import fold, pad
from shardwise.partitioning.tracing.jaxprs import calls_host, edited, evaluate, primitives_by_axis
from shardwise.partitioning.tracing.op import WHOLE, Arrays, Op, Split
from shardwise.partitioning.tracing.reductions import all_reduce
from shardwise.partitioning.tracing.sharing import may_share_axes
from shardwise.shardings.parts import Parts, cut_mesh, in_parts, strides_of
from shardwise.shardings.specs import Axes, Spec, block_shape, to_partition_spec


class Shardings(NamedTuple):
    """How an op's operands arrive, and how its results must leave."""

    mesh: Mesh | AbstractMesh
    in_specs: tuple[Spec, ...]
    out_specs: tuple[Spec, ...]

    @property
    def axis_sizes(self) -> dict[str, int]:
        """The axes that no enclosing `shard_map` owns."""
        mesh = self.mesh
        return {axis: size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes}

    @property
    def manual_mesh(self) -> AbstractMesh:
        return _all_manual(self.mesh.abstract_mesh)

    def named(self, specs: Sequence[Spec]) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(self.mesh, to_partition_spec(spec)) for spec in specs)

    def parts_for(self, op: Op) -> tuple["Shardings", Parts]:
        """The same shardings with the axes cut as the op's factors need, and each axis's parts."""
        specs, forward = self.in_specs + self.out_specs, op.forward_split
        cuts = useful_cuts(op.signature, self.mesh.shape, specs)
        if forward and forward.mesh.size == self.mesh.size:
            cuts = iter(strides_of(forward.mesh.shape).values())
        mesh, parts = cut_mesh(self.mesh, cuts)
        specs = tuple(in_parts(spec, parts) for spec in specs)
        return Shardings(mesh, specs[: len(self.in_specs)], specs[len(self.in_specs) :]), parts


def choose_plan(op: Op, shardings: Shardings) -> tuple[Plan, Split]:
    """Plans the op for a `shard_map` at the call. It traces it only if factors share an axis."""

    def trace(split: Split) -> Trace:
        op.declared.kept_trace(op.declared.own_part_of(split))  # `may_share_axes` reads both
        return op.kept_trace(split)

    shardings, _ = shardings.parts_for(op)
    return _plan_on(shardings.manual_mesh, op, shardings, trace)


def _plan_on(
    mesh: AbstractMesh, op: Op, shardings: Shardings, trace: Callable[[Split], Trace]
) -> tuple[Plan, Split]:
    sizes, forward, fixed = shardings.axis_sizes, op.forward_split, None

    def planned(signature: Signature, fixed: Assignment | None) -> tuple[Plan, Split]:
        options = shardings.in_specs, shardings.out_specs, op.unread
        key = signature.may_share_axes, tuple(sizes.items()), options, fixed is None
        make = functools.partial(make_plan, signature, sizes, *options, fixed)
        plan = op.cache.get(key, make, signature)
        return plan, Split.of(plan.factor_axes, mesh)

    whole: dict[str, Axes] = {f: () for f, _ in op.signature.splittable if f not in op.free_factors}
    if forward and forward.mesh.shape_tuple == mesh.shape_tuple:
        fixed = whole | forward.assignment
    elif forward and op.is_pinned and forward.factor_axes:
        raise ValueError(
            f"The gradient of {op.declared.name} is on the mesh {dict(mesh.shape)}, but its "
            f"residuals are on {dict(forward.mesh.shape)}. Move the cotangent to that mesh with "
            "jax.device_put, or wrap the op in jax.checkpoint, which keeps no residuals."
        )
    elif op.is_pinned:
        fixed = whole
    plan, split = planned(op.signature, fixed)
    if may_share_axes(op, trace, split):
        return plan, split
    return planned(op.signature.sharing_only_as_declared(), None)


def kept_split(op: Op, shardings: Shardings) -> Split:
    """The split for shardings that are known at the call. A user's kernel is traced for it now."""
    split = WHOLE if shardings.mesh.empty else choose_plan(op, shardings)[1]
    if not op.is_builtin:
        op.kept_trace(split)
    return split


def per_device(
    op: Op, shardings: Shardings, mesh: AbstractMesh, is_propagated: bool
) -> ClosedJaxpr:
    """If the kernel fails on blocks that propagation chose, and not the caller, it runs whole.

    `shardings` are those of `parts_for`, and `mesh` is their mesh as the region types it.
    """
    trace = functools.cache(op.trace)
    try:
        plan, split = _plan_on(mesh, op, shardings, trace)
        kernel = trace(split).closed
        if not mesh.manual_axes and calls_host(kernel.jaxpr):
            raise RuntimeError("a host callback crashes inside custom_partitioning")
    except Exception as error:
        if not is_propagated:
            raise
        warnings.warn(  # noqa: B028
            f"The kernel of {op.name} fails on the blocks that XLA chose for it, so every device "
            f"runs it whole. Mend it, or put the factor that it cannot split in "
            f"need_replication_factors. The failure was {type(error).__name__}: {error} "
            + " ".join(getattr(error, "__notes__", ()))
        )
        specs = shardings.axis_sizes, shardings.in_specs, shardings.out_specs
        plan = make_plan(replace(op.signature, splittable=()), *specs)
        split, kernel = WHOLE, op.whole.closed
    # A backward pass that takes residuals leaves out the forward pass's collectives.
    takes_residuals = op.is_pinned and len(op.operand_types) > len(op.declared.operand_types)
    if not op.is_builtin and not takes_residuals:
        _warn_of_unused_axes(op, kernel, split)
    split_axes = {axis: size for axis, size in shardings.axis_sizes.items() if size > 1}

    def move(block: jax.Array, transfer: Transfer) -> jax.Array:
        with because(f"{op.name}: {transfer}"):
            steps = transfer.steps
            if transfer.reduced and transfer.reduction != "sum":
                block = all_reduce(block, transfer.reduced, transfer.reduction)
                steps = tuple(step for step in steps if step.kind != "all-reduce")
            return reshard(block, steps, split_axes)

    def before_kernel(block: jax.Array, transfer: Transfer) -> jax.Array:
        reason = f"{op.name}: {transfer.name} gets its halo of "
        return pad(move(block, transfer), transfer.exchanges, reason)

    def after_kernel(block: jax.Array, transfer: Transfer) -> jax.Array:
        reason = f"{op.name}: {transfer.name} adds to its neighbours its halo of "
        return move(fold(block, transfer.exchanges, reason), transfer)

    def on_blocks(blocks: Arrays) -> Arrays:
        results = evaluate(kernel, list(map(before_kernel, blocks, plan.operands)))
        moved = map(after_kernel, results, plan.results)
        return list(map(_compat.with_weak_type_of, moved, op.result_types))

    def without_dead_code(blocks: Arrays) -> Arrays:
        # A derivative traces the whole forward pass, collectives included, and may need none of it.
        closed = jax.make_jaxpr(on_blocks)(blocks)
        live, _ = dce_jaxpr(closed.jaxpr, [True] * len(plan.results), instantiate=True)
        return jax.core.eval_jaxpr(live, closed.consts, *blocks)

    pairs = zip(op.operand_types, shardings.in_specs, strict=True)
    blocks = [x.update(shape=block_shape(x.shape, spec, mesh.shape)) for x, spec in pairs]
    region = mesh if mesh.manual_axes else NO_MESH
    closed, _ = op.context.make_jaxpr(without_dead_code, blocks, mesh.shape, region)
    return edited(closed, functools.partial(permute_in_mesh_order, axis_sizes=mesh.shape))


@functools.lru_cache
def _all_manual(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))


def _warn_of_unused_axes(op: Op, kernel: ClosedJaxpr, split: Split) -> None:
    """A factor that changes size is exempt: a pooling kernel has no other way to declare one."""
    used = primitives_by_axis(kernel.jaxpr)
    for factor, axes in split.factor_axes:
        if factor in op.signature.permuted - op.signature.resized and not used.keys() >= set(axes):
            name = declared_name(factor)
            warnings.warn(  # noqa: B028
                f"The permutation factor {name!r} of {op.declared.name} is split over {axes}, but "
                "the kernel does not use those axes, so it may have forgotten a collective. "
                f"Communicate over mesh_axes[{name!r}], or, if each block needs no other, take "
                f"{name!r} out of permutation_factors."
            )
