"""Runs a user's kernel on one device, on values that it may not have been written for."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.typing import ArrayLike

from shardwise.analysis.check.comparison import Arrays, Expected
from shardwise.analysis.check.dtypes import eps, key_data, on_host
from shardwise.analysis.check.function_under_test import FunctionUnderTest
from shardwise.analysis.check.native import calls_native_code
from shardwise.analysis.suggest.factor import Shapes, by_index
from shardwise.partitioning.tracing.jaxprs import as_equation, edited, equations, evaluate
from shardwise.partitioning.tracing.op import attempt

_MOST_STEPS = 40_000  # more than the longest sample has elements in one dimension
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Kernel:
    """A function from a list of arrays to a list of arrays. Each instance traces it anew.

    Attributes:
        program: Its StableHLO, for the example.
        constants: The numbers in its trace that an operand may be compared with.
        is_native: Whether it calls code that might crash on a wild index.
        half_floats: The 16-bit floats that it computes with, but neither takes nor returns.
    """

    def __init__(self, function: FunctionUnderTest):
        def kernel(operands: Sequence[jax.Array]) -> list[ArrayLike]:
            return list(map(key_data, jax.tree.leaves(function.call(operands))))

        def bounded(operands: Sequence[jax.Array]) -> list[jax.Array]:
            return evaluate(edited(jax.make_jaxpr(kernel)(operands), _bounded_loop), operands)

        self.function, self._jitted = function, jax.jit(bounded)
        self._trace = functools.cache(lambda *types: self._jitted.trace(list(types)))
        self._program = functools.cache(lambda *types: self._trace(*types).lower().as_text())
        self.program = self._program(*_types(function.operands))
        self.is_native = calls_native_code(self.program)
        closed = self._trace(*_types(function.operands)).jaxpr
        self.constants = _constants(closed, self.is_native)
        inside = {x.dtype for x in _values(closed) if x.dtype in (jnp.bfloat16, jnp.float16)}
        self.half_floats = inside - {aval.dtype for aval in (*closed.in_avals, *closed.out_avals)}

    def __call__(self, operands: Arrays) -> list[np.ndarray]:
        return on_host(self._jitted(list(operands)))

    def expected(self, operands: Arrays) -> Expected:
        program = self._program(*_types(operands))
        dtypes = [x.dtype for x in self.function.operands]  # `operands` may be widened
        return Expected(lambda x: {"result": self(x)}, operands, program, dtypes)

    def traced(self, shapes: Shapes) -> Shapes:
        """With the results' shapes as tracing gives them, or empty if it refuses. Nothing runs."""
        if not (closed := self._jaxpr(shapes)):
            return {}
        return {index: x.shape for index, x in by_index(closed.in_avals, closed.out_avals).items()}

    def largest_value(self, shapes: Shapes) -> float:
        """The most elements in any array that it computes, or infinity if tracing refuses."""
        closed = self._jaxpr(shapes)
        return max((x.size for x in _values(closed)), default=0) if closed else np.inf

    def _jaxpr(self, shapes: Shapes) -> ClosedJaxpr | None:
        operands = enumerate(self.function.operands)
        traced = attempt(
            self._trace, *(jax.ShapeDtypeStruct(shapes[i], x.dtype) for i, x in operands)
        )
        return None if isinstance(traced, Exception) else traced.jaxpr


def _values(closed: ClosedJaxpr) -> list[jax.core.ShapedArray]:
    avals = (var.aval for equation in equations(closed.jaxpr) for var in equation.outvars)
    return [aval for aval in avals if isinstance(aval, jax.core.ShapedArray)]


def _types(arrays: Arrays) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _constants(closed: ClosedJaxpr, is_native: bool) -> list[float]:
    """Those in comparisons, and then any other few integers, as in `jnp.isin(ids, stop_ids)`."""
    comparisons = (e for e in equations(closed.jaxpr) if e.primitive.name in _COMPARISONS)
    found = [atom.val for e in comparisons for atom in e.invars if isinstance(atom, Literal)]

    def note(constant: jax.Array) -> jax.Array:
        if jnp.issubdtype(jax.typeof(constant).dtype, jnp.integer) and np.size(constant) <= 4:
            found.append(constant)
        return constant

    if not is_native:  # which a wild index might crash
        edited(closed, edit_constant=note)
    return [number for constant in found for number in np.ravel(constant).tolist()]


def _bounded_loop(equation: JaxprEqn) -> JaxprEqn | None:
    """A `while_loop` might never end outside its domain. This one stops, and gives NaN."""
    if equation.primitive.name != "while":
        return equation if equation.primitive.name == "pallas_call" else None
    params = equation.params
    n_cond, n_consts = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    body = edited(params["body_jaxpr"], _bounded_loop)

    def loop(*operands: jax.Array) -> list[jax.Array]:
        def is_running(carry: list[jax.Array]) -> jax.Array:  # under vmap, one for each example
            return jnp.asarray(evaluate(params["cond_jaxpr"], [*operands[:n_cond], *carry])[0])

        def if_running(new: Sequence[ArrayLike], carry: list[jax.Array]) -> list[jax.Array]:
            running, pairs = is_running(carry).T, zip(new, carry, strict=True)
            return [jnp.where(running, jnp.transpose(a), b.T).T for a, b in pairs]

        def step(count: int, carry: list[jax.Array]) -> tuple[int, list[jax.Array]]:
            new = evaluate(body, [*operands[n_cond:n_consts], *carry])
            return count + 1, if_running(new, carry)

        _, carry = jax.lax.while_loop(
            lambda state: (state[0] < _MOST_STEPS) & is_running(state[1]).any(),
            lambda state: step(*state),
            (0, list(operands[n_consts:])),
        )
        return if_running([x * np.nan if eps(x.dtype) else x for x in carry], carry)

    return as_equation(loop, equation.invars).replace(outvars=equation.outvars)
