"""Reproduces every message that book/errors.md quotes, under the heading that quotes it."""

import re
import signal
import subprocess
import sys
import textwrap
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from scripts.versions import ROOT
from shardwise._compat import HAS_GSPMD
from tests.helpers import assert_close, make_mesh, put, random

PAGE = (ROOT / "book" / "errors.md").read_text(encoding="utf-8")
QUOTED = {
    heading: re.findall(r"^> `(.+)`$", body, re.M)
    for heading, body in re.findall(r"^### (.+)\n((?:(?!#).*\n)*)", PAGE, re.M)
}
REPRODUCTIONS = {}
IS_OLDEST = jax.__version_info__ < (0, 11)


def reproduces(heading, unless=False, because=""):
    """Registers a generator of texts, one for each of the heading's quotations."""

    def register(reproduction):
        REPRODUCTIONS[heading] = pytest.param(
            heading, reproduction, marks=pytest.mark.skipif(unless, reason=because), id=heading
        )
        return reproduction

    return register


def raised(fn, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        jax.block_until_ready(fn(*args, **kwargs))
    return f"{caught.type.__name__}: {caught.value}"


def warned(fn, *args):
    with pytest.warns(UserWarning) as caught:
        fn(*args)
    return f"UserWarning: {caught[0].message}"


def last_words(script):
    """What a process that runs the script prints, and what a shell would say of its death."""
    prelude = """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        import jax, numpy as np
        from jax.experimental.custom_partitioning import custom_partitioning
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
        mesh = jax.make_mesh((2, 4), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
        x = jax.device_put(np.ones((8, 8, 8)), jax.NamedSharding(mesh, jax.P("x", "y")))
        op = custom_partitioning(lambda x: x)
        def running(per_device):
            return lambda mesh, args, out: (mesh, per_device, out.sharding, (args[0].sharding,))
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode != 0
    return done.stderr + (signal.strsignal(-done.returncode) if done.returncode < 0 else "")


def auto():
    return make_mesh(AxisType.Auto, x=2, y=4)


def explicit():
    return make_mesh(AxisType.Explicit, x=2, y=4)


def operands(mesh=None, x=("x", None), w=(None, "y")):
    mesh = mesh or auto()
    return put(random(16, 32), mesh, P(*x)), put(random(32, 24), mesh, P(*w))


def split_along_k(mesh):
    return operands(mesh, (None, "y"), ("y", None))


def matmul(kernel=None, per_device=None, edit=None, rule="m k, k n -> m n", **options):
    """A sound hand-written matmul, until one of the arguments breaks it."""

    def partition(mesh, arg_shapes, result_shape):
        m, k = arg_shapes[0].sharding.spec
        _, n = arg_shapes[1].sharding.spec
        x, w, result = (NamedSharding(mesh, P(*spec)) for spec in ((m, k), (k, n), (m, n)))
        shardings = edit(result, (x, w)) if edit else (result, (x, w))
        return mesh, per_device or (lambda x, w: lax.psum(x @ w, k or ())), *shardings

    op = custom_partitioning(kernel or (lambda x, w: x @ w))
    op.def_partition(partition, sharding_rule=rule, **options)
    return op


def raised_by_matmul(**faults):
    return raised(jax.jit(matmul(**faults)), *operands())


@reproduces("A host callback in the per-device function")
def _():
    yield last_words("""
        def chatty(x):
            jax.debug.print("{}", x.sum())
            return x
        op.def_partition(running(chatty), sharding_rule="i j k -> i j k")
        jax.jit(op)(x).block_until_ready()
    """)


@reproduces("An exception in infer or propagate", not HAS_GSPMD, "this JAX has no GSPMD")
def _():
    output = last_words("""
        jax.config.update("jax_use_shardy_partitioner", False)
        op.def_partition(running(lambda x: x), infer_sharding_from_operands=lambda *_: None)
        jax.jit(op)(x)
    """)
    yield from [output] * 3


@reproduces("An axis name that is not ASCII")
def _():
    yield last_words("""
        mesh = jax.make_mesh((2, 4), ("\\xe9", "y"), (jax.sharding.AxisType.Auto,) * 2)
        x = jax.device_put(np.ones(8), jax.NamedSharding(mesh, jax.P("\\xe9")))
        op.def_partition(running(lambda x: jax.lax.psum(x, "\\xe9")), sharding_rule="i -> i")
        jax.jit(op)(x)
    """)


@reproduces("Any exception in the callback")
def _():
    yield raised_by_matmul(per_device=lambda x, w: 1 / 0)


@reproduces("A block of the wrong shape")
def _():
    yield raised_by_matmul(per_device=lambda x, w: x)


@reproduces("A spec in place of a sharding")
def _():
    yield raised_by_matmul(edit=lambda result, operands: (result.spec, operands))


@reproduces("Operand shardings that are not a tuple")
def _():
    yield raised_by_matmul(edit=lambda result, operands: (result, list(operands)))


@reproduces("One axis on two dimensions")
def _():
    yield raised(jax.jit(matmul()), *operands(x=("y", None)))


@reproduces("A sharding with no spec")
def _():
    specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
    mapped = jax.shard_map(matmul(), mesh=auto(), axis_names={"x"}, check_vma=False, **specs)
    yield raised(jax.jit(mapped), *operands())


@reproduces("A split over part of an axis")
def _():
    flat, w = put(random(64), auto(), P("y")), put(random(32, 24), auto(), P())
    yield raised(jax.jit(lambda x, w: matmul()(x.reshape(2, 32), w)), flat, w)
    grouped = matmul(kernel=lambda q, k: q, rule="(n g) h, n h -> (n g) h", g=4)
    q, k = put(random(8, 16), auto(), P("y")), put(random(2, 16), auto(), P())
    yield raised(jax.jit(lambda q, k: grouped(q, 2 * k)), q, k)


@reproduces("64-bit mode as a context manager", not IS_OLDEST, "it works on this JAX")
def _():
    op = jax.jit(sw.partitioned("m n -> m")(lambda x: x.argmax(1)))
    with jax.enable_x64(), warnings.catch_warnings(action="ignore"):
        text = raised(op, put(random(4, 6, dtype=np.float64), auto(), P("x")))
    yield text


@reproduces("Callbacks and no rule")
def _():
    yield raised_by_matmul(rule=None, infer_sharding_from_operands=lambda *_: None)


@reproduces("A rule that does not fit the operands")
def _():
    yield raised_by_matmul(rule="mk,kn->mn")
    yield raised(jax.jit(matmul(lambda x, scale=2.0: scale * x, rule="m k -> m k")), operands()[0])


@reproduces("Factors declared out of order")
def _():
    yield raised_by_matmul(need_replication_factors=("n", "m"))


@reproduces("A compound factor with no size")
def _():
    yield raised(matmul, rule="(h g) k, k n -> (h g) n")


@reproduces("A compound factor of size 1")
def _():
    yield raised_by_matmul(rule="(h g) k, k n -> (h g) n", h=16, g=1)


@reproduces("A factor twice in one array")
def _():
    yield raised_by_matmul(rule="m m, k n -> m n")


@reproduces("A reduction factor in a result")
def _():
    yield raised_by_matmul(reduction_factors=("m",))


@reproduces("Differentiating the op")
def _():
    yield raised(jax.vjp, matmul(), *operands())


@reproduces("Mapping the op")
def _():
    yield raised(jax.vmap(matmul()), random(2, 16, 32), random(2, 32, 24))


def unregistered(x):
    return jax.ffi.ffi_call("unregistered", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@reproduces("Transforming a custom call or a composite")
def _():
    yield raised(jax.jit(jax.grad(unregistered)), 1.0)
    yield raised(jax.vmap(unregistered), random(2))
    yield raised(jax.grad(lax.composite(lambda x: 2 * x, "my.double")), 1.0)


def identity_with_backward(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return identity


@reproduces("Forward mode through a `custom_vjp`")
def _():
    yield raised(jax.jacfwd(identity_with_backward(lambda g: g)), 1.0)


@reproduces("A kernel that closes over an array")
def _():
    bias = jnp.arange(24.0)
    text = raised_by_matmul(kernel=lambda x, w: x @ w + bias)
    assert text == "AssertionError: "
    yield text


@reproduces("A traced or keyword-only argument")
def _():
    yield raised(jax.jit(custom_partitioning(lambda x, s: s * x, static_argnums=(1,))), 1.0, 2.0)
    yield raised(custom_partitioning(lambda x, *, s: s * x), 1.0, s=2.0)


@reproduces("A collective in the kernel")
def _():
    yield raised_by_matmul(kernel=lambda x, w: lax.psum(x @ w, "y"))


@reproduces("A real round trip that does not match its operand")
def _():
    a = put(random(8, 16, 24), explicit(), P("x", "y"))
    yield raised(lambda: a + sw.irfftn(sw.rfftn(a)))
    yield raised(lax.scan, lambda a, _: (sw.irfftn(sw.rfftn(a)), None), a, length=2)


@reproduces("An ambiguous result")
def _():
    yield raised(jax.jit(matmul()), *split_along_k(explicit()))


def opaque(x, w):
    return jnp.zeros((16, 24))


@reproduces("The per-device function under `jax.set_mesh`", IS_OLDEST, "it works on this JAX")
def _():
    with jax.set_mesh(explicit()):
        doubled = matmul(per_device=lambda x, w: 2 * (x @ w))
        texts = [raised(jax.jit(doubled), *operands(explicit()))]
        texts += [raised(jax.jit(matmul(opaque)), *split_along_k(explicit()))]
    yield from texts


@reproduces("An operand that does not fit a `shard_map`")
def _():
    mapped = jax.shard_map(jnp.sin, mesh=explicit(), in_specs=P("x"), out_specs=P("x"))
    yield raised(mapped, put(random(8), explicit(), P("y")))


@reproduces("A missing sum in a `shard_map`")
def _():
    mapped = jax.shard_map(jnp.sum, mesh=auto(), in_specs=P("y"), out_specs=P())
    yield raised(jax.jit(mapped), random(8))


@reproduces("A cotangent with another sharding")
def _():
    identity = identity_with_backward(lambda g: jax.reshard(g, NamedSharding(explicit(), P())))
    x = put(random(8), explicit(), P("y"))
    yield raised(jax.vjp(identity, x)[1], x)


@reproduces("No mesh in context")
def _():
    yield raised(jax.jit(lambda x: jax.reshard(x, NamedSharding(explicit(), P("x")))), random(8))


@reproduces("Two meshes")
def _():
    other = make_mesh(AxisType.Auto, a=4, b=2)
    yield raised(jax.jit(matmul()), operands()[0], put(random(32, 24), other, P("a")))


@reproduces("A logical axis")
def _():
    yield raised(NamedSharding, auto(), P("batch"))


@reproduces("A size that the axes do not divide")
def _():
    yield raised(put, random(10), auto(), P("y"))


@reproduces("A permute over axes out of order", IS_OLDEST, "this JAX raises nothing")
def _():
    spec = P(("x", "y"))
    mapped = jax.shard_map(
        lambda x: lax.ppermute(x, ("y", "x"), [(0, 1)]), mesh=auto(), in_specs=spec, out_specs=spec
    )
    yield raised(jax.jit(mapped), random(8))


@reproduces("Too few devices")
def _():
    yield raised(jax.make_mesh, (4, 64), ("x", "y"))
    yield raised(jax.config.update, "jax_num_cpu_devices", 256)


def doubled(x, tile=(8, 128), interpret=True):
    def double_tile(x, y):
        y[...] = 2 * x[...]

    spec, like_x = pl.BlockSpec(tile, lambda i: (i, 0)), jax.ShapeDtypeStruct(x.shape, x.dtype)
    options = {"in_specs": [spec], "out_specs": spec, "interpret": interpret}
    return pl.pallas_call(double_tile, like_x, grid=len(x) // tile[0], **options)(x)


def by_rows(kernel):
    return sw.partitioned("m n -> m n", need_replication_factors="n")(lambda x: kernel(x))


def split_rows(mesh):
    return put(random(32, 128), mesh, P("y"))


def lowered_for_tpu(function, x):
    return jax.jit(function).trace(x).lower(lowering_platforms=("tpu",))


@reproduces("A grid of size 0, or rows that are NaN")
def _():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of JAX 0.12.2
        message = raised(pltpu.emit_pipeline, lambda: None, grid=(4 // 8,))
    yield message
    yield raised(sw.check, by_rows(doubled), random(8, 128), mesh=explicit())


@reproduces("A block shape that does not fit")
def _():
    op = by_rows(lambda x: doubled(x, (len(x) // 2, 128), interpret=False))
    yield raised(lowered_for_tpu, op, put(random(96, 128), explicit(), P("y")))  # tiles of 12 rows
    yield raised(doubled, random(3, 8, 128))


@reproduces("`pallas_call` on Explicit axes")
def _():
    yield raised(doubled, split_rows(explicit()))


@reproduces("`pallas_call` in a `shard_map`")
def _():
    mapped = jax.shard_map(doubled, mesh=auto(), in_specs=P("y"), out_specs=P("y"))
    yield raised(jax.jit(mapped), split_rows(auto()))


@reproduces("A Pallas kernel on several TPUs")
def _():
    def kernel(x):
        return doubled(x, interpret=False)

    cured = sw.jit(by_rows(kernel)).trace(split_rows(auto()))
    assert "tpu_custom_call" in cured.lower(lowering_platforms=("tpu",)).as_text()
    yield raised(lowered_for_tpu, kernel, split_rows(auto()))


@reproduces("A Pallas kernel on a CPU")
def _():
    yield raised(doubled, jax.device_put(random(8, 128), jax.devices("cpu")[0]), interpret=False)


@reproduces("Differentiating a Pallas kernel")
def _():
    yield raised(jax.jit(jax.grad(lambda x: by_rows(doubled)(x).sum())), split_rows(auto()))


@reproduces("Export, and abstract meshes")
def _():
    yield raised(jax.export.export(jax.jit(matmul())), *operands())
    whole = NamedSharding(auto().abstract_mesh, P())
    abstract = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole) for x in operands())
    yield raised(jax.jit(matmul()).trace(*abstract).lower, lowering_platforms=("cpu",))


@reproduces("Inside your own primitive")
def _():
    primitive = Primitive("mine")
    primitive.def_abstract_eval(lambda x, w: x.update(shape=(16, 24)))
    mlir.register_lowering(primitive, mlir.lower_fun(matmul(), multiple_results=False))
    yield raised(jax.jit(primitive.bind), *operands())


@reproduces("A custom call with no handler")
def _():
    yield raised(jax.jit(unregistered), random(2))


@reproduces(
    "The gradient of a split real FFT",
    unless=jax.__version_info__ >= (0, 12, 2),
    because="JAX 0.12.2 mended it",
)
def _():
    yield last_words("""
        fft, c = jax.numpy.fft, np.ones((8, 8, 5))
        loss = lambda x: (fft.irfftn(fft.rfftn(x) * c) ** 2).sum()
        jax.jit(jax.grad(loss))(x).block_until_ready()
    """)


@reproduces("A reshard that gathers everything")
def _():
    yield last_words("""
        eighths = jax.device_put(x, jax.NamedSharding(mesh, jax.P(("x", "y"))))
        jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P(None, "y", "x")))(eighths)
        raise SystemExit(1)
    """)


@reproduces("A malformed rule")
def _():
    yield raised(sw.Rule, "m k, k n -> m n)")


@reproduces("Operands that do not fit the rule")
def _():
    yield raised(sw.partitioned("i j -> i j")(jnp.sin), random(8))


@reproduces("A kernel that does not fit the rule")
def _():
    yield raised(sw.partitioned("i -> i")(lambda x: jnp.zeros(8)), put(random(8), auto(), P("y")))


@reproduces("A kernel that returns its halo, or no margin")
def _():
    yield raised(sw.partitioned("i -> i", halo={"i": 1})(lambda u: u), random(8))
    yield raised(sw.partitioned("i -> i", result_halo={"i": 1})(lambda u: u), random(8))


@reproduces("A halo that is too narrow")
def _():
    op = sw.partitioned("i -> i", halo={"i": 1})(lambda u: jnp.roll(u, 2)[1:-1])
    yield raised(sw.check, op, random(8), mesh=auto())


@reproduces("A rule that is too long")
def _():
    yield raised(sw.Rule, "i " * 30_000)


def split_vector():
    return put(random(8), auto(), P("y"))


@reproduces("A size that is not a multiple of the tile")
def _():
    yield raised(sw.partitioned("i -> i", multiple_of={"i": 8})(jnp.sin), random(12))


@reproduces("An unknown reduction")
def _():
    yield raised(sw.Rule, "i ->", reduction_factors={"i": "mean"})
    yield raised(sw.Rule, "i j ->", reduction_factors={"i": "sum", "j": "max"})


def raised_by_defvjp(save=lambda x: x, residuals="i", backward=lambda x, dy: dy + 0 * x):
    op = sw.partitioned("i ->", reduction_factors="i")(lambda x: x.sum())
    op.defvjp(lambda x: (x.sum(), save(x)), backward, residuals=residuals)
    return raised(jax.vjp, op, split_vector())


@reproduces("Residuals that do not fit")
def _():
    yield raised_by_defvjp(residuals="i, i")
    yield raised_by_defvjp(save=lambda x: (x, x.max()), residuals="i, ", backward=lambda r, _: r[0])


@reproduces("Cotangents that do not fit")
def _():
    yield raised_by_defvjp(backward=lambda x, dy: (x, x))
    yield raised_by_defvjp(backward=lambda x, dy: dy)


@reproduces("A kernel that has changed")
def _():
    scales = iter(range(100))
    yield raised(sw.partitioned("i -> i")(lambda x: x * next(scales)), split_vector())


@reproduces("A kernel that fails on its blocks")
def _():
    op = sw.partitioned("i -> i")(lambda x: x + jnp.ones(8))
    with pytest.raises(TypeError) as caught:
        op(split_vector())
    yield "\n".join(caught.value.__notes__)
    yield warned(jax.jit(op), split_vector())


@reproduces("A forgotten collective")
def _():
    yield warned(sw.partitioned("i ->", permutation_factors="i")(lambda x: x.sum()), split_vector())


@reproduces("One key for every block")
def _():
    op = sw.partitioned("i, -> i")(lambda x, key: x + jax.random.normal(key, x.shape))
    yield raised(op, split_vector(), jax.random.key(0))


@reproduces("A `Ref`")
def _():
    ref = jax.new_ref(jnp.zeros(8))
    yield raised(sw.partitioned("i -> i")(lambda ref: jax.ref.swap(ref, ..., 1.0)), ref)
    yield raised(jax.jit(sw.partitioned("i -> i")(lambda x: x * ref[0])), random(8))


@reproduces("Symbolic shapes")
def _():
    shape, sharding = jax.export.symbolic_shape("4 * b"), split_vector().sharding
    x = jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)
    yield raised(jax.export.export(jax.jit(sw.partitioned("i -> i")(jnp.sin))), x)


@reproduces("An op that runs whole")
def _():
    yield warned(jax.export.export(jax.jit(lambda x, w: sw.matmul(x, w))), *operands())


@reproduces("A verdict from `sw.check`")
def _():
    yield raised(sw.check, sw.partitioned("i -> i")(lambda x: x[::-1]), random(8), mesh=auto())
    op = sw.partitioned("i -> i")(lambda x: x)
    op.defvjp(lambda x: (x, ()), lambda _, dy: dy * len(dy) / 8)
    yield raised(sw.check, op, random(8), mesh=explicit(), grad=True)


@reproduces("No rule from `sw.suggest_rule`")
def _():
    yield raised(sw.suggest_rule, jnp.sort, random(1, 8))
    yield warned(sw.suggest_rule, jnp.tanh, random(1, 8))
    yield raised(sw.suggest_rule, jnp.outer, random(4096), random(2048))
    yield raised(sw.suggest_rule, lambda x: x + np.random.default_rng().random(), random(8))
    yield raised(sw.suggest_rule, lambda x: x * np.nan, random(8))


@pytest.mark.parametrize(("heading", "reproduction"), list(REPRODUCTIONS.values()))
def test_the_quoted_messages_are_what_is_said(heading, reproduction):
    for quotation, text in zip(QUOTED[heading], reproduction(), strict=True):
        assert re.search(".*".join(map(re.escape, quotation.split("..."))), text), text


def test_every_quotation_has_a_reproduction():
    assert set(QUOTED) == {*REPRODUCTIONS, "TPU"}  # which tpu/test_book.py does, with libtpu
    assert sum(map(len, QUOTED.values())) == len(re.findall(r"^>\s*\S", PAGE, re.M))


def test_the_cure_for_a_mesh_that_leaks_into_the_per_device_function():
    def per_device(x, w):
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return lax.psum(x @ w, "y")

    x, w = split_along_k(explicit())
    with jax.set_mesh(explicit()):
        assert_close(jax.jit(matmul(opaque, per_device))(x, w), np.asarray(x) @ np.asarray(w))
