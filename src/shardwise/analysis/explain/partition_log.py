"""Logs the `partition` callbacks of a program while it compiles.

XLA inlines a per-device function into the program under the op's own name, so afterwards nothing
tells its collectives from the reshards around it. We therefore label its collectives, and mark its
operands and results with an operation that XLA soon simplifies away. In XLA's dump of the freshly
partitioned program, the reshards are the instructions that lead to and from those marks.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef

from shardwise._reasons import stated_reason
from shardwise.analysis.explain.hlo import Instruction
from shardwise.shardings.decoding import decode_uneven
from shardwise.shardings.specs import Spec, block_count, to_partition_spec, to_spec

LABEL = re.compile(r"\bshardwise_(\d+)_")


@dataclass(frozen=True)
class ArrayShardings:
    """An operand or a result: the sharding that `partition` received, and the one it returned."""

    name: str
    shape: tuple[int, ...]
    received: Sharding
    returned: Sharding
    mesh: Mesh

    @property
    def changed(self) -> bool:
        return not self.received.is_equivalent_to(self.returned, len(self.shape))

    def describe(self, sharding: Sharding) -> str:
        spec = self._spec(sharding)
        if spec is None:
            return "a sharding that no PartitionSpec describes"
        return str(to_partition_spec(spec))

    @property
    def received_block(self) -> tuple[int, ...] | None:
        spec = self._spec(self.received)
        if spec is None:
            return None
        counts = (block_count(axes, self.mesh.shape) for axes in spec)
        return tuple(math.ceil(n / count) for n, count in zip(self.shape, counts, strict=True))

    def _spec(self, sharding: Sharding) -> Spec | None:
        rank = len(self.shape)
        if isinstance(sharding, NamedSharding):
            # JAX ignores unreduced axes in what a callback returns.
            return to_spec(PartitionSpec(*sharding.spec.partitions), rank)
        if self.mesh.empty:
            return None
        spec = decode_uneven(sharding, rank, self.mesh.shape)
        nearest = NamedSharding(self.mesh, to_partition_spec(spec))
        return spec if sharding.is_equivalent_to(nearest, rank) else None


@dataclass(frozen=True, eq=False)
class PartitionCall:
    operands: list[ArrayShardings]
    results: list[ArrayShardings]


class Label(NamedTuple):
    """What an instruction is to a `partition` call. Its name holds its index in the log."""

    call: int
    role: str  # "operand", "result" or "collective"
    position: int = 0
    reason: str | None = None


@dataclass(eq=False)
class PartitionLog:
    calls: list[PartitionCall]
    labels: list[Label]

    def location(self, label: Label) -> ir.Location:
        """XLA names an instruction after its location, and inlining keeps the name."""
        if label not in self.labels:
            self.labels.append(label)
        return ir.Location.name(f"shardwise_{self.labels.index(label)}_")

    def label_of(self, instruction: Instruction) -> Label | None:
        match = LABEL.search(f"{instruction.name} {instruction.op_name}")
        return self.labels[int(match[1])] if match else None


@contextmanager
def logging_partition_calls(callback_infos: Sequence[Any]) -> Iterator[PartitionLog]:
    """Logs each call of the callbacks that `_compat.partition_holders` found."""
    log = PartitionLog([], [])
    originals = [info.partition for info in callback_infos]
    for info, partition in zip(callback_infos, originals, strict=True):
        info.partition = functools.partial(_logged_partition, log, info, partition)
    try:
        yield log
    finally:
        for info, partition in zip(callback_infos, originals, strict=True):
            info.partition = partition


def _logged_partition(
    log: PartitionLog, info: Any, partition: Callable[..., Any], *args: Any
) -> Any:
    mesh, per_device, result_shardings, operand_shardings = partition(*args)

    def array_shardings(
        noun: str, tree: PyTreeDef, received: Any, returned: Any
    ) -> list[ArrayShardings]:
        pairs = list(zip(tree.flatten_up_to(received), tree.flatten_up_to(returned), strict=True))
        names = [f"{noun} {i}" for i in range(len(pairs))] if len(pairs) > 1 else [f"the {noun}"]
        return [
            ArrayShardings(name, array.shape, array.sharding, sharding, mesh)
            for name, (array, sharding) in zip(names, pairs, strict=False)
        ]

    logged = PartitionCall(
        array_shardings("operand", info.in_tree, args[-2], operand_shardings),
        array_shardings("result", info.out_tree, args[-1], result_shardings),
    )
    log.calls.append(logged)
    call = log.calls.index(logged)  # a thread that runs the function may append too

    def mark(side: str, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        marked = _mark_p.bind(*leaves, side=side, call=call, log=log)
        return jax.tree.unflatten(structure, marked)

    def marked_per_device(*operands: Any) -> Any:
        return mark("result", per_device(*mark("operand", operands)))

    return mesh, marked_per_device, result_shardings, operand_shardings


def _lower_mark(
    context: mlir.LoweringRuleContext, *values: ir.Value, side: str, call: int, log: PartitionLog
) -> list[ir.Value]:
    if side == "result":  # by now the whole per-device function has been lowered
        functions = {
            ir.StringAttr(op.attributes["sym_name"]).value: op
            for op in context.module_context.module.body.operations
            if op.operation.name == "func.func"
        }
        for op, reason in _collectives(functions["main"], functions, None):
            op.location = log.location(Label(call, "collective", reason=reason))
    # Unlike other no-ops, a bitcast to the same type is not removed before the partitioner ends.
    return [
        stablehlo.bitcast_convert(value.type, value, loc=log.location(Label(call, side, index)))
        for index, value in enumerate(values)
    ]


def _collectives(
    parent: ir.OpView, functions: Mapping[str, ir.OpView], reason: str | None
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
