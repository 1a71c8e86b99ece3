"""Explains the collectives in and around each op that has a `partition` callback."""

import math
from collections.abc import Iterator

from shardwise.analysis.explain.collectives import ChannelKey, channel_key, kind_of, same_groups
from shardwise.analysis.explain.dataflow import DATA_MOVEMENT
from shardwise.analysis.explain.hlo import Instruction, Module
from shardwise.analysis.explain.partition_log import LABEL, ArrayShardings, Label, PartitionLog
from shardwise.analysis.explain.source import users_line

Explanation = tuple[str, str | None]  # a reason and a source line


class PartitionReasons:
    """Explains the final program's collectives from XLA's dump of the partitioned program."""

    def __init__(self, partitioned: Module, log: PartitionLog):
        self._log = log
        instructions = [i for body in partitioned.computations.values() for i in body]
        labelled = [(label, i) for i in instructions if (label := log.label_of(i))]
        marks = [(label, i) for label, i in labelled if label.role != "collective"]
        self._sources = {label.call: users_line(partitioned.stack(mark)) for label, mark in marks}
        # A collective in a loop or a branch keeps its label in its op name, and needs no matching.
        self._inlined = [i for _, i in labelled if kind_of(i) and not LABEL.search(i.op_name)]
        self._permutes = [i for i in instructions if i.opcode == "collective-permute"]
        self._reshards: dict[ChannelKey, Explanation] = {}
        # Results first: where one op feeds another, the first one's reshard is easier to delimit.
        for label, mark in sorted(marks, key=lambda pair: pair[0].role != "result"):
            self._find_reshards(label, mark)

    def written(self, collective: Instruction) -> Explanation | None:
        """The explanation, if a per-device function wrote the collective."""
        label = self._log.label_of(collective) or self._label_before_renaming(collective)
        if label is None or label.role != "collective":
            return None
        return label.reason or "written in the per-device function", self._sources.get(label.call)

    def reshard(self, collective: Instruction) -> Explanation | None:
        """The explanation, if XLA inserted it to reach a sharding that `partition` returned."""
        return self._reshards.get(channel_key(collective))

    def before_merging(self, part: Instruction, merged: Instruction) -> Instruction | None:
        """The permute that `part` of a merged one was, with its own label and channel."""
        if self._log.label_of(part):
            return part
        size = math.prod(part.dimensions)
        candidates = [
            i for i in self._permutes if same_groups(i, merged) and math.prod(i.dimensions) == size
        ]
        if not candidates:
            return None
        match = max(candidates, key=lambda i: (i.op_name == part.op_name, i.origin == part.origin))
        self._permutes.remove(match)
        self._permutes.append(match)
        return match

    def _label_before_renaming(self, collective: Instruction) -> Label | None:
        candidates = [i for i in self._inlined if channel_key(i) == channel_key(collective)]
        if not candidates:
            return None
        # All the collectives of one call share a channel. Rotating matches equal ones in order.
        match = max(candidates, key=lambda i: _similarity(i, collective))
        self._inlined.remove(match)
        self._inlined.append(match)
        return self._log.label_of(match)

    def _find_reshards(self, label: Label, mark: Instruction) -> None:
        call = self._log.calls[label.call]
        array = (call.results if label.role == "result" else call.operands)[label.position]
        if not array.changed:
            return
        received, returned = map(array.describe, (array.received, array.returned))
        if label.role == "result":
            steps = _steps_after(mark, array, self._log)
            change = f"from {returned}, which partition returned, to {received}"
        else:
            steps = _steps_before(mark, array, self._log)
            change = f"from {received} to {returned}, which partition asked for"
        reason = f"inserted by XLA to reshard {array.name} {change}"
        for step in filter(kind_of, steps):
            self._reshards.setdefault(channel_key(step), (reason, self._sources[label.call]))


def _similarity(a: Instruction, b: Instruction) -> tuple[bool, bool]:
    elements = [sum(math.prod(operand.dimensions) for operand in i.operands) for i in (a, b)]
    return same_groups(a, b), elements[0] == elements[1]


def _is_reshard_step(step: Instruction, log: PartitionLog) -> bool:
    return not log.label_of(step) and (step.opcode in DATA_MOVEMENT or kind_of(step) is not None)


def _steps_before(
    mark: Instruction, operand: ArrayShardings, log: PartitionLog
) -> Iterator[Instruction]:
    step = mark.operands[0]
    # Newer versions of XLA name a reshard after the operation that made its operand.
    while _is_reshard_step(step, log) and (
        step.origin == mark.origin
        or step.dimensions != operand.received_block
        or (step.opcode == "collective-permute" and step.origin == step.operands[0].origin)
    ):
        yield step
        step = max(step.operands, key=lambda data: (len(data.dimensions) > 0, _is_data(data)))


def _is_data(instruction: Instruction) -> bool:
    """Tells an array from the masks and zeros with which XLA handles padding."""
    return instruction.opcode not in ("broadcast", "constant", "compare", "and")


def _steps_after(
    mark: Instruction, result: ArrayShardings, log: PartitionLog
) -> Iterator[Instruction]:
    pending = [mark]
    while pending:
        step = pending.pop()
        # Once blocks have their final shape, only a permute can still belong to this reshard.
        shaped = step is not mark and step.dimensions == result.received_block
        for user in step.users:
            if shaped and user.opcode != "collective-permute":
                continue
            if user.origin == mark.origin and _is_reshard_step(user, log):
                yield user
                pending.append(user)
