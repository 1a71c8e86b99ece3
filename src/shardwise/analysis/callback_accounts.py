"""Accounts for the collectives in and around each op that has a `partition` callback."""

import math
import re
from collections.abc import Iterator

from shardwise.analysis.callbacks import LABEL, Handover, Label, Log
from shardwise.analysis.collectives import Identity, groups_text, identity, kind_of
from shardwise.analysis.dataflow import MOVES
from shardwise.analysis.hlo import Instruction, Module
from shardwise.analysis.source import users_line

Account = tuple[str, str | None]  # a reason and a source line


class CallbackAccounts:
    """Reads the program as the partitioner left it, to answer for the final one's collectives."""

    def __init__(self, partitioned: Module, log: Log):
        self._log = log
        instructions = [i for body in partitioned.computations.values() for i in body]
        labelled = [(label, i) for i in instructions if (label := log.label_of(i))]
        marks = [(label, i) for label, i in labelled if label.role != "collective"]
        self._sources = {label.call: users_line(partitioned.stack(mark)) for label, mark in marks}
        # Those in a loop or a branch keep the label in their op name, and need no matching.
        self._pasted = [i for _, i in labelled if kind_of(i) and not LABEL.search(i.op_name)]
        self._reshards: dict[Identity, Account] = {}
        # Results first: where one op feeds another, the first one's reshard is easier to delimit.
        for label, mark in sorted(marks, key=lambda pair: pair[0].role != "result"):
            self._follow(label, mark)

    def written(self, collective: Instruction) -> Account | None:
        """The account of a collective that a per-device function wrote."""
        label = self._log.label_of(collective) or self._label_before_renaming(collective)
        if label is None or label.role != "collective":
            return None
        return label.reason or "written in the per-device function", self._sources.get(label.call)

    def reshard(self, collective: Instruction) -> Account | None:
        """The account of a collective that XLA inserted to give `partition` its way."""
        return self._reshards.get(identity(collective))

    def _label_before_renaming(self, collective: Instruction) -> Label | None:
        candidates = [i for i in self._pasted if identity(i) == identity(collective)]
        if not candidates:
            return None
        # All the collectives of one call share a channel. Equal ones take turns.
        match = max(candidates, key=lambda i: _likeness(i, collective))
        self._pasted.remove(match)
        self._pasted.append(match)
        return self._log.label_of(match)

    def _follow(self, label: Label, mark: Instruction) -> None:
        call = self._log.calls[label.call]
        handover = (call.results if label.role == "result" else call.operands)[label.position]
        if not handover.changed:
            return
        received, returned = map(handover.describe, (handover.received, handover.returned))
        if label.role == "result":
            steps = _steps_after(mark, handover, self._log)
            change = f"from {returned}, which partition returned, to {received}"
        else:
            steps = _steps_before(mark, handover, self._log)
            change = f"from {received} to {returned}, which partition asked for"
        reason = f"inserted by XLA to reshard {handover.name} {change}"
        for step in filter(kind_of, steps):
            self._reshards.setdefault(identity(step), (reason, self._sources[label.call]))


def _likeness(a: Instruction, b: Instruction) -> tuple[bool, bool]:
    groups = [re.sub(r", (?!device_ids)\w+=.*", "", groups_text(i) or "") for i in (a, b)]
    elements = [sum(math.prod(operand.dimensions) for operand in i.operands) for i in (a, b)]
    return groups[0] == groups[1], elements[0] == elements[1]


def _is_reshard_step(step: Instruction, log: Log) -> bool:
    return not log.label_of(step) and (step.opcode in MOVES or kind_of(step) is not None)


def _steps_before(mark: Instruction, operand: Handover, log: Log) -> Iterator[Instruction]:
    step = mark.operands[0]
    # Newer versions of XLA name a gather after the operation that made its operand.
    while _is_reshard_step(step, log) and (
        step.origin == mark.origin or step.dimensions != operand.received_block
    ):
        yield step
        step = max(step.operands, key=lambda data: (len(data.dimensions) > 0, _is_data(data)))


def _is_data(instruction: Instruction) -> bool:
    """Tells an array from the masks and zeros with which XLA handles padding."""
    return instruction.opcode not in ("broadcast", "constant", "compare", "and")


def _steps_after(mark: Instruction, result: Handover, log: Log) -> Iterator[Instruction]:
    pending = [mark]
    while pending:
        step = pending.pop()
        # With blocks of the wanted shape, at most a permute is left. The rest is for the next op.
        shaped = step is not mark and step.dimensions == result.received_block
        for user in step.users:
            if shaped and user.opcode != "collective-permute":
                continue
            if user.origin == mark.origin and _is_reshard_step(user, log):
                yield user
                pending.append(user)
