"""Keeps the persistent compilation cache from confusing two kernels.

The cache's key is taken before `partition` runs, so nothing that the kernel does is in it. All it
holds is the address of the callback, which Python reuses and which a JAX flag removes.
"""

import functools
import hashlib
import uuid
from collections.abc import Iterator
from itertools import islice, permutations

import jax
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, PartitionSpec

from shardwise._compat import text_with_constants
from shardwise.partitioning.planning.plan import is_allowed
from shardwise.partitioning.rule.signature import Assignment, Signature
from shardwise.partitioning.tracing.building import plain_type
from shardwise.partitioning.tracing.collectives import permute_in_mesh_order
from shardwise.partitioning.tracing.context import without_trace_caches
from shardwise.partitioning.tracing.jaxprs import edited, evaluate
from shardwise.partitioning.tracing.op import Op, Split, attempt
from shardwise.shardings.specs import AxisSizes

_ATTRIBUTE = "shardwise.kernels"
_MOST_PROGRAMS = 100


def add_cache_tag(module: ir.Module, op: Op, mesh: AbstractMesh) -> None:
    """Tags the module, whose attributes are in the key but not in the compiled program.

    A tag may be random, and processes that run programs which differ at all can hang.
    """
    attributes = module.operation.attributes
    earlier = ir.StringAttr(attributes[_ATTRIBUTE]).value if _ATTRIBUTE in attributes else ""
    attributes[_ATTRIBUTE] = ir.StringAttr.get(earlier + _tag(op, mesh))


def _tag(op: Op, mesh: AbstractMesh) -> str:
    """A tag that two lowerings share only if the kernel behaves alike however it is split."""
    # With the address in the key another process never hits, so hashing would be wasted.
    if not jax.config.jax_remove_custom_partitioning_ptr_from_cache_key:
        return uuid.uuid4().hex
    if op.is_builtin:
        return op.cache.get(("tag", mesh), lambda: _hash_of_every_program(op, mesh))
    with without_trace_caches():
        return _hash_of_every_program(op, mesh)


def _hash_of_every_program(op: Op, mesh: AbstractMesh) -> str:
    axis_sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    assignments = list(islice(_assignments(op.signature, axis_sizes, {}), _MOST_PROGRAMS + 1))
    if len(assignments) > _MOST_PROGRAMS:
        return uuid.uuid4().hex
    reductions = [(sorted(result.reduced), result.reduction) for result in op.signature.results]
    halos = [array.halos for array in op.signature.operands + op.signature.results]
    digest = hashlib.sha256(repr((reductions, halos, assignments)).encode())
    for assignment in assignments:
        program = attempt(_program, op, assignment, mesh)
        if isinstance(program, Exception):  # so the kernel's behaviour is unknown
            return uuid.uuid4().hex
        digest.update(program.encode())
    return digest.hexdigest()


def _assignments(
    signature: Signature, axis_sizes: AxisSizes, chosen: Assignment
) -> Iterator[Assignment]:
    if len(chosen) == len(signature.splittable):
        yield chosen
        return
    name = signature.splittable[len(chosen)].name
    for length in range(len(axis_sizes) + 1):
        for axes in permutations(axis_sizes, length):
            if is_allowed(signature, extended := {**chosen, name: axes}, axis_sizes):
                yield from _assignments(signature, axis_sizes, extended)


def _program(op: Op, assignment: Assignment, mesh: AbstractMesh) -> str:
    """The kernel's StableHLO, which unlike a printed jaxpr holds its constants in full."""
    closed = op.trace_unguarded(Split.of(assignment, mesh)).closed
    closed = edited(closed, functools.partial(permute_in_mesh_order, axis_sizes=mesh.shape))
    mapped = jax.shard_map(
        lambda *blocks: evaluate(closed, blocks),
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    with op.context.with_settings(), jax.sharding.use_abstract_mesh(mesh):
        return text_with_constants(jax.jit(mapped).trace(*map(plain_type, closed.in_avals)))
