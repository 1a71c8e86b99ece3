"""Lets a `jax.checkpoint` policy see the primitives that make an op's results.

So `dots_saveable` saves `sw.matmul` as it saves `jnp.matmul`. An op is saved or recomputed whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Offloadable, Recompute
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import partial_eval_jaxpr_custom_rules

from shardwise.partitioning.tracing.jaxprs import as_equation, axis_of
from shardwise.partitioning.transforms.primitive import partitioned_p

Policy = Callable[..., object]

_ONLY_REARRANGE = ("transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type")


def register() -> None:
    partial_eval_jaxpr_custom_rules[partitioned_p] = _split_between_passes


def _split_between_passes(
    policy: Policy, unknown: Sequence[bool], available: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """The equations for the forward and the backward pass, in the form that JAX asks for.

    Then which results depend on tangents, which the backward pass has, and its new residuals.
    """
    yes, no = ([flag] * len(equation.outvars) for flag in (True, False))
    pairs = zip(equation.invars, available, strict=True)
    needed = [atom for atom, is_there in pairs if isinstance(atom, Var) and not is_there]
    if any(unknown):
        return None, equation, yes, yes, needed
    if None in map(axis_of, equation.effects):  # a side effect must not run twice
        return equation, None, no, no, []
    jaxpr = equation.params["op"].whole.closed.jaxpr
    verdicts = [_verdict(policy, jaxpr, result) for result in jaxpr.outvars]
    if not verdicts or not all(verdicts):
        return equation, equation, no, yes, needed
    if not isinstance(offload := verdicts[0], Offloadable):
        return equation, None, no, no, []

    def run_and_offload(*operands: jax.Array) -> list[jax.Array]:
        results = partitioned_p.bind(*operands, **equation.params)
        return results + jax.device_put(results, _memory_space(offload.dst))

    with equation.ctx.manager:
        forward = as_equation(run_and_offload, equation.invars)
        saved = forward.outvars[len(equation.outvars) :]
        backward = as_equation(lambda *xs: jax.device_put(xs, _memory_space(offload.src)), saved)
    forward = forward.replace(outvars=[*equation.outvars, *saved])
    return forward, backward.replace(outvars=equation.outvars), no, yes, saved


def _verdict(policy: Policy, jaxpr: Jaxpr, value: Var | Literal) -> object:
    """What the policy says of the equation that computes `value`. False means recompute."""
    maker = next((e for e in jaxpr.eqns if any(value is result for result in e.outvars)), None)
    if maker is None or isinstance(value, Literal):
        return False
    if maker.primitive.name == "jit":
        inner = maker.params["jaxpr"].jaxpr
        return _verdict(policy, inner, inner.outvars[maker.outvars.index(value)])
    verdict = policy(maker.primitive, *(atom.aval for atom in maker.invars), **maker.params)
    if verdict and verdict is not Recompute:
        return verdict
    return maker.primitive.name in _ONLY_REARRANGE and _verdict(policy, jaxpr, maker.invars[0])


def _memory_space(kind: str) -> Any:
    return jax.memory.Space.Host if kind.endswith("host") else jax.memory.Space.Device
