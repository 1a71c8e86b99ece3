"""Works out why each collective is there, and which line of the user's code it is for."""

import dataclasses
import re
from collections import Counter
from functools import cached_property

from shardwise._reasons import stated_reason
from shardwise.analysis.explain.collectives import groups_text
from shardwise.analysis.explain.compilation import Compilation
from shardwise.analysis.explain.dataflow import Dataflow
from shardwise.analysis.explain.hlo import Instruction, Occurrence
from shardwise.analysis.explain.merged import parts_of
from shardwise.analysis.explain.partition_reasons import Explanation, PartitionReasons
from shardwise.analysis.explain.source import users_line

# The JAX primitives that communicate, by the kind of collective that each becomes.
_PRIMITIVES = {
    "all-gather": "all_gather",
    "all-reduce": "psum|pmax|pmin",
    "reduce-scatter": "reduce_scatter|psum",
    "all-to-all": "all_to_all",
    "collective-permute": "ppermute",
    "send": "psend|ppermute",
    "collective-broadcast": "pbroadcast",
    "ragged-all-to-all": "ragged_all_to_all",
}
_ANY_PRIMITIVE = "|".join(_PRIMITIVES.values())
_RAGGED = "its sizes are data, so it is counted as an all-to-all of its whole buffer"

_PURPOSES = {
    "sharding_constraint": "to meet a sharding constraint",
    "reshard": "to reshard an array as the code asks",
    "shard_map": "to fit an array to or from a shard_map's specs",
    "custom_partitioning": "around a custom-partitioned op; cannot tell for which array",
}


class Reasons:
    def __init__(self, compilation: Compilation):
        self._compilation = compilation
        self._partition_reasons = PartitionReasons(compilation.partitioned, compilation.log)

    def of(self, kind: str, occurrence: Occurrence) -> Explanation:
        """The collective's reason and its source line."""
        if kind == "ragged-all-to-all":
            reason, source = self._of_ragged(occurrence)
            return f"{reason}; {_RAGGED}", source
        if kind == "collective-permute" and len(occurrence.instruction.operands) > 1:
            return self._of_merged(occurrence)
        return self._of_one(kind, occurrence, _with_op_name(occurrence))

    def _of_one(
        self, kind: str, occurrence: Occurrence, to_match: Instruction | None
    ) -> Explanation:
        """`to_match` stands for the collective in the search of the partitioned program."""
        collective = _with_op_name(occurrence)
        if _is_written(kind, collective):
            reason = stated_reason(collective.op_name)
            written = f"written in the code ({_public_name(collective.primitive)})"
            return reason or written, self._source(collective, *reversed(occurrence.callers))
        of_partition = to_match and self._partition_reasons.of(to_match)
        return of_partition or self._of_inserted(kind, occurrence)

    def _of_merged(self, occurrence: Occurrence) -> Explanation:
        """The first part's line, and each distinct reason and line with its share of the bytes."""
        merged = occurrence.instruction
        shares: Counter[Explanation] = Counter()
        for part in parts_of(occurrence):
            original = self._partition_reasons.before_merging(part, merged)
            alone = dataclasses.replace(occurrence, instruction=part)
            shares[self._of_one("collective-permute", alone, original)] += part.bytes
        reason, source = next(iter(shares))
        if len(shares) > 1:
            reason = "; ".join(
                f"{size:,} bytes: {why}" + f", at {line or 'an unknown line'}" * (line != source)
                for (why, line), size in shares.items()
            )
        return f"{reason}; {len(merged.operands)} permutes combined into one", source

    def _of_ragged(self, occurrence: Occurrence) -> Explanation:
        """XLA never inserts one, but drops its name and its line when it widens the offsets."""
        collective = _with_op_name(occurrence)
        if collective.op_name:
            return self._of_one("ragged-all-to-all", occurrence, collective)
        if explanation := self._partition_reasons.of(occurrence.instruction):
            return explanation
        lowered, written = self._compilation.lowered, "written in the code (ragged_all_to_all)"
        found = dict.fromkeys(
            (stated_reason(i.op_name) or written, users_line(lowered.stack(i)))
            for i in (each.instruction for each in lowered.walk())
            if i.opcode == "ragged-all-to-all" and _is_alike(i, occurrence.instruction)
        )
        if len(found) == 1:
            return next(iter(found))
        lines = " or ".join(line for _, line in found if line)
        return written + f", at {lines}" * bool(lines), None

    def _of_inserted(self, kind: str, occurrence: Occurrence) -> Explanation:
        collective = _with_op_name(occurrence)
        source = self._source(collective, *reversed(occurrence.callers))
        is_marked = collective.is_spmd_generated
        if not (is_marked or collective.op_name) and self._compilation.writes_collectives:
            return "cannot tell whether the code wrote it or XLA inserted it", source

        consumer = self._dataflow.consumer(collective)
        if kind == "all-gather" and consumer and (advice := self._missing_rule(consumer)):
            return f"inserted by XLA: {advice}", self._source(consumer) or source
        misnamed = not collective.primitive or (
            kind == "all-gather"
            and is_marked
            and self._dataflow.is_named_after_its_producer(collective)
        )
        if misnamed and consumer and consumer.primitive:
            line = self._source(consumer) or source
            return f"inserted by XLA ahead of {consumer.primitive}", line
        if collective.primitive:
            purpose = _PURPOSES.get(collective.primitive, f"for {collective.primitive}")
            return f"inserted by XLA {purpose}", source
        if collective.op_name:  # an argument's name, or a primitive's inside a composite
            module = self._compilation.module
            arguments = (i for i in module.computations[module.entry] if i.opcode == "parameter")
            is_argument = any(i.op_name == collective.op_name for i in arguments)
            purpose = "to reshard" if is_argument else "for"
            return f"inserted by XLA {purpose} {collective.op_name}", source
        if not occurrence.callers and (consumer is None or consumer.opcode == "tuple"):
            return "inserted by XLA to give an output its sharding", source
        return "inserted by XLA; cannot tell for what", source

    def _missing_rule(self, consumer: Instruction) -> str | None:
        target = consumer.find(r'custom_call_target="([^"]*)"')
        if target is None or re.search("shard_map|custom_partitioning", consumer.op_name):
            return None
        if not self._compilation.has_global_shapes(target, _operand_shapes(consumer)):
            return None
        advice = "Give it a rule with sw.partitioned"
        if consumer.primitive not in ("", "pallas_call"):
            advice += ", or with sw.with_rules if the code is not yours"
            if consumer.primitive != "ffi_call":
                advice += f". Its key in the table is {consumer.primitive!r}"
        return f"the custom call {target} runs at global shape on every device. {advice}"

    def _source(self, *candidates: Instruction) -> str | None:
        lines = (users_line(self._compilation.module.stack(c)) for c in candidates)
        return next(filter(None, lines), None)

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self._compilation.module)


def _with_op_name(occurrence: Occurrence) -> Instruction:
    """The collective, or the fusion around it if XLA left the name on that."""
    wrappers = ("fusion", "fusion-start", "async-start")
    wrapped = occurrence.callers and occurrence.callers[-1].opcode in wrappers
    return (
        occurrence.callers[-1]
        if wrapped and not occurrence.instruction.op_name
        else occurrence.instruction
    )


def _operand_shapes(instruction: Instruction) -> list[tuple[int, ...]]:
    return [operand.dimensions for operand in instruction.operands]


def _is_alike(a: Instruction, b: Instruction) -> bool:
    return groups_text(a) == groups_text(b) and _operand_shapes(a)[:2] == _operand_shapes(b)[:2]


def _is_written(kind: str, collective: Instruction) -> bool:
    if collective.is_spmd_generated:
        return False
    # XLA may turn any collective into an all-reduce. Another kind under the name of a collective
    # is a reshard along the automatic axes of a partly manual region.
    pattern = _ANY_PRIMITIVE if kind == "all-reduce" else _PRIMITIVES.get(kind, _ANY_PRIMITIVE)
    return re.search(pattern, collective.primitive) is not None


def _public_name(primitive: str) -> str:
    """The name under which a user calls the primitive."""
    name = re.sub(r"^unreduced_|_invariant$|_reduced$|_dynamic$", "", primitive)
    return "psum_scatter" if name == "reduce_scatter" else name
