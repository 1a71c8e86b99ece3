"""How an op tells `explain` why it communicates: a named scope, kept in the HLO's op names."""

import re
from contextlib import AbstractContextManager
from urllib.parse import quote, unquote

import jax

_NOTE = re.compile(r"shardwise\[([^\]]*)\]")


def because(reason: str) -> AbstractContextManager[None]:
    """Marks the collectives traced inside the block with the reason that `explain` gives."""
    # Quoted, since JAX and XLA give "/", ":" and brackets meanings of their own in an op name.
    return jax.named_scope(f"shardwise[{quote(reason, safe=' ,')}]")


def stated_reason(op_name: str) -> str | None:
    """The innermost reason that `because` left in an HLO instruction's op name."""
    notes = _NOTE.findall(op_name)
    return unquote(notes[-1]) if notes else None
