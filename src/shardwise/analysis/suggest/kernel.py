"""Runs a user's kernel on one device, on values that it may not have been written for."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from shardwise.analysis.check.comparison import Arrays, Expected
from shardwise.analysis.check.dtypes import key_data, on_host
from shardwise.analysis.check.function_under_test import FunctionUnderTest
from shardwise.analysis.suggest.factor import Shapes, by_index
from shardwise.partitioning.tracing.jaxprs import as_equation, edited, equations, evaluate
from shardwise.partitioning.tracing.op import attempt

_MOST_STEPS = 2**14
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Kernel:
    """A function from a list of arrays to a list of arrays. Each instance traces it anew.

    Attributes:
        compared_with: The constants that its trace compares anything with.
        program: Its StableHLO, for the example.
    """

    def __init__(self, function: FunctionUnderTest):
        def kernel(operands: Sequence[jax.Array]) -> list[ArrayLike]:
            return list(map(key_data, jax.tree.leaves(function.call(operands))))

        def bounded(operands: Sequence[jax.Array]) -> list[jax.Array]:
            return evaluate(edited(jax.make_jaxpr(kernel)(operands), _bounded_loop), operands)

        self.function, self._jitted = function, jax.jit(bounded)
        self._eval_shape = functools.cache(lambda *x: attempt(self._jitted.eval_shape, list(x)))
        self._program = functools.cache(lambda *x: self._jitted.lower(list(x)).as_text())
        jaxpr = self._jitted.trace(function.operands).jaxpr.jaxpr
        atoms = (a for e in equations(jaxpr) if e.primitive.name in _COMPARISONS for a in e.invars)
        self.compared_with = [np.asarray(atom.val) for atom in atoms if isinstance(atom, Literal)]
        self.program = self._program(*_types(function.operands))

    def __call__(self, operands: Arrays) -> list[np.ndarray]:
        return on_host(self._jitted(list(operands)))

    def expected(self, operands: Arrays) -> Expected:
        program = self._program(*_types(operands))
        dtypes = [x.dtype for x in self.function.operands]  # `operands` may be widened
        return Expected(lambda x: {"result": self(x)}, operands, program, dtypes)

    def traced(self, shapes: Shapes) -> Shapes:
        """With the results' shapes as tracing gives them, or empty if it refuses. Nothing runs."""
        operands = enumerate(self.function.operands)
        types = [jax.ShapeDtypeStruct(shapes[index], x.dtype) for index, x in operands]
        if isinstance(results := self._eval_shape(*types), Exception):
            return {}
        return {index: x.shape for index, x in by_index(types, results).items()}


def _types(arrays: Arrays) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _bounded_loop(equation: JaxprEqn) -> JaxprEqn | None:
    """Limits the steps of a `while_loop`, which might never end on a NaN or a negative number."""
    if equation.primitive.name != "while":
        return equation if equation.primitive.name == "pallas_call" else None
    params = equation.params
    n_cond, n_consts = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    body = edited(params["body_jaxpr"], _bounded_loop)

    def loop(*operands: jax.Array) -> list[jax.Array]:
        def is_running(carry: list[jax.Array]) -> jax.Array:  # under vmap, one for each example
            return jnp.asarray(evaluate(params["cond_jaxpr"], [*operands[:n_cond], *carry])[0])

        def step(count: int, carry: list[jax.Array]) -> tuple[int, list[jax.Array]]:
            new = evaluate(body, [*operands[n_cond:n_consts], *carry])
            running, pairs = is_running(carry).T, zip(new, carry, strict=True)
            return count + 1, [jnp.where(running, jnp.transpose(a), b.T).T for a, b in pairs]

        return jax.lax.while_loop(
            lambda state: (state[0] < _MOST_STEPS) & is_running(state[1]).any(),
            lambda state: step(*state),
            (0, list(operands[n_consts:])),
        )[1]

    return as_equation(loop, equation.invars).replace(outvars=equation.outvars)
