"""Refuses the calls that JAX would fail on later, with an obscure message or an abort."""

from collections.abc import Sequence

import jax

from shardwise import _compat
from shardwise.partitioning.tracing.op import Op
from shardwise.shardings.known import mesh_of


def refuse_unsupported(op: Op, operands: Sequence[jax.Array]) -> None:
    mesh = mesh_of(operands)
    is_split = mesh.size > 1 and not mesh.are_all_axes_manual
    shapes = [type_.shape for type_ in op.operand_types]
    if is_split and any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        raise ValueError(
            f"{op.declared.name} cannot be split with the symbolic shapes {shapes}, since its plan "
            "depends on the sizes. Export it for fixed sizes, or for one device."
        )
    needs_ascii = _compat.NEEDS_ASCII_AXIS_NAMES and jax.config.jax_use_shardy_partitioner
    if needs_ascii and not str(mesh.axis_names).isascii():
        raise ValueError(
            f"JAX {jax.__version__} aborts on a mesh whose axis names are not ASCII, such as "
            f"{mesh.axis_names}. Rename the axes, or use JAX 0.11.2 or later."
        )
    if op.effects and any(isinstance(value, jax.Ref) for value in op.whole.closed.consts):
        is_traced = any(isinstance(operand, jax.core.Tracer) for operand in operands)
        writes = any(type(effect).__name__ != "ReadEffect" for effect in op.effects)
        if is_traced or (is_split and writes):
            raise TypeError(
                f"The kernel of {op.declared.name} closes over a Ref. Pass ref[...] as an operand, "
                "return the new value, and assign it after the call."
            )
