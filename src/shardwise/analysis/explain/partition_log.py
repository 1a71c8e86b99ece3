"""Logs the `partition` callbacks of a program while it compiles.

XLA inlines a per-device function into the program under the op's own name, so afterwards nothing
tells its collectives from the reshards around it. We therefore label its collectives, and mark its
operands and results with an operation that XLA soon simplifies away. In XLA's dump of the freshly
partitioned program, the reshards are the instructions that lead to and from those marks.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, Sharding

from shardwise._reasons import stated_reason
from shardwise.analysis.explain.hlo import Instruction
from shardwise.shardings.decoding import decode_uneven
from shardwise.shardings.specs import Spec, block_count, to_partition_spec, to_spec

LABEL = re.compile(r"\bshardwise_(\d+)_")


class Label(NamedTuple):
    """What an instruction is to one call of `partition`."""

    call: object
    role: str  # "operand", "result" or "collective"
    reason: str | None = None  # for the collective, or for the array's reshard if it has one
    received_block: tuple[int, ...] | None = None


class PartitionLog:
    """The labels. An instruction's name holds the index of its label."""

    def __init__(self) -> None:
        self.labels: list[Label] = []

    def location(self, label: Label) -> ir.Location:
        """XLA names an instruction after its location, and inlining keeps the name."""
        if label not in self.labels:
            self.labels.append(label)
        return ir.Location.name(f"shardwise_{self.labels.index(label)}_")

    def label_of(self, instruction: Instruction) -> Label | None:
        match = self.labels and LABEL.search(f"{instruction.name} {instruction.op_name}")
        return self.labels[int(match[1])] if match else None


@contextmanager
def logging_partition_calls(holders: Sequence[Any]) -> Iterator[PartitionLog]:
    """Logs each call of the callbacks that `_compat.partition_holders` found."""
    log, originals = PartitionLog(), [(holder, holder.partition) for holder in holders]
    for holder, partition in originals:
        holder.partition = functools.partial(_logged_partition, log, partition)
    try:
        yield log
    finally:
        for holder, partition in originals:
            holder.partition = partition


def _logged_partition(log: PartitionLog, partition: Callable[..., Any], *args: object) -> object:
    mesh, per_device, result_shardings, operand_shardings = partition(*args)
    call = object()

    def mark(role: str, blocks: object, received: object, returned: object) -> Any:
        arrays, labels = jax.tree.leaves(received), []
        for index, sharding in enumerate(jax.tree.leaves(returned)):
            name = f"{role} {index}" if len(arrays) > 1 else f"the {role}"
            labels.append(Label(call, role, *_reshard(role, name, arrays[index], sharding, mesh)))
        leaves, tree = jax.tree.flatten(blocks)
        return jax.tree.unflatten(tree, _mark_p.bind(*leaves, labels=tuple(labels), log=log))

    def marked_per_device(*operands: object) -> object:
        results = per_device(*mark("operand", operands, args[-2], operand_shardings))
        return mark("result", results, args[-1], result_shardings)

    return mesh, marked_per_device, result_shardings, operand_shardings


def _reshard(
    role: str, name: str, array: jax.ShapeDtypeStruct, returned: Sharding, mesh: Mesh
) -> tuple[str | None, tuple[int, ...] | None]:
    """The reason for the array's reshard if it has one, and the shape of a block as received."""
    if array.sharding.is_equivalent_to(returned, array.ndim):
        return None, None
    specs = [_spec(sharding, array.ndim, mesh) for sharding in (array.sharding, returned)]
    unknown = "a sharding that no PartitionSpec describes"
    told, asked = (unknown if spec is None else to_partition_spec(spec) for spec in specs)
    change = f"from {told} to {asked}, which partition asked for"
    if role == "result":
        change = f"from {asked}, which partition returned, to {told}"
    reason = f"inserted by XLA to reshard {name} {change}"
    if specs[0] is None:
        return reason, None
    counts = (block_count(axes, mesh.shape) for axes in specs[0])
    return reason, tuple(math.ceil(n / count) for n, count in zip(array.shape, counts, strict=True))


def _spec(sharding: Sharding, rank: int, mesh: Mesh) -> Spec | None:
    if isinstance(sharding, NamedSharding):
        # JAX ignores unreduced axes in what a callback returns.
        return to_spec(sharding.spec, rank)
    if mesh.empty:
        return None
    spec = decode_uneven(sharding, rank, mesh.shape)
    nearest = NamedSharding(mesh, to_partition_spec(spec))
    return spec if sharding.is_equivalent_to(nearest, rank) else None


def _lower_mark(
    context: mlir.LoweringRuleContext, *values: ir.Value, labels: Sequence[Label], log: PartitionLog
) -> list[ir.Value]:
    if labels and labels[0].role == "result":  # by now the whole per-device function is lowered
        functions = context.module_context.symbol_table
        for op, reason in _collectives(functions["main"], functions, None):
            op.location = log.location(Label(labels[0].call, "collective", reason))
    # Unlike other no-ops, a bitcast to the same type is not removed before the partitioner ends.
    return [
        stablehlo.bitcast_convert(value.type, value, loc=log.location(label))
        for value, label in zip(values, labels, strict=True)
    ]


def _collectives(
    parent: ir.OpView, functions: ir.SymbolTable, reason: str | None
) -> Iterator[tuple[ir.Operation, str | None]]:
    """The collectives under an MLIR operation, each with the reason stated for it."""
    for op in (op for region in parent.regions for block in region for op in block):
        if "callee" in op.attributes:
            callee = functions[ir.FlatSymbolRefAttr(op.attributes["callee"]).value]
            yield from _collectives(callee, functions, stated_reason(str(op.location)) or reason)
        elif _is_collective(op):
            yield op.operation, stated_reason(str(op.location)) or reason
        else:
            yield from _collectives(op, functions, reason)


def _is_collective(op: ir.OpView) -> bool:
    if "call_target_name" in op.attributes:
        return ir.StringAttr(op.attributes["call_target_name"]).value == "ragged_all_to_all"
    return "replica_groups" in op.attributes or "source_target_pairs" in op.attributes


_mark_p = Primitive("shardwise_mark")
_mark_p.multiple_results = True
_mark_p.def_abstract_eval(lambda *avals, **_: avals)
mlir.register_lowering(_mark_p, _lower_mark, cacheable=False)
