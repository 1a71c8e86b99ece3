"""Where an op gets its specs: from types, from arrays, from propagation or from `out_sharding`."""

from collections.abc import Sequence

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from shardwise.partitioning.planning.plan import is_allowed
from shardwise.partitioning.planning.result_specs import result_specs
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.tracing.per_device import Shardings, choose_plan
from shardwise.shardings.decoding import cuts_in, decode
from shardwise.shardings.known import is_staged, known_sharding, mesh_in_effect, undecided_axes
from shardwise.shardings.parts import cut_mesh, strides_of
from shardwise.shardings.specs import Axes, OpenSpec, Spec, only, to_open_spec, to_spec

OutShardings = tuple[NamedSharding | None, ...]  # one for each result


def at_the_call(
    op: Op, operands: Sequence[jax.Array], out_shardings: OutShardings
) -> Shardings | None:
    """The shardings, or None if XLA has yet to choose some."""
    if not any(map(is_staged, operands)):
        return of_arrays(op, operands, out_shardings)
    shardings = of_types(op, list(map(jax.typeof, operands)), out_shardings)
    return None if undecided_axes(shardings.mesh.abstract_mesh) else shardings


def of_types(op: Op, avals: Sequence[ShapedArray], out_shardings: OutShardings) -> Shardings:
    """What the types tell, which is nothing about Auto axes."""
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    mesh = mesh_in_effect(meshes + [s.mesh.abstract_mesh for s in out_shardings if s])
    for other in meshes:
        if other != mesh and not mesh.manual_axes and (other.explicit_axes or mesh.explicit_axes):
            raise ValueError(
                f"The operands of {op.name} are on two meshes, {mesh} and {other}, and Explicit "
                "axes cannot mix under jit. Move them to one mesh with jax.device_put first."
            )
    in_specs = tuple(to_spec(aval.sharding.spec, aval.ndim) for aval in avals)
    return _with_out_specs(op, mesh, in_specs, out_shardings)


def of_arrays(op: Op, operands: Sequence[jax.Array], out_shardings: OutShardings) -> Shardings:
    """What concrete arrays tell. Those on another mesh are read in terms of the largest."""
    shardings = [known_sharding(operand) for operand in operands]
    known = [sharding for sharding in [*shardings, *out_shardings] if sharding is not None]
    if not any(out_shardings):  # the results can follow only the mesh that splits something
        known.sort(key=lambda sharding: not any(to_spec(sharding.spec, 0)))
    meshes = [sharding.mesh for sharding in known]
    context = jax.sharding.get_abstract_mesh()
    largest_first = sorted(meshes, key=lambda mesh: (-mesh.size, not isinstance(mesh, Mesh)))
    mesh = context if context.manual_axes else next(iter(largest_first), context)

    def spec_of(sharding: NamedSharding | None, type_: jax.ShapeDtypeStruct) -> Spec:
        if sharding is None or sharding.mesh.size != mesh.size:
            return ((),) * type_.ndim
        if sharding.mesh.shape_tuple == mesh.shape_tuple:
            return only(to_spec(sharding.spec, type_.ndim), mesh.auto_axes + mesh.explicit_axes)
        return decode(sharding, type_.shape, mesh.shape)

    in_specs = tuple(map(spec_of, shardings, op.operand_types))
    return _with_out_specs(op, mesh, in_specs, out_shardings)


def of_propagation(op: Op, mesh: AbstractMesh, chosen: Sequence[Sharding | None]) -> Shardings:
    """What XLA chose for the operands and then the results, which may be parts of mesh axes."""
    arrays = list(zip(chosen, op.operand_types + op.result_types, strict=True))
    cuts = [cut for sharding, type_ in arrays for cut in cuts_in(sharding, type_.shape, mesh.shape)]
    if op.is_pinned and op.forward_split:
        cuts = list(strides_of(op.forward_split.mesh.shape).values())
    mesh, count = cut_mesh(mesh, cuts)[0].abstract_mesh, len(op.operand_types)
    specs = tuple(only(decode(s, x.shape, mesh.shape), mesh.auto_axes) for s, x in arrays)
    # Propagation does not reach the result of operands on two meshes.
    reached = [spec if sharding else None for sharding, spec in zip(chosen, specs, strict=True)]
    out_specs = result_specs(op.signature, mesh.shape, specs[:count], reached[count:])
    return Shardings(mesh, specs[:count], out_specs).parts_for(op)[0]


def of_results(op: Op, typed: Shardings, auto_axes: Axes) -> Shardings | None:
    """Operand specs that suit the `out_specs`. None if those split the kernel over no Auto axis."""
    typed, parts = typed.parts_for(op)
    signature, assignment = op.signature, choose_plan(op, typed)[1].assignment
    used = [p for axis in auto_axes for p in parts[axis] if p in sum(assignment.values(), ())]
    if not used:
        return None
    # A kernel that moves the axes itself, as an FFT does, takes its operands split in any way.
    in_results = {factor.name for result in signature.results for factor in result.factors}
    movable = [name for name, _ in signature.splittable if name in signature.permuted - in_results]
    in_operands = {axis for x in signature.operands for axes in x.spec(assignment) for axis in axes}
    for axis in (axis for axis in used if axis not in in_operands):
        for name in sorted(movable, key=lambda name: len(assignment.get(name, ()))):
            extended = assignment | {name: (*assignment.get(name, ()), axis)}
            if is_allowed(signature, extended, typed.axis_sizes):
                assignment = extended
                break
    return typed._replace(in_specs=tuple(x.spec(assignment) for x in signature.operands))


def open_specs(op: Op, out_shardings: OutShardings) -> list[OpenSpec | None]:
    return [
        None if sharding is None else to_open_spec(sharding.spec, type_.ndim)
        for sharding, type_ in zip(out_shardings, op.result_types, strict=True)
    ]


def _with_out_specs(
    op: Op, mesh: Mesh | AbstractMesh, in_specs: tuple[Spec, ...], out_shardings: OutShardings
) -> Shardings:
    def complete() -> Shardings:
        out_specs = result_specs(op.signature, mesh.shape, in_specs, open_specs(op, out_shardings))
        return Shardings(mesh, in_specs, out_specs)

    return op.cache.get(("out_specs", mesh, in_specs, out_shardings), complete, op.signature)
