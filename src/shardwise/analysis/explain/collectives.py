"""Finds the collectives in an HLO module, and counts their bytes by the ring model."""

from collections.abc import Iterator, Mapping, Sequence

from shardwise.analysis.explain.groups import axes_of, parse_groups
from shardwise.analysis.explain.hlo import Instruction, Module, Occurrence

ChannelKey = tuple[str | None, str | None]

# What one device sends, for a local buffer of n bytes and a group of g devices.
_RING_MODEL = {
    "all-gather": lambda n, g: n * (g - 1),
    "all-reduce": lambda n, g: 2 * n * (g - 1) // g,
    "reduce-scatter": lambda n, g: n * (g - 1) // g,
    "all-to-all": lambda n, g: n * (g - 1) // g,
    "collective-permute": lambda n, g: n,
    "send": lambda n, g: n,
    "collective-broadcast": lambda n, g: n * (g > 1),  # each device passes it on to the next
    "ragged-all-to-all": lambda n, g: n * (g - 1) // g,  # if all of it is sent, in equal parts
}


def kind_of(instruction: Instruction) -> str | None:
    """Which collective the instruction is or starts, if any."""
    kind = instruction.opcode.removesuffix("-start")
    if kind.endswith(("-update", "-done")):
        return None
    if kind == "send":
        return None if "is_host_transfer=true" in instruction.attributes else kind
    return kind if kind in _RING_MODEL or groups_text(instruction) is not None else None


def groups_text(instruction: Instruction) -> str | None:
    """Its replica groups or source-target pairs, without the attributes that follow them."""
    start = ", (?:replica_groups|source_target_pairs)="
    if instruction.opcode == "send":
        start = r'\b_xla_send_recv_source_target_pairs="?'
    return instruction.find(start + r"(.*?)(?:, (?!device_ids)\w+=|$)")


def collectives_in(module: Module) -> Iterator[tuple[str, Occurrence]]:
    """The kind and the occurrence of each collective, in program order."""
    chains = set()
    for occurrence in module.walk():
        kind = kind_of(occurrence.instruction)
        if kind is None:
            continue
        # To overlap a collective with other work, the TPU compiler repeats it in chained fusions.
        if chain := occurrence.instruction.frontend_attribute("chain_id"):
            place = (chain, channel_key(occurrence.instruction), occurrence.callers[:-1])
            if place in chains:
                continue
            chains.add(place)
        # That compiler also writes a reduce-scatter as an all-reduce and a slice in such a fusion.
        fused_in = occurrence.callers[-1].called[0] if occurrence.callers else ""
        yield "reduce-scatter" if fused_in.startswith("all-reduce-scatter") else kind, occurrence


def measure(
    kind: str,
    instruction: Instruction,
    n_devices: int,
    meshes: Sequence[Mapping[str, int]],
    payload_bytes: int | None = None,
) -> tuple[tuple[str, ...] | None, int | None]:
    """A collective's mesh axes and the bytes that one device sends, each None if unreadable.

    `payload_bytes` stands in for the size of its operands.
    """
    is_permute = kind in ("collective-permute", "send")
    axes = None
    try:
        groups = parse_groups(groups_text(instruction) or "", n_devices)
        axes = axes_of(groups, meshes, is_permute) if meshes else None
        if is_permute and all(source == target for source, target in groups):
            return axes, 0
        size = payload_bytes or sum(operand.bytes for operand in payload(kind, instruction))
        return axes, _RING_MODEL[kind](size, max(map(len, groups)))
    except (ValueError, LookupError):
        return axes, None


def payload(kind: str, instruction: Instruction) -> list[Instruction]:
    """The operands that travel, which a token, an output buffer, offsets and a root do not."""
    if kind in ("send", "ragged-all-to-all"):
        return instruction.operands[:1]
    has_root = "has_dynamic_root=true" in instruction.attributes
    return instruction.operands[:-1] if has_root else instruction.operands


def channel_key(collective: Instruction) -> ChannelKey:
    """The kind and the channel id, which XLA's passes after the partitioner leave unchanged."""
    kind = kind_of(collective)  # a send may be what is left of a permute
    return "collective-permute" if kind == "send" else kind, collective.find(r"\bchannel_id=(\d+)")
