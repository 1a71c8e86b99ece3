"""Builds an op's forward and backward passes from the kernels that `defvjp` was given."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.notation import parse
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Array, Assignment
from shardwise.partitioning.tracing import residuals
from shardwise.partitioning.tracing.arguments import (
    MESH_AXES,
    Arguments,
    Parameters,
    leaf_names,
    parameters_of,
)
from shardwise.partitioning.tracing.building import (
    as_op,
    as_operand,
    trace_whole,
    types_of,
    with_halos,
)
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.closures import Snapshot
from shardwise.partitioning.tracing.cotangents import one_for_each_operand
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.mesh_axes import MeshAxes
from shardwise.partitioning.tracing.op import Op, Types, inexact

Arrays = Sequence[jax.Array]

_tracing_a_pass_of: ContextVar[Parameters | None] = ContextVar("tracing a pass of", default=None)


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
        parameters: Parameters,
        arguments: Arguments,
        types: Types,
        mesh_axes: Callable[[Assignment], MeshAxes],
    ) -> None:
        self.op, self._result_tree, self._rule, self._vjp = op, result_tree, rule, vjp
        self._parameters, self._arguments = parameters, arguments
        self._types = with_halos(types, op.signature.operands[: len(types)])
        self._result_types = with_halos(op.result_types, op.signature.results)
        self._mesh_axes = mesh_axes
        self._forward = Snapshot(vjp.forward, arguments.static_values)
        self._backward = Snapshot(vjp.backward, arguments.static_values)
        self.closed_by_forward = types_of(self._forward.arrays)
        self._closed_by_backward = types_of(self._backward.arrays)

    def take_arrays(self) -> list[jax.Array]:
        """The arrays that the forward kernel closes over, and then the backward kernel's."""
        return list(map(as_operand, self._forward.take_arrays() + self._backward.take_arrays()))

    def build(self, cache: Cache) -> tuple[Op, Op, list[int]]:
        """The two ops, and where each residual is among the operands and the forward results.

        The forward op returns the results, then each residual that is neither one of those nor an
        operand. The backward op takes the residuals and the inexact results' cotangents, and
        returns the inexact operands'. Each op's closed-over arrays come last.
        """
        op, count = self.op, len(self._types)
        given = self._types + self.closed_by_forward
        traced = trace_whole(op.name, self._run_forward, given, op.context)
        result_tree, residual_tree = traced.result_tree.children()
        self._check_results(result_tree, traced.result_types[: result_tree.num_leaves])
        types = traced.result_types[result_tree.num_leaves :]
        padded = residuals.padded_copies(op, traced.whole.closed, count)
        arrays = residuals.bind(op, self._rule, self._vjp.residuals, residual_tree, types, padded)
        takes_mesh_axes = Parameters(self._vjp.forward).takes_mesh_axes
        copies = residuals.find_copies(op, traced.whole.closed, arrays, count, takes_mesh_axes)
        own = [index for index in range(len(arrays)) if index not in copies]
        first = count + len(op.result_types)
        return (
            self._forward_op(arrays, copies, cache.get("forward", Cache)),
            self._backward_op(arrays, residual_tree, types, cache.get("backward", Cache)),
            [copies[i] if i in copies else first + own.index(i) for i in range(len(arrays))],
        )

    def _forward_op(self, arrays: list[Array], copies: Mapping[int, int], cache: Cache) -> Op:
        op, count, result_count = self.op, len(self._types), len(self.op.result_types)
        own = [index for index in range(len(arrays)) if index not in copies]

        def kernel(assignment: Assignment, blocks: Arrays) -> list[jax.Array]:
            closed: ClosedJaxpr = jax.make_jaxpr(lambda *xs: self._run_forward(assignment, xs))(
                *blocks
            )
            residuals.check_blocks(op, closed, arrays, copies, count, assignment)
            outputs = evaluate(closed, blocks)
            return outputs[:result_count] + [as_operand(outputs[result_count + i]) for i in own]

        signature = replace(
            op.signature,
            operands=op.signature.operands[:count],
            results=op.signature.results + tuple(arrays[index] for index in own),
            may_share_axes=frozenset(
                pair
                for pair in op.signature.may_share_axes
                if not any(pair <= dict(array.factors).keys() for array in arrays)
            ),
        )
        traced = trace_whole(op.name, kernel, self._types + self.closed_by_forward, op.context)
        rule = f"{op.rule} with residuals={short_repr(self._vjp.residuals)}"
        return as_op(op.name, rule, signature, traced, cache, operand_names=op.operand_names)

    def _backward_op(self, arrays: list[Array], tree: PyTreeDef, types: Types, cache: Cache) -> Op:
        op, outputs, argnums = self.op, inexact(self.op.result_types), inexact(self._types)
        name, result_names = f"vjp({op.name})", leaf_names("result", self._result_tree)

        def kernel(assignment: Assignment, blocks: Arrays) -> list[jax.Array]:
            def block_of(array: Array, type_: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
                pairs = zip(array.shape[: type_.ndim], array.spec(assignment), strict=False)
                shape = tuple(n // jax.lax.axis_size(axes) for n, axes in pairs)
                return type_.update(shape=array.padded(shape))

            saved, rest = blocks[: len(arrays)], iter(blocks[len(arrays) :])
            cotangents = [
                next(rest) if i in outputs else np.zeros(y.shape, jax.dtypes.float0)
                for i, y in enumerate(map(block_of, op.signature.results, op.result_types))
            ]
            with self._backward.restored(list(rest)) as (backward, *static_values):
                args = [tree.unflatten(saved), self._result_tree.unflatten(cotangents)]
                returned = self._run_backward(backward, args, static_values, assignment)
            operands = list(map(block_of, op.signature.operands, self._types))
            return one_for_each_operand(op, returned, self._arguments.tree, operands)

        def named(array: Array, of: str) -> Array:
            return replace(array, name=f"the cotangent of {of}")

        results, operands = op.signature.results, op.signature.operands
        inputs = (*arrays, *(named(results[i], result_names[i]) for i in outputs))
        signature = replace(
            op.signature,
            operands=inputs,
            results=tuple(
                op.signature.cotangent_of(named(operands[i], op.operand_names[i])) for i in argnums
            ),
            # Over a factor that the results lack, a backward kernel may rightly send nothing.
            permuted=op.signature.permuted & {f.name for y in results for f in y.factors},
            # An operand's cotangent cannot be summed over an axis that also splits the operand.
            may_share_axes=frozenset(),
        )
        given = (*types, *(self._result_types[i] for i in outputs), *self._closed_by_backward)
        traced = trace_whole(name, kernel, given, op.context)
        names = tuple(array.name for array in inputs)
        return as_op(name, op.rule, signature, traced, cache, operand_names=names)

    def _run_forward(self, assignment: Assignment, blocks: Arrays) -> tuple[object, object]:
        count = len(self._types)
        with self._forward.restored(blocks[count:]) as (forward, *static_values):
            args, kwargs = self._arguments.rebuild(blocks[:count], static_values)
            wanted = Parameters(forward)
            unfilled = list(wanted.signature.parameters)[len(args) :]
            kwargs |= {n: v for n, v in self._defaults().items() if n in unfilled}
            if wanted.takes_mesh_axes:
                wanted.add_mesh_axes(args, kwargs, self._mesh_axes(assignment))
            returned = self._call(forward, args, kwargs, "forward", "the kernel's arguments")
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"The forward kernel of {self.op.name} must return a pair (result, residuals), but "
                f"it returns {short_repr(returned)}. Put several residuals in one tuple."
            )
        residuals.check_arrays(self.op, returned[1])
        return returned[0], returned[1]

    def _run_backward(
        self,
        backward: Callable[..., Any],
        args: list[Any],
        static: list[Any],
        assignment: Assignment,
    ) -> object:
        """Fills `mesh_axes` and the static parameters by name, and the others from `args`."""
        positional = list(self._parameters.signature.parameters)
        by_name = self._defaults() | {MESH_AXES: self._mesh_axes(assignment)}
        for (key, _, _), value in zip(self._arguments.static, static, strict=True):
            by_name[positional[min(key, len(positional) - 1)] if isinstance(key, int) else key] = (
                value
            )
        kwargs = {}
        for position, parameter in enumerate(parameters_of(backward)):
            if parameter.name in by_name:
                if parameter.kind is parameter.KEYWORD_ONLY or position > len(args):
                    kwargs[parameter.name] = by_name[parameter.name]
                else:
                    args.insert(position, by_name[parameter.name])
        wanted = "the residuals, the cotangent, and static arguments by the kernel's names"
        return self._call(backward, args, kwargs, "backward", wanted)

    def _defaults(self) -> dict[str, object]:
        """The kernel's defaults for the parameters that the call leaves out."""
        parameters, given = self._parameters.signature.parameters, self._arguments.given
        return {
            name: parameter.default
            for position, (name, parameter) in enumerate(parameters.items())
            if parameter.default is not parameter.empty and not {name, position} & given
        }

    def _call(
        self,
        kernel: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
        role: str,
        takes: str,
    ) -> Any:
        signature = inspect.Signature(parameters_of(kernel))
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"The {role} kernel of {self.op.name} must take {takes}, but it takes "
                f"{shorten(signature)}: {error}."
            ) from None
        before = _tracing_a_pass_of.set(self._parameters)
        try:
            return kernel(*args, **kwargs)
        finally:
            _tracing_a_pass_of.reset(before)

    def _check_results(self, tree: PyTreeDef, types: Types) -> None:
        def text(tree: PyTreeDef, types: Types) -> str:
            return repr(tree.unflatten(f"{y.dtype}{list(y.shape)}" for y in types)).replace("'", "")

        found, expected = text(tree, types), text(self._result_tree, self._result_types)
        if found != expected:
            raise ValueError(
                f"The forward kernel of {self.op.name} must return (result, residuals), with the "
                f"kernel's result, {shorten(expected)}. But its result is {shorten(found)}."
            )
