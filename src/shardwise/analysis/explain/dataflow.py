"""Follows a value through the instructions that only move it, and in and out of fusions."""

from collections import defaultdict

from shardwise.analysis.explain.collectives import kind_of
from shardwise.analysis.explain.hlo import Instruction, Module

DATA_MOVEMENT = frozenset(
    {
        *("bitcast", "reshape", "transpose", "copy", "copy-start", "copy-done"),
        *("slice", "dynamic-slice", "dynamic-update-slice", "pad", "select", "concatenate"),
    }
)
_WRAPPERS = ("fusion", "call", "fusion-start", "call-start", "async-start")


class Dataflow:
    def __init__(self, module: Module):
        self._next: dict[Instruction, list[Instruction]] = defaultdict(list)
        self._previous: dict[Instruction, list[Instruction]] = defaultdict(list)
        for instruction in module.instructions:
            if instruction.opcode not in _WRAPPERS:
                edges = [(operand, instruction) for operand in instruction.operands]
            else:
                called = instruction.called[0]
                edges = [(module.roots[called], instruction)] + [
                    (instruction.operands[step.number], step)
                    for step in module.computations[called]
                    if step.opcode == "parameter" and step.number is not None
                ]
            for start, end in edges:
                self._next[start].append(end)
                self._previous[end].append(start)

    def consumer(self, collective: Instruction) -> Instruction | None:
        """The nearest instruction that computes with the collective's result."""
        queue, seen = list(self._next[collective]), set()
        for step in queue:
            if not self._only_moves(step):
                return step
            if step not in seen:
                seen.add(step)
                queue += self._next[step]
        return None

    def is_named_after_its_producer(self, collective: Instruction) -> bool:
        """Whether XLA named the collective after whatever made its operand."""
        step = collective
        while self._previous[step]:
            step = self._previous[step][0]
            if step.origin == collective.origin and not step.is_spmd_generated:
                return True
            if not self._only_moves(step):
                break
        return False

    @staticmethod
    def _only_moves(step: Instruction) -> bool:
        passes_on = step.opcode in (*_WRAPPERS, "parameter", "get-tuple-element", *DATA_MOVEMENT)
        return passes_on or step.opcode.endswith("-done") or kind_of(step) is not None
