"""Every use of JAX's private modules, and every difference between its versions.

Each entry says why it is needed, and has a test in `tests/test_compat.py` that fails clearly when
JAX moves it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import config as _config
from jax._src import core as _core
from jax._src import custom_partitioning as _custom_partitioning
from jax._src import sharding_impls as _sharding_impls
from jax._src.interpreters import mlir as _mlir
from jax._src.lax import lax as _lax
from jax._src.lib import utils as _jaxlib_utils
from jax.sharding import Sharding

# JAX 0.12 removed GSPMD, the only caller of the infer and propagate callbacks. The flag that
# selected it is still accepted there, so only the version tells.
HAS_GSPMD = jax.__version_info__ < (0, 12)


def partition_holders(lowered: jax.stages.Lowered) -> list[Any]:
    """The objects in which XLA will look up the `partition` callbacks of a lowered program.

    Each has `partition`, `in_tree` and `out_tree`. JAX has no public way to watch a callback.
    """
    kept_alive = getattr(lowered._lowering, "compile_args", {}).get("keepalive", ())
    return [x for x in kept_alive if isinstance(x, _custom_partitioning._ShardingCallbackInfo)]


def compile_afresh(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """Compiles without reading the persistent cache or writing to it.

    JAX decides once per process whether to use that cache. So we change the key, with an option
    set to its default, and write nothing under that key.
    """
    with _config.persistent_cache_min_compile_time_secs(float("inf")):
        return lowered.compile({"xla_dump_large_constants": False, **options})


@contextmanager
def xla_warnings_silenced() -> Iterator[None]:
    """Keeps XLA's warnings off stderr, unless the user has chosen a logging level.

    JAX's `jax_logging_level` can raise XLA's level, but unsetting it does not lower it again.
    """
    chosen = jax.config.values["jax_logging_level"] not in (None, "NOTSET")
    if chosen or os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "1":  # 1 is JAX's default: warnings
        yield
        return
    _jaxlib_utils.absl_set_min_log_level(2)
    try:
        yield
    finally:
        _jaxlib_utils.absl_set_min_log_level(1)


def has_cudnn() -> bool:
    """Whether JAX has found cuDNN and an NVIDIA GPU. No public function tells the former."""
    from jax._src.lib import cuda_versions

    try:
        return cuda_versions is not None and bool(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return False


def cudnn_attention(*arrays: jax.Array, scale: float, causal: bool) -> list[jax.Array]:
    """cuDNN's pass from (q, k, v) to (out, lse), or from (q, k, v, lse, out, dout) to (dq, dk, dv).

    `jax.nn.dot_product_attention` rounds the log-sum-exp to 16 bits, takes none as an input to its
    backward pass, and is a `custom_partitioning` op, which cannot stand inside another.
    """
    from jax._src.cudnn import fused_attention_stablehlo as fused

    options: dict[str, object] = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # no bias, and no gradient for one
        "mask_type": fused.MaskType.CAUSAL if causal else fused.MaskType.NO_MASK,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }
    if "score_mod" in fused._dot_product_attention_fwd_impl.__code__.co_varnames:  # not in 0.10
        options |= {"score_mod_name": None, "score_mod_jaxpr": None}
    unused = [jax.numpy.zeros(0, arrays[0].dtype)] * 7  # bias, lengths, offsets, page tables
    if len(arrays) == 3:
        return fused._dot_product_attention_fwd_p.bind(
            *arrays, *unused, **options, is_training=True
        )
    return fused._dot_product_attention_bwd_p.bind(*arrays[:3], *unused, *arrays[3:], **options)


def with_layout_constraint(array: jax.Array, layout: Any) -> jax.Array:
    """Left out before JAX 0.12, where the constraint is lost and gathers its operand besides."""
    from jax.experimental.layout import with_layout_constraint as constrain

    return constrain(array, layout) if jax.__version_info__ >= (0, 12) else array


def text_with_constants(traced: Any) -> str:
    """A program's StableHLO. JAX 0.12 would turn its large constants into arguments."""
    return traced.lower(
        lowering_platforms=(jax.default_backend(),),
        _private_parameters=_mlir.LoweringParameters(hoist_constants_as_args=False),
    ).as_text()


def attributes_of(equation: Any) -> dict[str, Any]:
    """The keywords of an `ffi_call` or a `composite`, whose equation keeps them hashable."""
    from jax._src.ffi import _unwrap_kwargs_hashable
    from jax._src.hashable_array import HashableArray

    attributes = equation.params["attributes"]
    if equation.primitive.name == "ffi_call":
        return _unwrap_kwargs_hashable(attributes)
    return {
        name: tree.unflatten(x.val if isinstance(x, HashableArray) else x for x in leaves)
        for name, leaves, tree in attributes
    }


def composite_constant_count(equation: Any) -> int:
    """How many leading operands are the decomposition's constants. Only their empty names tell."""
    decomposition = equation.params.get("call_jaxpr") or equation.params["jaxpr"]  # before 0.12
    return (decomposition.jaxpr.debug_info.arg_names or ()).count("")


def scan_operands(equation: Any, operands: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's constants, carry and scanned arrays. Newer versions keep trees, not counts."""
    if "ft_in" in equation.params:
        consts, carry, xs = map(list, equation.params["ft_in"].update(operands).unpack())
        return consts, carry, xs
    start = equation.params["num_consts"]
    end = start + equation.params["num_carry"]
    return operands[:start], operands[start:end], operands[end:]


def varying_axes_unchecked() -> Any:
    """Turns off an enclosing `shard_map`'s varying-axes check, which FFI and Pallas calls fail."""
    return _config._check_vma(False)


def weakly_typed(array: jax.Array) -> jax.Array:
    """Gives a block back the weak type of a Python scalar, which `custom_partitioning` drops."""
    return _lax._convert_element_type(array, array.dtype, weak_type=True)


def is_live(array: jax.Array) -> bool:
    """False for a tracer of a `grad` or `vmap` that has ended. JAX tells only by raising."""
    return not isinstance(array, jax.core.Tracer) or array._trace.is_valid()


def to_hlo_sharding(sharding: Sharding, rank: int) -> Any:
    """XLA's form of a sharding: unlike `devices_indices_map`, it allows uneven blocks."""
    return sharding._to_xla_hlo_sharding(rank)


def lower_with_sharding_in_types(ctx: Any, value: Any, aval: Any) -> Any:
    """Pins a lowered value to the Explicit axes of its type, as JAX's own primitives do."""
    return _mlir.lower_with_sharding_in_types(ctx, value, aval)


def with_device_assignment(ctx: Any) -> Any:
    """A lowering context that has devices, which `custom_partitioning` insists on.

    JAX supplies them only for primitives on a private list, and refuses a program with such a
    primitive if it has an abstract mesh or two meshes. Our callbacks use no device, so any will do.
    """
    context = ctx.module_context.axis_context
    devices = context.device_assignment or (jax.devices()[0],) * context.num_devices
    with_devices = _sharding_impls.ShardingContext(context.num_devices, devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=with_devices))


def in_mesh_order(axes: tuple[str, ...]) -> tuple[str, ...]:
    """A per-device function's axes in the mesh's order, the only one that `ppermute` takes.

    JAX 0.10 ignores any other order, and later versions raise. Under `custom_partitioning` no mesh
    is in context to tell it.
    """
    return tuple(axis for axis in _core.get_axis_env().axis_sizes if axis in axes)
