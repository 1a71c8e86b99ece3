"""Takes apart a permute that XLA's GPU pipeline has merged from several with the same pairs."""

import re

from shardwise.analysis.explain.hlo import Instruction, Occurrence


def parts_of(occurrence: Occurrence) -> list[Instruction]:
    """For each array of the permute, an instruction with the name and the line that it had.

    That is the `get-tuple-element` which took its place. There is none if the tuple is used whole.
    """
    merged = start = occurrence.instruction
    if occurrence.callers and occurrence.callers[-1].opcode == "async-start":
        start = occurrence.callers[-1]
    result = next((user for user in start.users if user.opcode.endswith("-done")), start)
    elements = {
        int(user.find(r"\bindex=(\d+)") or 0): user
        for user in result.users
        if user.opcode == "get-tuple-element" and user.op_name
    }
    named = merged if merged.op_name else start
    return [
        elements.get(index) or _by_name(named, index, merged.operands)
        for index in range(len(merged.operands))
    ]


def _by_name(merged: Instruction, index: int, operands: list[Instruction]) -> Instruction:
    """XLA joins names that differ as `prefix/(a:b)`, and keeps only the first part's line."""
    name, frame = merged.origin
    joined = re.fullmatch(r"(|.*?/)\((.*)\)", name)
    if joined and len(endings := joined[2].split(":")) == len(operands):
        name = joined[1] + endings[index]
    metadata = f', metadata={{op_name="{name}" stack_frame_id={0 if index else frame}}}'
    return Instruction("", operands[index].shape, "get-tuple-element", [merged], metadata)
