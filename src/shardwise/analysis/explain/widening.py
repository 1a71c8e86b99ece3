"""Undoes the CPU compiler's widening of narrow dtypes, which it does after it has partitioned.

It sends bfloat16 as float32, and 8-bit floats as float16. An accelerator sends them as they are.
"""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from shardwise.analysis.explain.collectives import collectives_in, groups_text, payload
from shardwise.analysis.explain.hlo import Instruction, Module

WIDENED_DTYPE = r"bf16|f[468][eE]\w+|[su]?i?[24]\b"  # as HLO and StableHLO spell them


class _Message(NamedTuple):
    """What a collective sends, or one array of an all-reduce, since XLA combines those."""

    key: Hashable  # what the passes after the partitioner leave unchanged
    collective: Instruction
    dtype: str
    bytes: int
    stack: list[tuple[str, int]]  # innermost first
    runs: int


def payloads_before_widening(final: Module, partitioned: Module) -> dict[Instruction, int]:
    """The bytes in the operands of each collective of `final`, at the dtypes of `partitioned`."""
    originals = defaultdict(list)
    for original in _messages(partitioned):
        originals[original.key].append(original)

    sizes = Counter[Instruction]()
    # A combined all-reduce keeps only one array's stack, so it gets what the others leave.
    for message in sorted(_messages(final), key=lambda m: len(m.collective.operands)):
        alike = originals[message.key]
        original = max(
            (o for o in alike if _may_become(o, message)),
            key=lambda o: (sum(map(operator.eq, o.stack, message.stack)), o.runs == message.runs),
            default=message,
        )
        if original is not message and len(alike) > 1:  # XLA may have copied the last one
            alike.remove(original)
        sizes[message.collective] += original.bytes
    return sizes


def _may_become(original: _Message, final: _Message) -> bool:
    is_widened = re.fullmatch(WIDENED_DTYPE, original.dtype) and original.bytes < final.bytes
    return bool(is_widened) or original.dtype == final.dtype


def _messages(module: Module) -> Iterator[_Message]:
    distinct = {found.instruction: (kind, found.count) for kind, found in collectives_in(module)}
    for collective, (kind, count) in distinct.items():
        arrays = payload(kind, collective)
        stack = list(module.stack(collective))
        for group in zip(arrays) if kind == "all-reduce" else [tuple(arrays)]:
            key = kind, groups_text(collective), sum(x.size for x in group)
            dtype = group[0].shape.partition("[")[0]
            yield _Message(key, collective, dtype, sum(x.bytes for x in group), stack, count)
