"""Custom partitioning in JAX from one rule, and the primitives that the book builds with it."""

from shardwise.analysis.check.api import check
from shardwise.analysis.draw.api import draw
from shardwise.analysis.explain.api import explain
from shardwise.analysis.report import Report
from shardwise.analysis.suggest.api import suggest_rule
from shardwise.ops.attention.api import dot_product_attention
from shardwise.ops.attention.paged import paged_attention
from shardwise.ops.fft.api import fftn, ifftn, irfftn, rfftn
from shardwise.ops.matmul import matmul
from shardwise.partitioning.jit.api import jit
from shardwise.partitioning.partitioned import partitioned
from shardwise.partitioning.rule.rule import Rule
from shardwise.rule_tables.with_rules import with_rules
from shardwise.shardings.einshard import einshard, make_sharding
from shardwise.shardings.logical_axes import apply_rules

__all__ = [
    "Report",
    "Rule",
    "apply_rules",
    "check",
    "dot_product_attention",
    "draw",
    "einshard",
    "explain",
    "fftn",
    "ifftn",
    "irfftn",
    "jit",
    "make_sharding",
    "matmul",
    "paged_attention",
    "partitioned",
    "rfftn",
    "suggest_rule",
    "with_rules",
]
