"""What `check` reads from a function's jaxpr, such as the rules of the ops that it calls."""

from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding

from shardwise.analysis.check.cases import Case
from shardwise.analysis.check.function_under_test import FunctionUnderTest
from shardwise.partitioning.rule.signature import Array
from shardwise.partitioning.tracing.jaxprs import equations
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.transforms.primitive import partitioned_p
from shardwise.shardings.specs import only, to_partition_spec


def tile_warnings(function: FunctionUnderTest, meshes: Sequence[Mesh]) -> list[str]:
    """A warning's text for each factor whose number of tiles no mesh axis divides."""
    counts = {count for mesh in meshes for count in mesh.axis_sizes if count > 1}
    texts = set()
    for op in _ops(function, meshes[0]):
        tiles = dict(op.signature.tiles)
        for factor, most_blocks in op.signature.splittable:
            if factor in tiles and all(most_blocks % count for count in counts):
                texts.add(
                    f"check never split the factor {factor!r} of {op.name}, since no mesh axis "
                    f"divides its {most_blocks} tile(s) of {tiles[factor]}. To test it, make its "
                    f"size a multiple of {min(counts) * tiles[factor]}."
                )
    return sorted(texts)


def halo_advice(function: FunctionUnderTest, mesh: Mesh) -> str:
    """Lines to follow a wrong value: one for each op's `halo`, and one for its `result_halo`."""

    def line(op: Op, option: str, verb: str, arrays: Sequence[Array]) -> str:
        halos = ", ".join(dict.fromkeys(str(halo) for array in arrays for halo in array.halos))
        cure = f"Widen it if the kernel {verb} further, or along another factor."
        return f"\n{op.name} has a {option} of {halos}.\n{cure}" if halos else ""

    lines = []
    for op in _ops(function, mesh):
        lines.append(line(op, "halo", "reads", op.signature.operands))
        lines.append(line(op, "result_halo", "writes", op.signature.results))
    return "".join(dict.fromkeys(lines))


def may_not_end(function: FunctionUnderTest, mesh: Mesh, case: Case) -> bool:
    """Whether it has a loop whose length depends on the values. `case` is one that it runs in."""

    def has_while(jaxpr: Jaxpr) -> bool:
        return any(
            e.primitive.name == "while"
            or (e.primitive is partitioned_p and has_while(e.params["op"].whole.closed.jaxpr))
            for e in equations(jaxpr)
        )

    specs = (to_partition_spec(only(spec, mesh.explicit_axes)) for spec in case.specs)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(function.operands, specs, strict=False)
    ]
    return has_while(_jaxpr(function, mesh, types))


def _ops(function: FunctionUnderTest, mesh: Mesh) -> list[Op]:
    calls = equations(_jaxpr(function, mesh, function.operands))
    return [e.params["op"] for e in calls if e.primitive is partitioned_p]


def _jaxpr(function: FunctionUnderTest, mesh: Mesh, operands: Sequence[object]) -> Jaxpr:
    """The function itself, also where its gradient is under test."""
    with jax.set_mesh(mesh):
        call = jax.make_jaxpr(lambda *xs: FunctionUnderTest.call(function, function.fn, xs))
        return call(*operands).jaxpr
