"""`partitioned`: from a kernel and a rule to an op that JAX can split and transform."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey

from shardwise.partitioning import autodiff, batching, closures, primitive
from shardwise.partitioning.arguments import Arguments, Parameters
from shardwise.partitioning.building import build, check_local_shapes, raw
from shardwise.partitioning.op import Op, current_settings
from shardwise.partitioning.per_device import plan_op
from shardwise.partitioning.placement import Wishes, concrete_placement
from shardwise.partitioning.plan import Plan
from shardwise.partitioning.rule import Rule
from shardwise.shardings.known import known_sharding
from shardwise.shardings.out_sharding import finish, resolve

autodiff.register()
batching.register()

RuleFunction = Callable[..., Rule | str]
_CACHED_SIGNATURES = 256


def partitioned(
    rule: str | Rule | RuleFunction,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    **rule_options: Any,
) -> Callable[[Callable[..., Any]], "PartitionedOp"]:
    """Turns a kernel into an op that JAX can split, differentiate and map, from one rule.

    Write the kernel for one device's blocks. The op reshards operands that do not fit the rule,
    runs the kernel, and sums over the reduction factors. It replaces a hand-written
    `custom_partitioning` or `shard_map`, and works eagerly and under jit, on Auto and Explicit
    axes. It is right whenever its rule is true, which `check` can test.

    The operands are the arrays among the arguments that are not static, in the order of the
    kernel's parameters; pytrees are flattened and `None` is skipped. Arrays that the kernel closes
    over reach it whole. A kernel with a `mesh_axes` parameter gets a mapping from each factor to
    the tuple of mesh axes that split it, for its own collectives. The tuple is empty for a whole
    factor, as it is for all of them on one device.

    The kernel sees its variables, its module's globals, and their items and attributes as they
    were at the call, though it is traced again later. That does not hold for another module's
    globals, a NumPy array changed in place, or whatever the kernel itself changes.

    The op takes the kernel's arguments and `out_sharding`: a `PartitionSpec`, `NamedSharding` or
    `Format` for each result. Without it, XLA propagates the result's sharding along the rule on
    Auto axes under jit. Otherwise the operands are read from left to right, and each factor of the
    result gets the axes of the first operand that splits it, up to any axis that the result
    already uses. An empty result is replicated.

    Args:
        rule: A string, a `Rule`, or a function that returns either. The function gets the call's
            arguments, each array as a `ShapeDtypeStruct` with its sharding where that is known.
        static_argnums: The positions of arguments that reach the kernel as Python values. They
            must be hashable.
        static_argnames: The same, by name.
        **rule_options: The keyword arguments of `Rule`, for a rule that is a string.

    Raises:
        ValueError: At the call, if the operands or the kernel's results do not fit the rule.

    Warns:
        UserWarning: Where Auto axes cannot be partitioned, and the kernel runs whole: on TPU,
            under `jax.export`, in a partly manual `shard_map`, and if the kernel has a host
            callback. Explicit axes have none of these limits.

    Example:
        >>> @sw.partitioned("m k, k n -> m n", reduction_factors=("k",))
        ... def project(x, w):
        ...     return x @ w
        >>> project(jnp.ones((4, 8)), jnp.ones((8, 2))).shape
        (4, 2)
    """

    def as_rule(rule: object) -> Rule:
        if isinstance(rule, str):
            return Rule(rule, **rule_options)
        if not isinstance(rule, Rule):
            raise TypeError(
                f"A rule is a string, a Rule, or a function that returns one, but got {rule!r}. "
                "Write @partitioned('m k, k n -> m n', ...) above the kernel."
            )
        if rule_options:
            raise TypeError(
                f"{list(rule_options)} cannot be added to a finished Rule. Pass them to Rule(...)."
            )
        return rule

    choose: Rule | Callable[..., Rule]
    choose = (lambda *a, **k: as_rule(rule(*a, **k))) if callable(rule) else as_rule(rule)
    return lambda kernel: PartitionedOp(kernel, choose, static_argnums, static_argnames)


class _Call(NamedTuple):
    op: Op
    operands: list[Any]
    result_tree: Any
    out_shardings: list[Any]
    wishes: Wishes


class PartitionedOp:
    """What `partitioned` returns. Call it as you would the kernel, or ask for its `plan`."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        rule: Rule | Callable[..., Rule],
        static_argnums: int | Iterable[int],
        static_argnames: str | Iterable[str],
    ) -> None:
        if not callable(kernel):
            raise TypeError(
                f"partitioned(rule) decorates a function, but got a {type(kernel).__name__}. "
                "Write @partitioned('m k, k n -> m n', ...) above the kernel, rule included."
            )
        functools.update_wrapper(self, kernel, updated=())
        self._name = getattr(getattr(kernel, "func", kernel), "__name__", "kernel").strip("_<>")
        self._kernel, self._rule = kernel, rule
        self._parameters = Parameters(kernel, self._name, static_argnums, static_argnames)
        self.__signature__ = self._parameters.signature_with_out_sharding()
        self._built = closures.Latest(dict[Any, tuple[Op, Any]])

    def __call__(self, *args: Any, out_sharding: Any = None, **kwargs: Any) -> Any:
        call = self._prepare(args, kwargs, out_sharding)
        results = primitive.call(call.op, call.operands, call.wishes)
        return call.result_tree.unflatten(
            finish(result, out_sharding, call.operands)
            for result, out_sharding in zip(results, call.out_shardings, strict=True)
        )

    def plan(self, *args: Any, out_sharding: Any = None, **kwargs: Any) -> Plan:
        """Each factor's mesh axes, the local shapes and the bytes, without running anything.

        Takes arrays or `ShapeDtypeStruct`s. It is the plan of an eager call; on Auto axes under
        jit, the rest of the program can change where the operands and results are.
        """
        call = self._prepare(args, kwargs, out_sharding)
        placement = concrete_placement(call.op, call.operands, call.wishes)
        return plan_op(call.op, placement.axis_sizes, placement.arriving, placement.wanted)

    def __repr__(self) -> str:
        return f"<partitioned op {self._name}>"

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any], out_sharding: Any) -> _Call:
        op, tree, operands = self._build(args, kwargs)
        if any(jax.typeof(operand).sharding.mesh.size > 1 for operand in operands):
            op.derive(check_local_shapes)
        out_shardings = self._one_for_each_result(out_sharding, tree)
        wishes = tuple(
            resolve(wish, result.shape, operands)
            for wish, result in zip(out_shardings, op.signature.results, strict=True)
        )
        return _Call(op, operands, tree, out_shardings, wishes)

    def _build(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Op, Any, list[Any]]:
        """The op for these arguments, the tree of its results, and its operands."""
        arguments, operands = self._parameters.split(args, kwargs)
        closed_over, rebuild, state = closures.snapshot(self._kernel)
        types = tuple(map(self._type_of, [*operands, *closed_over]))
        rule = self._rule_for(arguments, operands, types)

        context = jax.sharding.get_abstract_mesh()
        key = (rule, arguments, types, current_settings(), context.manual_axes and context)
        built = self._built.at(state)
        if key not in built:
            if len(built) >= _CACHED_SIGNATURES:
                built.pop(next(iter(built)), None)
            kernel = functools.partial(self._call_kernel, rebuild, arguments)
            count = len(operands)
            built[key] = build(self._name, rule, kernel, types[:count], types[count:])
        return *built[key], [*map(raw, operands), *map(raw, closed_over)]

    def _call_kernel(
        self,
        rebuild: closures.Rebuild,
        arguments: Arguments,
        mesh_axes: Any,
        operands: Sequence[Any],
        closed_over: Sequence[Any],
    ) -> Any:
        args, kwargs = arguments.with_operands(operands)
        self._parameters.add_mesh_axes(args, kwargs, mesh_axes)
        return rebuild(closed_over)(*args, **kwargs)

    def _rule_for(self, arguments: Arguments, operands: Sequence[Any], types: Any) -> Rule:
        if isinstance(self._rule, Rule):
            return self._rule
        described = [
            type_.update(sharding=known_sharding(operand))
            for operand, type_ in zip(operands, types, strict=False)
        ]
        args, kwargs = arguments.with_operands(described)
        return self._rule(*args, **kwargs)

    def _type_of(self, operand: Any) -> jax.ShapeDtypeStruct:
        try:
            aval = jax.typeof(operand)
        except TypeError:
            raise TypeError(
                f"{self._name} got {operand!r}, which is not an array. List the argument in "
                "static_argnums or static_argnames."
            ) from None
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

    def _one_for_each_result(self, out_sharding: Any, tree: Any) -> list[Any]:
        if not isinstance(out_sharding, tuple | list | dict) or tree.num_nodes == 1:
            return [out_sharding] * tree.num_leaves
        paths = jax.tree.leaves_with_path(out_sharding, is_leaf=lambda wish: wish is None)
        wishes = [wish for _, wish in paths]
        if len(wishes) != tree.num_leaves:
            raise ValueError(
                f"{self._name} has {tree.num_leaves} results, but out_sharding has {len(wishes)} "
                "entries. Give one for each result, with None where any sharding will do."
            )
        named = [jax.tree_util.keystr(path) for path, _ in paths]
        results = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
        names = [jax.tree_util.keystr(path) for path, _ in results]
        if any(isinstance(key, DictKey) for path, _ in paths for key in path) and named != names:
            raise ValueError(
                f"The results of {self._name} are {', '.join(names)}, but out_sharding has "
                f"{', '.join(named)}. Give it the results' keys."
            )
        return wishes
