"""`partitioned`: from a kernel and a rule to an op that JAX can split and transform."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import DictKey, PyTreeDef

from shardwise._messages import short_repr
from shardwise.partitioning.lowering.shardings import OutShardings, of_arrays
from shardwise.partitioning.planning.plan import Plan
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.tracing.arguments import Parameters
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.closures import COPIED_ATTRIBUTES
from shardwise.partitioning.tracing.definition import Call, Definition, RuleFunction
from shardwise.partitioning.tracing.passes import Vjp
from shardwise.partitioning.tracing.per_device import choose_plan
from shardwise.partitioning.transforms import autodiff, batching, custom_vjp, hoisting, remat
from shardwise.shardings.out_sharding import OutSharding, finish, resolve

autodiff.register()
batching.register()
hoisting.register()
remat.register()

Decorator = Callable[[Callable[..., Any]], "PartitionedOp"]


def partitioned(
    rule: str | Rule | RuleFunction,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    **rule_options: Any,
) -> Decorator:
    """Turns a kernel into an op that JAX can split, differentiate and map, from one rule.

    Write the kernel for one device's blocks. The op reshards operands that do not fit the rule,
    runs the kernel, and reduces over the reduction factors. It replaces a hand-written
    `custom_partitioning` or `shard_map`, and works eagerly and under jit, on Auto and Explicit
    axes. It is right whenever its rule is true, which `check` can test. For a kernel that needs
    its neighbours' cells, such as a stencil, see the options `halo` and `result_halo` of `Rule`.

    The operands are the arrays among the arguments that are not static, in the order of the
    kernel's parameters; pytrees are flattened and `None` is skipped. A default value is an operand
    if the rule has a pattern for it. Arrays that the kernel closes over reach it whole. To decorate
    a method, name its first parameter `self`, and make that static unless it is a pytree.

    A kernel with a `mesh_axes` parameter gets a mapping from each factor to the tuple of mesh axes
    that split it, for its own collectives. The tuple is empty for a whole factor, as it is for all
    of them on one device. `mesh_axes.offset(factor)` is the global index at which the device's
    block starts, as an integer scalar that is 0 for a whole factor. `mesh_axes.size(factor)` is the
    factor's global size, as a Python integer.

    The kernel sees what it reads from outside itself as that was at the call. On Auto axes under
    jit it is traced again later, from a copy of its variables, its module's globals, and their
    items and attributes. If something else that it reads has changed by then, the op raises.

    Where the shardings are known, as on Explicit axes, the gradient keeps the kernel's residuals on
    their devices, as `shard_map` does. On Auto axes under jit it runs the kernel again, unless the
    op has `defvjp`.

    The op takes the kernel's arguments and `out_sharding`: a `PartitionSpec`, `NamedSharding` or
    `Format` for each result. Without it, XLA propagates the result's sharding along the rule on
    Auto axes under jit. Otherwise the operands are read from left to right, and each factor of the
    result gets the axes of the first operand that splits it, up to any axis that the result
    already uses. An empty result is replicated.

    Args:
        rule: A string, a `Rule`, or a function that returns either. The function gets the call's
            arguments, each array as a `ShapeDtypeStruct` with its sharding where that is known,
            and the kernel's defaults for any other parameters that it has.
        static_argnums: The positions of arguments that reach the kernel as Python values. They
            must be hashable.
        static_argnames: The same, by name.
        **rule_options: The keyword arguments of `Rule`, for a rule that is a string.

    Raises:
        ValueError: If the operands or the kernel's results do not fit the rule, if the kernel
            has changed since the call, or if it would draw the same random numbers for each block.

    Warns:
        UserWarning: Where Auto axes cannot be partitioned, and the kernel runs whole: on TPU,
            under `jax.export`, in a partly manual `shard_map`, and if the kernel has a host
            callback. Explicit axes have none of these limits. Also if a permutation factor is split
            and the kernel never uses its mesh axes.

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
                f"A rule is a string, a Rule, or a function that returns one, but got "
                f"{short_repr(rule)}. Write @partitioned('m k, k n -> m n', ...) above the kernel."
            )
        if rule_options:
            raise TypeError(
                f"{list(rule_options)} cannot be added to a finished Rule. Pass them to Rule(...)."
            )
        return rule

    def decorate(kernel: Callable[..., Any], *operands: object, **options: object) -> PartitionedOp:
        if not callable(kernel) or operands or options:  # as when a bare `@partitioned` is called
            raise TypeError(
                f"partitioned(rule) decorates a function, but got a {type(kernel).__name__}. "
                "Write @partitioned('m k, k n -> m n', ...) above the kernel, rule included."
            )
        parameters = Parameters(kernel, static_argnums, static_argnames)
        return PartitionedOp(Definition(kernel, parsed, as_rule, parameters))

    parsed = rule if callable(rule) else as_rule(rule)
    return decorate


def builtin(rule: RuleFunction, *, static_argnames: Iterable[str]) -> Decorator:
    """`partitioned` for the package's own kernels. See `Definition` for what they promise."""

    def decorate(kernel: Callable[..., Any]) -> PartitionedOp:
        op = partitioned(rule, static_argnames=static_argnames)(kernel)
        op._definition.is_builtin = True
        return op

    return decorate


def definition_of(op: "PartitionedOp") -> Definition:
    """For `with_rules`, which makes its own calls of a user's op."""
    return op._definition


class PartitionedOp:
    """What `partitioned` returns. Call it as you would the kernel."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.kernel, updated=())
        keyword = inspect.Parameter("out_sharding", inspect.Parameter.KEYWORD_ONLY, default=None)
        named = {**definition.parameters.signature.parameters, keyword.name: keyword}
        self.__signature__ = inspect.Signature(sorted(named.values(), key=lambda p: p.kind))
        self._definition = definition
        self._bound: tuple[object, ...] = ()  # the instance, for a method

    def __call__(self, *args: Any, out_sharding: Any = None, **kwargs: Any) -> Any:
        call, requested, resolved = self._prepare(args, kwargs, out_sharding)
        results = custom_vjp.run(call, resolved)
        return call.result_tree.unflatten(
            finish(result, out_sharding, call.operands)
            for result, out_sharding in zip(results, requested, strict=True)
        )

    def plan(self, *args: Any, out_sharding: Any = None, **kwargs: Any) -> Plan:
        """Each factor's mesh axes, the local shapes and the bytes, without running anything.

        Takes arrays or `ShapeDtypeStruct`s. It is the plan of an eager call; on Auto axes under
        jit, the rest of the program can change where the operands and results are.
        """
        call, _, resolved = self._prepare(args, kwargs, out_sharding)
        shardings = of_arrays(call.op, call.operands, resolved)
        plan, _ = choose_plan(call.op, shardings)
        if call.passes is None:
            return plan
        return dataclasses.replace(plan, backward=custom_vjp.backward_plan(call.passes, shardings))

    def defvjp(
        self, forward: Callable[..., Any], backward: Callable[..., Any], *, residuals: str = ""
    ) -> None:
        """Gives the op a backward kernel, for a kernel that JAX cannot differentiate.

        It is `jax.custom_vjp`'s method of that name, with both functions written for one device's
        blocks. Under `grad`, `forward` runs once in place of the kernel. Each residual stays on
        the devices that made it, and the op sums each operand's cotangent over the split factors
        that the operand lacks. As with `custom_vjp`, the op then has no forward mode. On Auto axes
        under jit, this is the only way to keep residuals, even for a kernel in plain JAX.

        Either function may take `mesh_axes`, and `backward` gets each static argument that it
        names as the kernel does.

        Args:
            forward: Takes the kernel's arguments, and returns `(result, residuals)`. The result
                is the kernel's, before any reduction. The residuals are a pytree of arrays. One
                that lacks a split factor must be the same on the devices that split the factor,
                unless it is the result itself, which `backward` gets after the reduction.
            backward: Takes `(residuals, cotangent)`, and returns a cotangent for each operand, in
                the structure of the arguments that are not static. `None` means zero. `cotangent`
                is that of the op's finished result, and is not scaled.
            residuals: A pattern for each residual, with the factors of the op's rule, such as
                `"m n, n, m"`. A factor that the rule lacks is whole.

        Raises:
            ValueError: Under `grad`, if the residuals do not fit their patterns, or the cotangents
                do not fit the operands.

        Example:
            >>> @sw.partitioned("m n, n -> m n")
            ... def scale(x, w):
            ...     return x * w
            >>> def backward(residuals, cotangent):
            ...     x, w = residuals
            ...     return cotangent * w, (cotangent * x).sum(0)  # the op sums over devices
            >>> scale.defvjp(lambda x, w: (x * w, (x, w)), backward, residuals="m n, n")
            >>> jax.grad(lambda w: scale(jnp.ones((4, 2)), w).sum())(jnp.ones(2))
            Array([4., 4.], dtype=float32)
        """
        self._definition.vjp, self._definition.cache = Vjp.of(forward, backward, residuals), Cache()

    def __get__(self, instance: object, owner: type | None = None) -> "PartitionedOp":
        """Binds a method. Any other op that is stored on a class is called without the instance."""
        parameters = list(self.__signature__.parameters.values())
        if instance is None or self._bound or parameters[0].name not in ("self", "cls"):
            return self
        method = copy.copy(self)
        method._bound = (instance,)
        method.__signature__ = self.__signature__.replace(parameters=parameters[1:])
        return method

    def __repr__(self) -> str:
        return f"<partitioned op {self._definition.parameters.name}>"

    def _prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any], out_sharding: Any
    ) -> tuple[Call, list[OutSharding], OutShardings]:
        call = self._definition.call((*self._bound, *args), kwargs, out_sharding)
        requested = self._one_for_each_result(out_sharding, call.result_tree)
        resolved = tuple(
            resolve(out_sharding, result.shape, call.operands)
            for out_sharding, result in zip(requested, call.op.result_types, strict=True)
        )
        return call, requested, resolved

    def _one_for_each_result(self, out_sharding: Any, tree: PyTreeDef) -> list[OutSharding]:
        if not isinstance(out_sharding, tuple | list | dict) or tree.num_nodes == 1:
            return [out_sharding] * tree.num_leaves
        name = self._definition.parameters.name
        paths = jax.tree.leaves_with_path(out_sharding, is_leaf=lambda entry: entry is None)
        entries = [entry for _, entry in paths]
        if len(entries) != tree.num_leaves:
            raise ValueError(
                f"{name} has {tree.num_leaves} results, but out_sharding has {len(entries)} "
                "entries. Give one for each result, with None where any sharding will do."
            )
        named = [jax.tree_util.keystr(path) for path, _ in paths]
        results = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
        names = [jax.tree_util.keystr(path) for path, _ in results]
        if any(isinstance(key, DictKey) for path, _ in paths for key in path) and named != names:
            raise ValueError(
                f"The results of {name} are {', '.join(names)}, but out_sharding has "
                f"{', '.join(named)}. Give it the results' keys."
            )
        return entries


# A kernel may call another op.
COPIED_ATTRIBUTES[PartitionedOp] = {"_definition", "_bound", "__wrapped__"}
COPIED_ATTRIBUTES[Definition] = {"kernel", "vjp"}
