"""Builds an op's forward and backward passes from the kernels that `defvjp` was given."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.notation import parse
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Array, Assignment
from shardwise.partitioning.tracing import residuals
from shardwise.partitioning.tracing.arguments import (
    Arguments,
    Parameters,
    add_by_name,
    leaf_names,
    parameters_of,
)
from shardwise.partitioning.tracing.building import (
    as_op,
    as_operand,
    plain_type,
    trace_whole,
    types_of,
)
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.closures import Snapshot
from shardwise.partitioning.tracing.context import set_to
from shardwise.partitioning.tracing.cotangents import one_for_each_operand
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.op import Arrays, Op, Types, inexact

_tracing_a_pass_of: ContextVar[object] = ContextVar("tracing a pass of", default=None)
_TAKES = {
    "forward": "the kernel's arguments",
    "backward": "the residuals, the cotangent, and static arguments by the kernel's names",
}


class Vjp(NamedTuple):
    """The arguments of `defvjp`."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    residuals: str

    @classmethod
    def of(cls, forward: Any, backward: Any, residuals: Any) -> "Vjp":
        if not (callable(forward) and callable(backward) and isinstance(residuals, str)):
            raise TypeError(
                "defvjp takes two functions and a string, as in defvjp(forward, backward, "
                f"residuals='m n, n'), but got {short_repr((forward, backward, residuals))}."
            )
        if "->" in residuals:
            raise ValueError(
                f"residuals is {short_repr(residuals)}, but it takes no '->'. Give one pattern for "
                "each residual, as in 'm n, n'."
            )
        parse(f"{residuals} ->")
        return cls(forward, backward, residuals)


def refuse_call_from_own_pass(parameters: Parameters) -> None:
    """With `jax.custom_vjp` that is the habit. Here the op would take a block for a whole array."""
    if parameters.takes_mesh_axes and _tracing_a_pass_of.get() is parameters:
        raise TypeError(
            f"A kernel given to {parameters.name}.defvjp calls the op itself, which would not know "
            f"that its operands are blocks. Call the plain kernel, {parameters.name}.__wrapped__, "
            "and pass mesh_axes on to it."
        )


class Passes:
    """One call of an op that has `defvjp`. Its passes are traced only if it is differentiated."""

    def __init__(
        self,
        vjp: Vjp,
        op: Op,
        result_tree: PyTreeDef,
        rule: Rule,
        arguments: Arguments,
        types: Types,
        mesh_axes: Callable[[Assignment], Mapping[str, object]],
    ) -> None:
        self.op, self._result_tree, self._rule, self._text = op, result_tree, rule, vjp.residuals
        self._arguments, self._mesh_axes = arguments, mesh_axes
        self._operands = op.signature.operands[: len(types)]
        self._given = tuple(_block(x, {}, t) for x, t in zip(self._operands, types, strict=True))
        self._may_communicate = Parameters(vjp.forward).takes_mesh_axes
        self._forward = Snapshot(vjp.forward, arguments.static_values)
        self._backward = Snapshot(vjp.backward, arguments.static_values)

    def take_arrays(self) -> list[jax.Array]:
        """The arrays that the forward kernel closes over, and then the backward kernel's."""
        of_forward, of_backward = self._forward.take_arrays(), self._backward.take_arrays()
        self.closed_by_forward, self._closed_by_backward = map(types_of, (of_forward, of_backward))
        return list(map(as_operand, of_forward + of_backward))

    def build(self, cache: Cache) -> tuple[Op, Op, list[int]]:
        """The two ops, and where each residual is among the operands and the forward results.

        The forward op returns the results, then each residual that is neither one of those nor an
        operand. The backward op takes the residuals and the inexact results' cotangents, and
        returns the inexact operands'. Each op's closed-over arrays come last.
        """
        op, given = self.op, self._given + self.closed_by_forward
        count = len(op.result_types)
        _, whole, returned, _ = trace_whole(op.name, self._run_forward, given, op.context)
        result_tree, tree = returned.children()
        types = tuple(map(plain_type, whole.closed.out_avals))
        self._check_results(result_tree, types[: result_tree.num_leaves])
        arrays = residuals.bind(op, self._rule, self._text, tree, whole.closed)
        copies = residuals.find_copies(op, whole.closed, arrays, self._may_communicate)
        own = [index for index in range(len(arrays)) if index not in copies]

        def forward(assignment: Assignment, blocks: Arrays) -> Arrays:
            closed = jax.make_jaxpr(lambda *xs: self._run_forward(assignment, xs))(*blocks)
            residuals.check_blocks(op, closed, arrays, copies, assignment)
            outputs = evaluate(closed, blocks)
            return outputs[:count] + [as_operand(outputs[count + index]) for index in own]

        factors = [dict(array.factors).keys() for array in arrays]
        signature = replace(
            op.signature,
            operands=self._operands,
            results=op.signature.results + tuple(arrays[index] for index in own),
            may_share_axes=frozenset(
                pair for pair in op.signature.may_share_axes if not any(pair <= f for f in factors)
            ),
        )
        traced = trace_whole(op.name, forward, given, op.context)
        rule, first = f"{op.rule} with residuals={short_repr(self._text)}", len(self._given) + count
        return (
            as_op(op.name, rule, signature, traced, cache.get("forward", Cache), op.operand_names),
            self._backward_op(arrays, tree, types[count:], cache.get("backward", Cache)),
            [copies[i] if i in copies else first + own.index(i) for i in range(len(arrays))],
        )

    def _backward_op(self, arrays: list[Array], tree: PyTreeDef, types: Types, cache: Cache) -> Op:
        op, results, outputs = self.op, self.op.signature.results, inexact(self.op.result_types)
        name, result_names = f"vjp({op.name})", leaf_names("result", self._result_tree)
        static_names = list(map(self._arguments.parameters.name_of, self._arguments.static_keys))

        def kernel(assignment: Assignment, blocks: Arrays) -> Arrays:
            saved, rest = blocks[: len(arrays)], iter(blocks[len(arrays) :])
            zeros = [np.zeros(_block(y, assignment).shape, jax.dtypes.float0) for y in results]
            cotangents = [next(rest) if i in outputs else zero for i, zero in enumerate(zeros)]
            with self._backward.restored(list(rest)) as (backward, *static_values):
                args = [tree.unflatten(saved), self._result_tree.unflatten(cotangents)]
                static = dict(zip(static_names, static_values, strict=True))
                returned = self._call("backward", backward, args, {}, assignment, static)
            operands = tuple(_block(operand, assignment) for operand in self._operands)
            return one_for_each_operand(op, returned, self._arguments.tree, operands)

        def named(array: Array, of: str) -> Array:
            return replace(array, name=f"the cotangent of {of}")

        inputs = (*arrays, *(named(results[i], result_names[i]) for i in outputs))
        cotangents = map(op.signature.cotangent_of, map(named, self._operands, op.operand_names))
        signature = replace(
            op.signature,
            operands=inputs,
            results=tuple(x for x in cotangents if inexact((x.type,))),
            # Over a factor that the results lack, a backward kernel may rightly send nothing.
            permuted=op.signature.permuted & {f.name for y in results for f in y.factors},
        )
        # The op cannot sum an operand's cotangent over an axis that also splits the operand.
        signature = signature.sharing_only_as_declared()
        given = (*types, *(_block(results[i], {}) for i in outputs), *self._closed_by_backward)
        traced = trace_whole(name, kernel, given, op.context)
        return as_op(name, op.rule, signature, traced, cache, tuple(x.name for x in inputs))

    def _run_forward(self, assignment: Assignment, blocks: Arrays) -> tuple[object, object]:
        count = len(self._operands)
        with self._forward.restored(blocks[count:]) as (forward, *static_values):
            args, kwargs = self._arguments.rebuild(blocks[:count], static_values)
            returned = self._call("forward", forward, args, kwargs, assignment, {})
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"The forward kernel of {self.op.name} must return a pair (result, residuals), but "
                f"it returns {short_repr(returned)}. Put several residuals in one tuple."
            )
        residuals.check_arrays(self.op, returned[1])
        return returned[0], returned[1]

    def _call(
        self,
        role: str,
        kernel: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
        assignment: Assignment,
        static: Mapping[str, object],
    ) -> Any:
        """Fills `mesh_axes`, the `static` values and the kernel's defaults by name."""
        available = {**self._arguments.defaults(), **self._mesh_axes(assignment), **static}
        add_by_name(kernel, args, kwargs, available)
        signature = inspect.Signature(parameters_of(kernel))
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"The {role} kernel of {self.op.name} must take {_TAKES[role]}, but it takes "
                f"{shorten(signature)}: {error}."
            ) from None
        with set_to(_tracing_a_pass_of, self._arguments.parameters):
            return kernel(*args, **kwargs)

    def _check_results(self, tree: PyTreeDef, types: Types) -> None:
        def text(tree: PyTreeDef, types: Types) -> str:
            return repr(tree.unflatten(f"{y.dtype}{list(y.shape)}" for y in types)).replace("'", "")

        results = tuple(_block(result, {}) for result in self.op.signature.results)
        if (found := text(tree, types)) != (expected := text(self._result_tree, results)):
            raise ValueError(
                f"The forward kernel of {self.op.name} must return (result, residuals), with the "
                f"kernel's result, {shorten(expected)}. But its result is {shorten(found)}."
            )


def _block(
    array: Array, assignment: Assignment, given: jax.ShapeDtypeStruct | None = None
) -> jax.ShapeDtypeStruct:
    """The type that a kernel sees. A random key is `given` without the dimension of its data."""
    sizes = {axis: jax.lax.axis_size(axis) for axes in assignment.values() for axis in axes}
    type_ = array.type if given is None else given
    return type_.update(shape=array.kernel_shape(assignment, sizes)[: type_.ndim])
