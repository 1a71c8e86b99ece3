"""What `check` reads from a function's jaxpr, such as the rules of the ops that it calls."""

from collections.abc import Iterator, Sequence

import jax
from jax.experimental.custom_partitioning import custom_partitioning_p
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding

from shardwise.analysis.check.cases import Case
from shardwise.analysis.check.function_under_test import FunctionUnderTest
from shardwise.partitioning.tracing.jaxprs import equations
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.transforms.primitive import partitioned_p
from shardwise.shardings.specs import only, to_partition_spec


def trace(function: FunctionUnderTest, case: Case) -> Jaxpr:
    """The function itself, also where its gradient is under test."""
    mesh = case.setup.mesh
    specs = (to_partition_spec(only(spec, mesh.explicit_axes)) for spec in case.specs)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(function.operands, specs, strict=False)
    ]
    with jax.set_mesh(mesh):
        return jax.make_jaxpr(function.primal or function.call)(types).jaxpr


def may_not_end(jaxpr: Jaxpr) -> bool:
    """Whether it has a loop whose length depends on the values."""
    has_loop = any(equation.primitive.name == "while" for equation in equations(jaxpr))
    return has_loop or any(may_not_end(op.whole.closed.jaxpr) for op in _ops(jaxpr))


def sizes_that_share_axes(jaxpr: Jaxpr) -> Iterator[list[int]]:
    """The sizes of each pair of factors that one axis may split. Declared pairs come first."""
    for signature in (op.signature for op in _ops(jaxpr)):
        sizes = {name: size for array in signature.operands for name, size in array.factors}
        for pairs in (signature.share_axes, signature.may_share_axes):
            yield from sorted(sorted(sizes.get(name, 0) for name in pair) for pair in pairs)


def tile_warnings(jaxpr: Jaxpr, meshes: Sequence[Mesh]) -> Iterator[str]:
    """A warning's text for each factor whose number of tiles no mesh axis divides."""
    counts = {count for mesh in meshes for count in mesh.axis_sizes if count > 1}
    for op in _ops(jaxpr):
        tiles = dict(op.signature.tiles)
        for factor, most_blocks in op.signature.splittable:
            if factor in tiles and all(most_blocks % count for count in counts):
                yield (
                    f"check never split the factor {factor!r} of {op.name}, since no mesh axis "
                    f"divides its {most_blocks} tile(s) of {tiles[factor]}. To test it, make its "
                    f"size a multiple of {min(counts) * tiles[factor]}."
                )


def advice(jaxpr: Jaxpr, is_gradient: bool) -> list[str]:
    """Lines to follow a wrong value. `suggest_rule` knows no halos, collectives or gradients."""
    halos = list(dict.fromkeys(_halo_advice(jaxpr)))
    has_rule = any(not op.is_builtin and not op.signature.permuted for op in _ops(jaxpr))
    has_rule |= any(e.primitive is custom_partitioning_p for e in equations(jaxpr))
    if halos or is_gradient or not has_rule:
        return halos
    return ["If the rule is false, sw.suggest_rule(kernel, *args) proposes one."]


def _halo_advice(jaxpr: Jaxpr) -> Iterator[str]:
    for op in _ops(jaxpr):
        reads, writes = op.signature.operands, op.signature.results
        for option, verb, arrays in ("halo", "reads", reads), ("result_halo", "writes", writes):
            if halos := dict.fromkeys(str(halo) for array in arrays for halo in array.halos):
                yield (
                    f"{op.name} has a {option} of {', '.join(halos)}.\n"
                    f"Widen it if the kernel {verb} further, or along another factor."
                )


def _ops(jaxpr: Jaxpr) -> list[Op]:
    return [e.params["op"] for e in equations(jaxpr) if e.primitive is partitioned_p]
