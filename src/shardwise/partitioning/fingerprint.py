"""Keeps the persistent compilation cache from confusing two kernels.

The cache's key is taken before `partition` runs, so nothing that the kernel does is in it. All it
holds is the address of the callback, which Python reuses and which a JAX flag removes.
"""

import hashlib
import uuid
from collections.abc import Iterator
from itertools import islice, permutations
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, PartitionSpec

from shardwise._compat import text_with_constants
from shardwise.partitioning.op import Op
from shardwise.partitioning.plan import is_allowed
from shardwise.partitioning.signature import Assignment, Signature
from shardwise.shardings.specs import AxisSizes, block_shape

_ATTRIBUTE = "shardwise.kernels"
_MOST_PROGRAMS = 100


def add_fingerprint(module: Any, op: Op, mesh: AbstractMesh) -> None:
    """Tags the module, whose attributes are in the key but not in the compiled program.

    A tag may be random, and processes that run programs which differ at all can hang.
    """
    attributes = module.operation.attributes
    earlier = attributes[_ATTRIBUTE].value if _ATTRIBUTE in attributes else ""
    attributes[_ATTRIBUTE] = ir.StringAttr.get(earlier + _fingerprint(op, mesh))


def _fingerprint(op: Op, mesh: AbstractMesh) -> str:
    """A tag that two lowerings share only if the kernel behaves alike however it is split."""
    # With the address in the key another process never hits, so hashing would be wasted.
    if not jax.config.jax_remove_custom_partitioning_ptr_from_cache_key:
        return uuid.uuid4().hex
    return op.derive(_hash_of_every_program, mesh)


def _hash_of_every_program(op: Op, mesh: AbstractMesh) -> str:
    axis_sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    assignments = list(islice(_assignments(op.signature, axis_sizes, {}), _MOST_PROGRAMS + 1))
    if len(assignments) > _MOST_PROGRAMS:
        return uuid.uuid4().hex
    sums = [sorted(result.summed) for result in op.signature.results]
    digest = hashlib.sha256(repr((sums, assignments)).encode())
    for assignment in assignments:
        digest.update(_program(op, assignment, mesh).encode())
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
    blocks = [
        type_.update(shape=block_shape(array.shape, array.spec(assignment), mesh.shape))
        for array, type_ in zip(op.signature.operands, op.operand_types, strict=True)
    ]
    mapped = jax.shard_map(
        lambda *blocks: op.run(assignment, mesh.shape, blocks),
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    try:
        with op.tracing(), jax.sharding.use_abstract_mesh(mesh):
            return text_with_constants(jax.jit(mapped).trace(*blocks))
    except Exception:  # what happens then cannot be told from here
        return uuid.uuid4().hex
