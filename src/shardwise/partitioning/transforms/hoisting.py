"""Lets `scan` store once a residual that is the same in each step, such as cast weights."""

from typing import Any

from jax.interpreters import ad
from jax.interpreters.partial_eval import custom_partial_eval_rules, dce_jaxpr

from shardwise.partitioning.lowering.shardings import OutShardings
from shardwise.partitioning.tracing.op import WHOLE, Op
from shardwise.partitioning.transforms.indices import Indices, pick, put
from shardwise.partitioning.transforms.linearization import DEVICES
from shardwise.partitioning.transforms.primitive import call, partitioned_p


def register() -> None:
    custom_partial_eval_rules[partitioned_p] = _partial_eval


def _partial_eval(trace: Any, *operands: Any, op: Op, out_shardings: OutShardings) -> list[Any]:
    """Computes now the residuals that need no unknown operand. JAX stages the rest."""
    params = {"op": op, "out_shardings": out_shardings}
    results = trace.default_process_primitive(partitioned_p, operands, params)
    values = [trace.to_jaxpr_tracer(operand).pval for operand in operands]
    if not op.is_pinned or all(value.is_known() for value in values):
        return results
    jaxpr = op.trace(op.forward_split or WHOLE).closed.jaxpr

    def is_known(index: int) -> bool:
        _, reads = dce_jaxpr(jaxpr, [other == index for other in range(len(results))])
        return all(value.is_known() for value, read in zip(values, reads, strict=True) if read)

    residuals = (i for i, y in enumerate(op.signature.results) if DEVICES in dict(y.factors))
    if not (known := tuple(filter(is_known, residuals))):
        return results
    arrays = [x.get_known() if x.is_known() else ad.zeros_like_aval(x.get_aval()) for x in values]
    return put(
        results, known, call(op.derive(_some_results_op, known), arrays, pick(out_shardings, known))
    )


def _some_results_op(op: Op, indices: Indices) -> Op:
    return op.transformed(
        "",
        lambda kernel, assignment, blocks: pick(kernel(assignment, blocks), indices),
        results=pick(op.signature.results, indices),
    )
