"""Writes an op's signature as the `sharding_rule` of `custom_partitioning`."""

from itertools import count

from shardwise.partitioning.rule.signature import UNNAMED, Array, Factor, Signature


def shardy_rule(signature: Signature) -> tuple[str, dict[str, int]]:
    """The signature in Shardy's notation, and the sizes that it asks for.

    Shardy only propagates, so the factors' kinds are left out. A dimension that should take no
    part gets a factor of its own.
    """
    fresh = count()
    names: dict[str, str] = {}
    plain: set[str] = set()
    compound: dict[str, int] = {}

    def dimension(factors: tuple[Factor, ...]) -> str:
        kept = [factor for factor in factors if factor.size != 1]  # refused in brackets
        if not kept or any(factor.name == UNNAMED or factor.size == 0 for factor in kept):
            return f"own{next(fresh)}"
        # A factor in brackets has one size, so one that changes size is linked only outside them.
        words = [
            f"own{next(fresh)}"
            if len(kept) > 1 and factor.name in signature.resized
            else names.setdefault(factor.name, f"f{len(names)}")
            for factor in kept
        ]
        if len(kept) == 1:
            plain.update(words)
            return words[0]
        compound.update(zip(words, (factor.size for factor in kept), strict=True))
        return f"({' '.join(words)})"

    def side(arrays: tuple[Array, ...]) -> str:
        return ", ".join(" ".join(map(dimension, array.dims)) for array in arrays)

    text = f"{side(signature.operands)} -> {side(signature.results)}"
    return text, {name: size for name, size in compound.items() if name not in plain}
