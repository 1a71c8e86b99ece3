"""Works out why each collective is there, and which line of the user's code it is for."""

import re
from functools import cached_property

from shardwise._reasons import stated_reason
from shardwise.analysis.callback_accounts import Account, CallbackAccounts
from shardwise.analysis.compilation import Compilation
from shardwise.analysis.dataflow import Dataflow
from shardwise.analysis.hlo import Instruction, Run
from shardwise.analysis.source import users_line

# The JAX primitives that communicate, by the kind of collective that each becomes.
_PRIMITIVES = {
    "all-gather": "all_gather",
    "all-reduce": "psum|pmax|pmin",
    "reduce-scatter": "reduce_scatter|psum",
    "all-to-all": "all_to_all",
    "collective-permute": "ppermute",
}
_ANY_PRIMITIVE = "|".join([*_PRIMITIVES.values(), "pbroadcast", "psend"])

_PURPOSES = {
    "sharding_constraint": "to meet a sharding constraint",
    "reshard": "to reshard an array as the code asks",
    "shard_map": "to fit an array to or from a shard_map's specs",
    "custom_partitioning": "around a custom-partitioned op; cannot tell for which array",
}


class Reasons:
    def __init__(self, compilation: Compilation):
        self._compilation = compilation
        partitioned = compilation.partitioned
        self._callbacks = partitioned and CallbackAccounts(partitioned, compilation.log)

    def of(self, kind: str, run: Run) -> Account:
        """The collective's reason and its source line."""
        collective = _named(run)
        if _is_written(kind, collective):
            reason = stated_reason(collective.op_name)
            written = f"written in the code ({_plain(collective.primitive)})"
            return reason or written, self._source(collective, *reversed(run.callers))
        if self._callbacks and (
            account := self._callbacks.written(collective) or self._callbacks.reshard(collective)
        ):
            return account
        return self._of_inserted(kind, run)

    def _of_inserted(self, kind: str, run: Run) -> Account:
        collective = _named(run)
        source = self._source(collective, *reversed(run.callers))
        is_marked = collective.label("is_spmd_generated")  # which older versions never do
        if not (is_marked or collective.op_name) and self._compilation.writes_collectives:
            return "cannot tell whether the code wrote it or XLA inserted it", source

        consumer = self._dataflow.consumer(collective)
        if kind == "all-gather" and consumer and (advice := self._missing_rule(consumer)):
            return f"inserted by XLA: {advice}", self._source(consumer) or source
        misnamed = not collective.primitive or (
            kind == "all-gather" and is_marked and self._dataflow.borrows_its_name(collective)
        )
        if misnamed and consumer and consumer.primitive:
            return f"inserted by XLA ahead of {consumer.primitive}", self._source(
                consumer
            ) or source
        if collective.primitive:
            purpose = _PURPOSES.get(collective.primitive, f"for {collective.primitive}")
            return f"inserted by XLA {purpose}", source
        if collective.op_name:  # an argument's name, or a primitive's inside a composite
            is_argument = collective.op_name in self._compilation.module.argument_names
            purpose = "to reshard" if is_argument else "for"
            return f"inserted by XLA {purpose} {collective.op_name}", source
        if not run.callers and (consumer is None or consumer.opcode == "tuple"):
            return "inserted by XLA to give an output its sharding", source
        return "inserted by XLA; cannot tell for what", source

    def _missing_rule(self, consumer: Instruction) -> str | None:
        target = consumer.find(r'custom_call_target="([^"]*)"')
        if target is None or re.search("shard_map|custom_partitioning", consumer.op_name):
            return None
        shapes = [operand.dimensions for operand in consumer.operands]
        if shapes not in self._compilation.global_operand_shapes(target):
            return None
        also = ", or with sw.with_rules if the code is not yours"
        return (
            f"the custom call {target} runs at global shape on every device. Give it a rule with "
            f"sw.partitioned{also if consumer.primitive == 'ffi_call' else ''}"
        )

    def _source(self, *candidates: Instruction) -> str | None:
        lines = (users_line(self._compilation.module.stack(c)) for c in candidates)
        return next(filter(None, lines), None)

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self._compilation.module)


def _named(run: Run) -> Instruction:
    """The collective, or the fusion around it if XLA left the name on that."""
    wrapped = run.callers and run.callers[-1].opcode in ("fusion", "async-start")
    return run.callers[-1] if wrapped and not run.instruction.op_name else run.instruction


def _is_written(kind: str, collective: Instruction) -> bool:
    if collective.label("is_spmd_generated"):
        return False
    # XLA may turn any collective into an all-reduce. Another kind under the name of a collective
    # is a reshard along the automatic axes of a partly manual region.
    pattern = _ANY_PRIMITIVE if kind == "all-reduce" else _PRIMITIVES.get(kind, _ANY_PRIMITIVE)
    return re.search(pattern, collective.primitive) is not None


def _plain(primitive: str) -> str:
    """The name under which a user calls the primitive."""
    name = re.sub(r"^unreduced_|_invariant$|_reduced$", "", primitive)
    return "psum_scatter" if name == "reduce_scatter" else name
