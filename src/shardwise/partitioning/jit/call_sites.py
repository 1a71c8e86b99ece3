"""Gives each call of a custom op an equation of its own, so that it can have its own shardings.

JAX lowers equal equations once, and an inner `jit` once for all of its calls.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.core import AbstractValue
from jax.experimental.custom_partitioning import custom_partitioning_p
from jax.extend.core import ClosedJaxpr, Effects, JaxprEqn, Primitive

from shardwise.partitioning.tracing.jaxprs import edited
from shardwise.partitioning.transforms.primitive import partitioned_p

call_site_p = Primitive("call_site")
call_site_p.multiple_results = True


@dataclass(frozen=True, eq=False, repr=False)
class CallSite:
    number: int  # the same in every trace of one program
    equation: JaxprEqn

    def __repr__(self) -> str:
        return self.equation.primitive.name

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """The original call. JAX's caches hold a parameter weakly if it is callable."""
        return self.equation.primitive.bind(*operands, **self.equation.params)


def with_call_sites(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The result can only be lowered: `call_site_p` has no derivative and no batching rule."""
    numbers = itertools.count()

    def as_call_site(equation: JaxprEqn) -> JaxprEqn | None:
        if equation.primitive in (partitioned_p, custom_partitioning_p) and equation.invars:
            site = CallSite(next(numbers), equation)
            return equation.replace(primitive=call_site_p, params={"site": site})
        return None

    return edited(closed, as_call_site)


@call_site_p.def_effectful_abstract_eval
def _abstract_eval(*_: AbstractValue, site: CallSite) -> tuple[list[AbstractValue], Effects]:
    return [result.aval for result in site.equation.outvars], site.equation.effects
