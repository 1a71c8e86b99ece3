"""Follows which of a kernel's operands each of its equations depends on."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from shardwise import _compat
from shardwise.partitioning.tracing.jaxprs import axis_of

Labels = frozenset[Hashable]
_Found = list[tuple[JaxprEqn, Labels]]


class Scan(NamedTuple):
    """The label of a value that may change from one step of an enclosing `scan` to the next."""

    identity: int
    length: int


def dependencies(jaxpr: Jaxpr, operand_labels: Iterable[Iterable[Hashable]]) -> _Found:
    """The equations at any depth, in order, each with the labels of all that it depends on.

    Beside the operands' labels, those are `Scan`s, and the mesh axes that the kernel has named.
    """
    return _walk(jaxpr, list(map(frozenset, operand_labels)))[0]


def _walk(jaxpr: Jaxpr, inputs: Sequence[Labels]) -> tuple[_Found, list[Labels]]:
    found, known = _Found(), dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Labels]:
        return [known.get(x, Labels()) if isinstance(x, Var) else Labels() for x in atoms]

    for equation in jaxpr.eqns:
        inner, results = _visit(equation, read(equation.invars))
        found += inner
        known.update(zip(equation.outvars, results, strict=True))
    return found, read(jaxpr.outvars)


def _visit(equation: JaxprEqn, inputs: list[Labels]) -> tuple[_Found, list[Labels]]:
    name, count = equation.primitive.name, len(equation.outvars)
    op = equation.params["op"] if name == "partitioned" else None  # a kernel may call another op
    inner = (
        [op.whole.closed.jaxpr] if op and not op.is_builtin else jaxprs_in_params(equation.params)
    )
    bodies = [b for b in inner if len(b.invars) <= len(inputs) and len(b.outvars) == count]
    if not bodies:
        labels = Labels(map(axis_of, equation.effects)).union(*inputs)
        return [(equation, labels)], [labels] * count

    carried, scan = range(len(inputs) - count, len(inputs)) if name == "while" else [], set()
    if name == "scan":
        consts, carried, _ = _compat.scan_operands(equation, list(range(len(inputs))))
        scan = {Scan(id(equation), equation.params["length"])}
        inputs = [x if i in consts else x | scan for i, x in enumerate(inputs)]

    # A body takes the last operands. Those before them are a branch's index or a loop's bounds.
    walks = [_walk(body, inputs[len(inputs) - len(body.invars) :]) for body in bodies]
    control = Labels().union(*inputs[: len(inputs) - len(bodies[-1].invars)])
    results = [control.union(*each) for each in zip(*(ends for _, ends in walks), strict=True)]
    fed_back = dict(zip(carried, results, strict=False))
    if any(labels - inputs[index] for index, labels in fed_back.items()):
        return _visit(equation, [x | fed_back.get(i, x) for i, x in enumerate(inputs)])
    return [each for found, _ in walks for each in found], [labels - scan for labels in results]
