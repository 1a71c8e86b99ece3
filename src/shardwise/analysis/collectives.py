"""Finds the collectives in an HLO module, and counts their bytes by the ring model."""

from collections.abc import Iterator, Mapping, Sequence

from shardwise.analysis.groups import axes_of, parse_groups
from shardwise.analysis.hlo import Instruction, Module, Run

Identity = tuple[str | None, str | None]

# What one device sends, for a local buffer of n bytes and a group of g devices.
_RING_MODEL = {
    "all-gather": lambda n, g: n * (g - 1),
    "all-reduce": lambda n, g: 2 * n * (g - 1) // g,
    "reduce-scatter": lambda n, g: n * (g - 1) // g,
    "all-to-all": lambda n, g: n * (g - 1) // g,
    "collective-permute": lambda n, g: n,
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
    return instruction.find(r", (?:replica_groups|source_target_pairs)=(.*)")


def collectives_in(module: Module) -> Iterator[tuple[str, Run]]:
    """The kind and the place of each collective, in program order."""
    chains = set()
    for run in module.runs():
        kind = kind_of(run.instruction)
        if kind is None:
            continue
        # To overlap a collective with other work, the TPU compiler repeats it in chained fusions.
        if chain := run.instruction.label("chain_id"):
            place = (chain, identity(run.instruction), run.callers[:-1])
            if place in chains:
                continue
            chains.add(place)
        # It also spells a reduce-scatter as an all-reduce and a slice, in a fusion of this name.
        fused_in = run.callers[-1].called[0] if run.callers else ""
        yield "reduce-scatter" if fused_in.startswith("all-reduce-scatter") else kind, run


def measure(
    kind: str, instruction: Instruction, n_devices: int, meshes: Sequence[Mapping[str, int]]
) -> tuple[tuple[str, ...] | None, int | None]:
    """A collective's mesh axes and the bytes that one device sends, each None if unreadable."""
    is_permute = kind == "collective-permute"
    axes = None
    try:
        groups = parse_groups(groups_text(instruction) or "", n_devices)
        axes = axes_of(groups, meshes, is_permute) if meshes else None
        if is_permute and all(source == target for source, target in groups):
            return axes, 0
        size = sum(operand.bytes for operand in instruction.operands)
        return axes, _RING_MODEL[kind](size, max(map(len, groups)))
    except (ValueError, LookupError):
        return axes, None


def identity(collective: Instruction) -> Identity:
    """What identifies a collective from the partitioner to the final program."""
    return kind_of(collective), collective.find(r"\bchannel_id=(\d+)")
