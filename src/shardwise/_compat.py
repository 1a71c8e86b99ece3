"""Every use of JAX's private modules, and every difference between its versions.

Each entry says why it is needed, and has a test in `tests/test_compat.py` that fails clearly when
JAX moves it.
"""

import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
from jax._src import config as _config
from jax._src import core as _core
from jax._src import custom_partitioning as _custom_partitioning
from jax._src import mesh as _mesh
from jax._src import pjit as _pjit
from jax._src import sharding_impls as _sharding_impls
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import pxla as _pxla
from jax._src.lax import lax as _lax
from jax._src.lib import utils as _jaxlib_utils
from jax._src.named_sharding import DuplicateSpecError as _DuplicateSpecError
from jax.experimental.layout import with_layout_constraint as _with_layout_constraint
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Sharding

# JAX 0.12 removed GSPMD, the only caller of the infer and propagate callbacks. The flag that
# selected it is still accepted there, so only the version tells.
HAS_GSPMD = jax.__version_info__ < (0, 12)

# In JAX 0.10, Shardy aborts the process if the mesh has a non-ASCII axis name. 0.11.2 does not.
NEEDS_ASCII_AXIS_NAMES = jax.__version_info__ < (0, 11, 2)

# The `inline` of a jit that leaves no equation of its own. JAX 0.11 changed what True means.
INLINE = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# What JAX raises for a type that Explicit axes do not allow. The first two have no public name.
SHARDING_ERRORS = (
    _core.ShardingTypeError,
    _DuplicateSpecError,
    TypeError,
    ValueError,
    NotImplementedError,
)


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


def stop_recording_stack_frames(ctx: mlir.LoweringRuleContext) -> tuple[()]:
    """A lowering rule, after which the rest of its module has no stack frames.

    JAX reads `jax_traceback_in_locations_limit` only when it begins to lower a module.
    """
    caches = ctx.module_context.traceback_caches
    with _config.traceback_in_locations_limit(0):
        caches.traceback_to_location_cache = type(caches)().traceback_to_location_cache
    return ()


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


@contextmanager
def callback_errors_silenced() -> Iterator[None]:
    """JAX logs the traceback of a host callback that fails, even if the error is caught."""
    logger = logging.getLogger("jax._src.callback")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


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


def splash_attention() -> tuple[Callable[..., Any], ...]:
    """Splash attention's `MaskInfo`, and its three Pallas calls: forward, dq, and dk with dv.

    Its public kernel takes a mask that is fixed while tracing, or else a dense one, and its
    backward pass takes no log-sum-exp from outside. A ring needs both.
    """
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    return (
        splash.mask_info_lib.MaskInfo,
        splash._splash_attention_forward,
        splash._splash_attention_bwd_dq,
        splash._splash_attention_bwd_dkv,
    )


def with_layout_constraint(array: jax.Array, layout: Any) -> jax.Array:
    """Left out before JAX 0.12, where the constraint is lost and gathers its operand besides."""
    return _with_layout_constraint(array, layout) if jax.__version_info__ >= (0, 12) else array


def attributes_of(equation: JaxprEqn) -> dict[str, Any]:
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


def composite_constant_count(equation: JaxprEqn) -> int:
    """How many leading operands are the decomposition's constants. Only their empty names tell."""
    decomposition = equation.params.get("call_jaxpr") or equation.params["jaxpr"]  # before 0.12
    return (decomposition.jaxpr.debug_info.arg_names or ()).count("")


def scan_operands(
    equation: JaxprEqn, operands: list[Any]
) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's constants, carry and scanned arrays. Newer versions keep trees, not counts."""
    if "ft_in" in equation.params:
        consts, carry, xs = map(list, equation.params["ft_in"].update(operands).unpack())
        return consts, carry, xs
    start = equation.params["num_consts"]
    end = start + equation.params["num_carry"]
    return operands[:start], operands[start:end], operands[end:]


def register_linearization(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Gives `grad` a rule of its own, in place of the jvp rule. JAX's table has no public name.

    `rule(nonzero, primals, **params)` returns the results, which of them have tangents, and the
    function from tangents to tangents. From JAX 0.11 a rule has a second kind of residuals.
    """
    residuals = (None,) * (1 if jax.__version_info__ < (0, 11) else 2)

    def linearize(_: bool, nonzero: list[bool], *primals: Any, **params: Any) -> tuple[Any, ...]:
        results, nonzero, linear = rule(nonzero, primals, **params)
        return results, nonzero, *residuals, lambda *args: linear(args[len(residuals) :])

    _ad.primitive_linearizations[primitive] = linearize


def varying_axes_unchecked() -> AbstractContextManager[None]:
    """Turns off an enclosing `shard_map`'s varying-axes check, which FFI and Pallas calls fail."""
    return _config._check_vma(False)


def without_concrete_mesh() -> AbstractContextManager[None]:
    """`jax.set_mesh(None)`, which JAX refuses while it traces."""
    return _sharding_impls._internal_use_concrete_mesh(_mesh.empty_concrete_mesh)


@contextmanager
def lowering_parts_of_axes() -> Iterator[None]:
    """Lets a `shard_map` be lowered on a finer mesh than the program's.

    JAX would lower it with `set_mesh`'s mesh in its place. And the XLA of JAX 0.11 aborts on a
    collective that names two adjacent parts, unless its groups are written as lists.
    """
    lists = _config.use_rgv3(False) if jax.__version_info__[:2] == (0, 11) else nullcontext()
    with without_concrete_mesh(), lists:
        yield


def is_live(array: jax.Array) -> bool:
    """False for a tracer of a `grad` or `vmap` that has ended. JAX tells only by raising."""
    return not isinstance(array, jax.core.Tracer) or array._trace.is_valid()


def to_hlo_sharding(sharding: Sharding, rank: int) -> Any:
    """XLA's form of a sharding: unlike `devices_indices_map`, it allows uneven blocks."""
    return sharding._to_xla_hlo_sharding(rank)


def with_device_assignment(
    ctx: mlir.LoweringRuleContext, mesh: AbstractMesh
) -> mlir.LoweringRuleContext:
    """A lowering context that has devices, which `custom_partitioning` insists on.

    JAX supplies them only for primitives on a private list, and refuses a program with such a
    primitive if it has an abstract mesh or two meshes. Our callbacks use no device, so any will do.
    """
    devices = (jax.devices()[0],) * max(mesh.size, 1)
    with_devices = mlir.ShardingContext(len(devices), devices, None if mesh.empty else mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=with_devices))


def lower_with_rule(
    traced: jax.stages.Traced,
    platforms: tuple[str, ...] | None,
    primitive: Primitive,
    rule: Callable[..., Any],
) -> jax.stages.Lowered:
    """Lowers with another rule for one primitive. The rule is in the keys of JAX's caches."""
    parameters = mlir.LoweringParameters(override_lowering_rules=((primitive, rule),))
    return traced.lower(lowering_platforms=platforms, _private_parameters=parameters)


def devices_of(lowered: jax.stages.Lowered) -> tuple[jax.Device, ...] | None:
    """The devices that a program is lowered for, or None if it has only an abstract mesh."""
    devices = getattr(lowered._lowering, "_device_list")  # noqa: B009
    return None if devices is None else tuple(devices)


def is_tracing() -> bool:
    """Whether a transformation encloses this call, which its arguments need not show."""
    return not _core.trace_state_clean()


def with_cache_miss(jitted: Any, cache_miss: Callable[..., Any]) -> Any:
    """A copy of a jit that calls `cache_miss` whenever it leaves JAX's C++ fast path.

    No other hook sees a call's shardings and yet costs a repeated call nothing.
    """
    copy = jitted.__new__(type(jitted))
    copy.__setstate__(jitted.__getstate__() | {"cache_miss": cache_miss})
    return copy


def call_uncached(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a `cache_miss` must return: a jit's results, and the entry for its fast path."""
    return jitted._cache_miss(*args, **kwargs)


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """A jit's `static_argnums` and `static_argnames`, each completed from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def with_weak_type_of(array: jax.Array, type_: jax.ShapeDtypeStruct) -> jax.Array:
    """No public function makes an array weakly typed."""
    if jax.typeof(array).weak_type == type_.weak_type:
        return array
    return _lax._convert_element_type(array, array.dtype, weak_type=type_.weak_type)


def named_axes() -> tuple[tuple[Hashable, int], ...]:
    """The axes of the enclosing `shard_map`s and `vmap`s, with their sizes."""
    return tuple(_core.get_axis_env().axis_sizes.items())


def with_the_options_of(jitted: object) -> Callable[[Callable[..., Any]], object] | None:
    """A decorator like the `jax.jit(...)` that made `jitted`, or None if no jit made it."""
    options = vars(jitted).get("_jit_info") if type(jitted).__name__ == "PjitFunction" else None
    return options and (lambda function: _pjit._cpp_pjit(function, options))


def without_internal_refs(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Rewrites the `Ref`s that a jaxpr creates as arrays. JAX cannot do so inside a primitive."""
    has_some = any(isinstance(e, _core.InternalMutableArrayEffect) for e in closed.effects)
    return _pxla._discharge_internal_refs(closed) if has_some else closed
