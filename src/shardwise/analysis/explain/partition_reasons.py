"""Explains the collectives in and around each op that has a `partition` callback."""

from collections.abc import Callable, Iterator

from shardwise.analysis.explain.collectives import ChannelKey, channel_key, groups_text, kind_of
from shardwise.analysis.explain.dataflow import DATA_MOVEMENT
from shardwise.analysis.explain.hlo import Instruction, Module
from shardwise.analysis.explain.partition_log import LABEL, Label, PartitionLog
from shardwise.analysis.explain.source import users_line

Explanation = tuple[str, str | None]  # a reason and a source line
_MASKS = ("broadcast", "constant", "compare", "and")  # with which XLA handles padding


class PartitionReasons:
    """Explains the final program's collectives from XLA's dump of the partitioned program."""

    def __init__(self, partitioned: Module, log: PartitionLog):
        self._log = log
        labelled = [(label, i) for i in partitioned.instructions if (label := log.label_of(i))]
        marks = [(label, i) for label, i in labelled if label.role != "collective"]
        self._sources = {label.call: users_line(partitioned.stack(mark)) for label, mark in marks}
        # A collective in a loop or a branch keeps its label in its op name, and needs no matching.
        self._inlined = [i for _, i in labelled if kind_of(i) and not LABEL.search(i.op_name)]
        self._permutes = [i for i in partitioned.instructions if i.opcode == "collective-permute"]
        self._reshards: dict[ChannelKey, Explanation] = {}
        # Results first: where one op feeds another, the first one's reshard is easier to delimit.
        for role, steps in ("result", self._steps_after), ("operand", self._steps_before):
            for label, mark in marks:
                if label.role == role and label.reason:
                    for key in map(channel_key, filter(kind_of, steps(mark, label))):
                        self._reshards.setdefault(key, (label.reason, self._sources[label.call]))

    def of(self, collective: Instruction) -> Explanation | None:
        """The explanation, if a per-device function wrote it or it is a reshard around one."""
        label = self._log.label_of(collective) or self._label_before_renaming(collective)
        if label is None or label.role != "collective":
            return self._reshards.get(channel_key(collective))
        return label.reason or "written in the per-device function", self._sources.get(label.call)

    def before_merging(self, part: Instruction, merged: Instruction) -> Instruction | None:
        """The permute that `part` of a merged one was, with its own label and channel."""
        if self._log.label_of(part):
            return part
        return _best_in_turn(
            self._permutes,
            lambda i: groups_text(i) == groups_text(merged) and i.size == part.size,
            lambda i: (i.op_name == part.op_name, i.origin == part.origin),
        )

    def _label_before_renaming(self, collective: Instruction) -> Label | None:
        groups, size = groups_text(collective), sum(x.size for x in collective.operands)
        match = _best_in_turn(
            self._inlined,
            lambda i: channel_key(i) == channel_key(collective),  # one call has one channel
            lambda i: (groups_text(i) == groups, sum(x.size for x in i.operands) == size),
        )
        return self._log.label_of(match) if match else None

    def _is_reshard_step(self, step: Instruction) -> bool:
        moves = step.opcode in DATA_MOVEMENT or kind_of(step) is not None
        return moves and not self._log.label_of(step)

    def _steps_before(self, mark: Instruction, label: Label) -> Iterator[Instruction]:
        step = mark.operands[0]
        # Newer versions of XLA name a reshard after the operation that made its operand.
        while self._is_reshard_step(step) and (
            step.origin == mark.origin
            or step.dimensions != label.received_block
            or (step.opcode == "collective-permute" and step.origin == step.operands[0].origin)
        ):
            yield step
            step = max(step.operands, key=lambda x: (len(x.dimensions) > 0, x.opcode not in _MASKS))

    def _steps_after(self, mark: Instruction, label: Label) -> Iterator[Instruction]:
        pending = [mark]
        while pending:
            step = pending.pop()
            # Once blocks have their final shape, only a permute can still belong to this reshard.
            shaped = step is not mark and step.dimensions == label.received_block
            for user in step.users:
                if shaped and user.opcode != "collective-permute":
                    continue
                if user.origin == mark.origin and self._is_reshard_step(user):
                    yield user
                    pending.append(user)


def _best_in_turn(
    pool: list[Instruction],
    fits: Callable[[Instruction], bool],
    score: Callable[[Instruction], tuple[bool, bool]],
) -> Instruction | None:
    """The best that fits. It goes to the back of `pool`, so that equal ones are taken in order."""
    if match := max(filter(fits, pool), key=score, default=None):
        pool.remove(match)
        pool.append(match)
    return match
