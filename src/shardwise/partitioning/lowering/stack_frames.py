"""Keeps Python stack frames out of the module to which JAX lowers a per-device function.

XLA copies that module's instructions into the program with their `stack_frame_id`, but without the
table that the ids refer to. When it then inlines a loop of one step, such as a ring of two devices,
it can join those ids into a cycle, and compilation never ends.
"""

from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from shardwise import _compat


def drop_stack_frames() -> None:
    """Call first in a per-device function. It emits no instruction, and op names are kept."""
    _drop_stack_frames_p.bind()


def _lower(ctx: mlir.LoweringRuleContext) -> list[ir.Value]:
    _compat.stop_recording_stack_frames(ctx.module_context)
    return []


_drop_stack_frames_p = Primitive("shardwise_drop_stack_frames")
_drop_stack_frames_p.multiple_results = True
_drop_stack_frames_p.def_impl(list)
_drop_stack_frames_p.def_abstract_eval(list)
mlir.register_lowering(_drop_stack_frames_p, _lower)
