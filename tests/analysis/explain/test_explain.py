import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise._reasons import because
from shardwise.analysis.explain.compilation import Compilation
from shardwise.analysis.explain.hlo import Module
from tests.helpers import make_mesh, put, random

RING = [(i, (i + 1) % 4) for i in range(4)]


@pytest.fixture
def auto():
    return make_mesh(AxisType.Auto, x=2, y=4)


def array(mesh, spec, shape=(16, 24), dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def per_device(fn, mesh, spec=P("x", "y")):  # noqa: B008
    return jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def code(collective):
    return collective.source.split(": ", 1)[1]


def facts(report):
    return [(c.kind, c.axes, c.bytes, c.count) for c in report.collectives]


# A block is 8×6 floats: 192 bytes.
@pytest.mark.parametrize(
    ("fn", "name", "expected"),
    [
        (lambda x: lax.all_gather(x, "y", tiled=True), "all_gather", ("all-gather", ("y",), 576)),
        (lambda x: lax.psum(x, ("x", "y")), "psum", ("all-reduce", ("x", "y"), 336)),
        (lambda x: lax.pmax(x, "x"), "pmax", ("all-reduce", ("x",), 192)),
        (
            lambda x: lax.psum_scatter(x, "y", tiled=True),
            "psum_scatter",
            ("reduce-scatter", ("y",), 144),
        ),
        (
            lambda x: lax.all_to_all(x, "y", 0, 1, tiled=True),
            "all_to_all",
            ("all-to-all", ("y",), 144),
        ),
        (lambda x: lax.ppermute(x, "y", RING), "ppermute", ("collective-permute", ("y",), 192)),
        (
            lambda x: lax.all_gather(x, "y", axis_index_groups=[[0, 1], [2, 3]], tiled=True),
            "all_gather",
            ("all-gather", ("part of y",), 192),
        ),
    ],
)
def test_a_written_collective(mesh, fn, name, expected):
    report = sw.explain(per_device(fn, mesh), array(mesh, P("x", "y")))
    assert facts(report) == [(*expected, 1)]
    assert report.collectives[0].reason == f"written in the code ({name})"
    assert report.collectives[0].source.startswith("test_explain.py:")
    assert f"lax.{name}(x" in code(report.collectives[0])


def test_an_inserted_collective(mesh):
    def total(x):
        doubled = 2 * x
        return doubled.sum(axis=0)

    [collective] = sw.explain(total, put(random(16, 24), mesh, P("y"))).collectives
    assert (collective.kind, collective.axes, collective.bytes) == ("all-reduce", ("y",), 144)
    assert collective.reason == "inserted by XLA for reduce_sum"
    assert code(collective) == "return doubled.sum(axis=0)"


def test_a_gather_is_put_down_to_the_line_that_needs_it(auto):
    def spectrum(x):
        doubled = 2 * x
        return jnp.fft.fft(doubled, axis=0)

    [gather] = sw.explain(spectrum, array(auto, P("y"), (16,), np.complex64)).collectives
    assert gather.reason.startswith("inserted by XLA") and gather.reason.endswith(" fft")
    assert code(gather) == "return jnp.fft.fft(doubled, axis=0)"


def test_a_reshard_into_a_shard_map_is_not_taken_for_written(auto):
    fn = per_device(lambda x: lax.all_gather(x, "x", tiled=True), auto, P("x"))
    report = sw.explain(fn, array(auto, P("x", "y")))
    assert {c.axes: c.reason.split()[0] for c in report.collectives} == {
        ("y",): "inserted",
        ("x",): "written",
    }


def test_a_jitted_function_keeps_its_options(auto):
    whole = NamedSharding(auto, P())
    fn = jax.jit(lambda x, name: x, static_argnums=1, out_shardings=whole)
    report = sw.explain(fn, array(auto, P("y")), "static")
    assert facts(report) == [("all-gather", ("y",), 1152, 1)]
    assert report.collectives[0].reason == "inserted by XLA to give an output its sharding"


def test_nothing_is_run(auto):
    ran = []
    sw.explain(lambda x: jax.debug.callback(ran.append, x.sum()), put(random(8), auto, P("y")))
    jax.effects_barrier()
    assert not ran


def test_one_device_has_no_collectives():
    report = sw.explain(jnp.sum, random(4))
    assert (report.collectives, report.bytes) == ([], 0)


def test_a_mesh_that_no_argument_or_result_names(auto):
    fn = per_device(lambda x: lax.ppermute(x, "y", RING), auto)
    assert facts(sw.explain(fn, random(16, 24))) == [("collective-permute", ("y",), 192, 1)]


def test_a_permuted_device_order():
    devices = np.array(jax.devices())[[3, 0, 6, 5, 1, 7, 2, 4]]
    mesh = Mesh(devices.reshape(2, 4), ("x", "y"))
    for axis in "xy":
        [collective] = sw.explain(jnp.sum, array(mesh, P(axis))).collectives
        assert collective.axes == (axis,)


def shift(x):
    return lax.ppermute(x, "y", RING)


def repeat(times, fn):
    return lambda x: lax.fori_loop(0, times, lambda _, x: fn(x), x)


def test_nested_loops_multiply(mesh):
    fn = per_device(repeat(3, lambda x: repeat(5, shift)(lax.psum(x, "x"))), mesh)
    report = sw.explain(fn, array(mesh, P("x", "y")))
    assert [(c.kind, c.count) for c in report.collectives] == [
        ("all-reduce", 3),
        ("collective-permute", 15),
    ]
    assert report.bytes == 18 * 192


def test_a_loop_of_unknown_length_says_so(auto):
    def until_large(x):
        return lax.while_loop(lambda x: x[0, 0] < 9, shift, x)

    report = sw.explain(per_device(repeat(3, until_large), auto), array(auto, P("x", "y")))
    assert facts(report) == [("collective-permute", ("y",), 192, None)]
    assert "known only at run time" in report.collectives[0].reason
    assert report.bytes == 3 * 192


def test_each_branch_is_listed(auto):
    def either(x):
        return lax.cond(x[0, 0] > 0, shift, lambda x: lax.psum(x, "x"), x)

    report = sw.explain(per_device(either, auto), array(auto, P("x", "y")))
    assert sorted(report.kinds) == ["all-reduce", "collective-permute"]
    assert all("only if its branch is taken" in c.reason for c in report.collectives)


def test_combined_collectives_add_their_bytes(auto):
    report = sw.explain(lambda x: (x.sum(0), (x * x)[:, :8].sum(0)), array(auto, P("x")))
    assert facts(report) == [("all-reduce", ("x",), 4 * (24 + 8), 1)]
    assert "combined with 1 more" in report.collectives[0].reason


def test_a_stated_reason_is_given(mesh):
    def fn(x):
        with because("k is split: [a/b]"):
            return lax.psum(x, "y")

    [collective] = sw.explain(per_device(fn, mesh), array(mesh, P("x", "y"))).collectives
    assert collective.reason == "k is split: [a/b]"


def hand_written(kernel, rule, result_specs, operand_specs, per_device=None, **options):
    op = custom_partitioning(kernel)

    def partition(mesh, operands, results):
        shardings = jax.tree.map(lambda s: NamedSharding(mesh, s), (result_specs, operand_specs))
        return mesh, per_device or kernel, *shardings

    op.def_partition(partition, sharding_rule=rule, **options)
    return op


def matmul_along_k():
    return hand_written(
        lambda x, w: x @ w,
        "m k, k n -> m n",
        P(),
        (P(None, "y"), P("y")),
        lambda x, w: lax.psum(x @ w, "y"),
    )


@pytest.mark.parametrize("decode_shardings", [True, False])
def test_a_hand_written_op_names_the_operand_and_its_shardings(auto, decode_shardings):
    add = hand_written(
        lambda a, b: a + b, "i j, i j -> i j", P(), (P(), P()), decode_shardings=decode_shardings
    )

    def fn(a, b):
        doubled = 2 * b
        return add(a, doubled)

    report = sw.explain(fn, array(auto, P("x")), array(auto, P("x")))
    change = "from P('x', None) to P(None, None), which partition asked for"
    assert sorted(c.reason for c in report.collectives) == [
        f"inserted by XLA to reshard operand {i} {change}" for i in (0, 1)
    ]
    assert {code(c) for c in report.collectives} == {"return add(a, doubled)"}


def test_a_hand_written_op_names_the_result_and_its_shardings(auto):
    wanted = (NamedSharding(auto, P("y")), NamedSharding(auto, P(None, "y")))
    opaque = hand_written(lambda x: (x + 1, x * 2), "i j -> i j, k l", (P("y"), P("y")), (P("y"),))
    report = sw.explain(jax.jit(opaque, out_shardings=wanted), array(auto, P("y")))
    assert [c.reason for c in report.collectives] == [
        "inserted by XLA to reshard result 1 from P('y', None), which partition returned, "
        "to P(None, 'y')"
    ]


@pytest.mark.parametrize("before", [lambda x: x, jnp.sin], ids=["argument", "computed"])
def test_both_steps_of_a_permute_and_gather_name_the_operand(auto, before):
    rows = NamedSharding(auto, P("x"))
    op = custom_partitioning(lambda x: -x)
    op.def_partition(
        lambda mesh, *_: (mesh, jnp.negative, rows, (rows,)), sharding_rule="i j -> k l"
    )

    def program(x):
        return lax.with_sharding_constraint(op(before(x)), rows)

    report = sw.explain(program, array(auto, P("y")))
    assert report.kinds == ["collective-permute", "all-gather"]
    assert all(
        "the operand from P('y', None) to P('x', None)" in c.reason for c in report.collectives
    )


def test_unreduced_axes_from_partition_are_ignored_as_jax_ignores_them(auto):
    def partition(mesh, operands, result):
        explicit = make_mesh(AxisType.Explicit, x=2, y=4)
        unreduced = NamedSharding(explicit, P("x", None, unreduced={"y"}))
        return mesh, jnp.negative, unreduced, (NamedSharding(mesh, P("x")),)

    op = custom_partitioning(lambda x: -x)
    op.def_partition(partition, sharding_rule="i j -> k l")
    (collective,) = sw.explain(op, array(auto, P("x"))).collectives
    assert (collective.kind, collective.axes) == ("all-gather", ("x",))
    assert "from P('x', None), which partition returned" in collective.reason


def test_two_calls_of_a_hand_written_op_are_told_apart(auto):
    matmul = matmul_along_k()

    def layers(x, w, v):
        hidden = matmul(x, w)
        return matmul(hidden, v)

    x, w = array(auto, P(None, "y")), array(auto, P("y"), (24, 32))
    report = sw.explain(layers, x, w, array(auto, P("y"), (32, 8)))
    assert [(code(c), c.reason) for c in report.collectives] == [
        ("hidden = matmul(x, w)", "written in the per-device function"),
        ("return matmul(hidden, v)", "written in the per-device function"),
    ]


def test_reasons_and_lines_survive_inside_a_per_device_function(auto):
    def busy(x):
        with because("first"):
            x = jax.jit(lambda x: lax.all_to_all(x, "y", 0, 0, tiled=True))(x)
        with because("second"):
            x = lax.all_to_all(x + 1, "y", 1, 1, tiled=True)
        with because("third"):
            return repeat(3, shift)(x)

    op = hand_written(lambda x: x, "i j -> i j", P("y"), (P("y"),), busy)

    def fn(x):
        return op(x)

    report = sw.explain(fn, array(auto, P("y")))
    assert [(c.reason, c.count, code(c)) for c in report.collectives] == [
        ("first", 1, "return op(x)"),
        ("second", 1, "return op(x)"),
        ("third", 3, "return op(x)"),
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int8, np.bool_, jnp.bfloat16])
def test_watching_the_callbacks_leaves_the_program_as_it_is(auto, dtype):
    def twice(x, scalar):
        with because("one"):
            first = shift(x)
        with because("the same again"):
            return jnp.where(scalar, first, shift(x)[::-1])

    op = hand_written(lambda x, s: x, "i j, -> i j", P("y"), (P("y"), P()), twice)
    args = array(auto, P(None, "y"), dtype=dtype), array(auto, P(), (), dtype)

    def instructions(module):
        return sorted(
            (found.instruction.opcode, found.instruction.shape) for found in module.walk()
        )

    plain = Module(jax.jit(op).lower(*args).compile().as_text())
    assert instructions(Compilation(op, args).module) == instructions(plain)
    assert not any("cannot tell" in c.reason for c in sw.explain(op, *args).collectives)


@pytest.mark.parametrize(
    ("outer", "inner"),
    list(itertools.permutations([P("x", "y"), P("y", "x"), P(("y", "x"), None), P(None, "y")], 2)),
)
def test_each_step_of_a_reshard_is_put_on_the_right_side_of_the_op(auto, outer, inner):
    # The per-device function's permute divides the program into before and after.
    op = hand_written(lambda x: x, "i j -> k l", inner, (inner,), shift)
    fn = jax.jit(lambda x: op(2 * x), out_shardings=NamedSharding(auto, outer))
    reasons = [c.reason for c in sw.explain(fn, array(auto, outer)).collectives]
    middle = reasons.index("written in the per-device function")
    assert len(reasons) > 1
    assert all(f"the operand from {outer} to {inner}" in r for r in reasons[:middle])
    assert all(f"the result from {inner}, " in r for r in reasons[middle + 1 :])


def test_a_function_that_has_run_is_explained_alike_each_time(auto):
    fn = jax.jit(matmul_along_k())
    x, w = put(random(16, 24), auto, P("x", "y")), put(random(24, 32), auto, P("y"))
    before = fn(x, w)
    first, second = (sw.explain(fn, x, w) for _ in range(2))
    assert first == second
    assert "operand 0 from P('x', 'y') to P(None, 'y')" in first.collectives[0].reason
    np.testing.assert_array_equal(fn(x, w), before)


@pytest.fixture
def persistent_cache(tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": True,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def test_the_persistent_cache_neither_misleads_nor_is_written(auto, persistent_cache):
    x, w = array(auto, P("x", "y")), array(auto, P("y"), (24, 32))
    first = lambda x: x.sum(0)  # noqa: E731
    second = lambda x: x.sum(0)  # noqa: E731
    matmul = matmul_along_k()
    jax.jit(first).lower(x).compile()
    jax.jit(matmul).lower(x, w).compile()
    entries = set(persistent_cache.iterdir())
    assert len(entries) >= 2

    assert code(sw.explain(second, x).collectives[0]).startswith("second =")
    for _ in range(2):
        assert "operand 0" in sw.explain(matmul, x, w).collectives[0].reason
    assert set(persistent_cache.iterdir()) == entries


def cholesky(x):
    results = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(x.shape[:1], np.int32)
    return jax.ffi.ffi_call("lapack_spotrf_ffi", results)(x, uplo=np.uint8(ord("L")))[0]


@pytest.fixture
def lapack():
    jax.jit(jnp.linalg.cholesky).lower(np.eye(2, dtype=np.float32))  # registers the target


def test_a_custom_call_behind_a_gather_is_pointed_out(mesh, lapack):
    report = sw.explain(lambda x: cholesky(2 * x), array(mesh, P("y"), (8, 4, 4)))
    [gather] = report.collectives
    assert "lapack_spotrf_ffi runs at global shape" in gather.reason
    assert "sw.with_rules" in gather.reason
    assert "jax.ffi.ffi_call" in code(gather)


def test_a_custom_call_on_blocks_is_not_said_to_be_global(auto, lapack):
    fn = per_device(cholesky, auto, P("x"))
    [gather] = sw.explain(fn, array(auto, P("x", "y"), (8, 4, 4))).collectives
    assert "global shape" not in gather.reason


@pytest.mark.parametrize("jit", [False, True])
def test_our_ops_give_their_reason_and_the_line_of_each_call(mesh, jit):
    matmul = jax.jit(sw.matmul) if jit else sw.matmul

    def layers(x, y, w):
        first = matmul(x, w)
        second = matmul(y, w)
        return first, second

    x = array(mesh, P(None, "y"))
    # On the CPU, XLA would otherwise combine the two all-reduces.
    chained = jax.jit(
        layers, compiler_options={"xla_disable_hlo_passes": "cpu-all-reduce-combiner"}
    )
    report = sw.explain(chained, x, x, array(mesh, P("y"), (24, 32)))
    assert sorted(map(code, report.collectives)) == [
        "first = matmul(x, w)",
        "second = matmul(y, w)",
    ]
    assert all(c.reason.startswith("matmul") for c in report.collectives)


def test_the_backward_pass_of_our_op_has_the_line_of_the_call(mesh):
    def loss(w, x):
        y = sw.matmul(x, w)
        return jnp.sin(y).sum()

    with jax.set_mesh(mesh):
        report = sw.explain(jax.grad(loss), array(mesh, P(), (24, 32)), array(mesh, P("y")))
    assert [(c.kind, code(c)) for c in report.collectives] == [
        ("all-reduce", "y = sw.matmul(x, w)")
    ]


def test_a_split_over_part_of_an_axis(auto):
    def total(x):
        return whole(x.reshape(2, 8)).sum(axis=1)

    def partition(_, operands, result):
        return auto, lambda x: x + 1, NamedSharding(auto, P()), (NamedSharding(auto, P()),)

    whole = custom_partitioning(lambda x: x + 1)
    whole.def_partition(partition, sharding_rule="i j -> i j", decode_shardings=False)

    report = sw.explain(total, array(auto, P("y"), (16,)))
    assert ("part of y",) in [collective.axes for collective in report.collectives]
    assert "from a sharding that no PartitionSpec describes" in report.collectives[0].reason


def test_a_sum_inside_a_flattened_composite_is_not_called_a_reshard():
    composite = jax.lax.composite(lambda x: x.sum(1), "test.sum")
    x = put(random(6, 8), make_mesh(AxisType.Auto, x=2), P(None, "x"))
    (collective,) = sw.explain(composite, x).collectives
    assert collective.reason == "inserted by XLA for reduce_sum"


def test_an_abstract_mesh_is_refused_with_the_cure():
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((8,), ("x",)), P("x"))
    with pytest.raises(ValueError, match="jax_num_cpu_devices"):
        sw.explain(jnp.sum, jax.ShapeDtypeStruct((64, 3), "float32", sharding=sharding))


AXIS_NAMES = ["{c}", "a]b", "[a", "a)b", 'a"b', "a,b", "a b", "a=2", "%p", "part of x"]
AXIS_NAMES += ["a\nb", "a\x0cb", "calls=%main", "replica_groups"]
if jax.__version_info__ >= (0, 12):  # older versions crash on any program with such an axis
    AXIS_NAMES += ["données", "轴", "a\\b"]
if jax.__version_info__ < (0, 11):  # JAX 0.12 cannot compile with such an axis
    AXIS_NAMES += ["a'b"]


@pytest.mark.parametrize("name", AXIS_NAMES, ids=ascii)
def test_any_axis_name(axis_type, name):
    mesh = make_mesh(axis_type, **{"x": 2, name: 4})
    spec = P("x", name)
    inserted = sw.explain(lambda x: x.sum(1), array(mesh, spec))
    assert facts(inserted) == [("all-reduce", (name,), 48, 1)]
    assert inserted.collectives[0].reason == "inserted by XLA for reduce_sum"
    assert len(str(inserted).splitlines()) == 5
    total = per_device(lambda x: lax.psum(x, name), mesh, spec)
    assert facts(sw.explain(total, array(mesh, spec))) == [("all-reduce", (name,), 288, 1)]
    if axis_type == AxisType.Auto:  # here only the program itself names the mesh
        whole = array(make_mesh(axis_type, all=8), P())
        report = sw.explain(jax.jit(total, out_shardings=whole.sharding), whole)
        assert facts(report)[0] == ("all-reduce", (name,), 288, 1)


@pytest.mark.parametrize("ours", [False, True], ids=["hand-written", "ours"])
def test_threads_may_explain_and_run_one_function(auto, ours):
    op = sw.matmul if ours else matmul_along_k()
    x, w = put(random(16, 24), auto, P("x", "y")), put(random(24, 24), auto, P("y"))
    alone = sw.explain(lambda x, w: op(op(x, w), w), x, w)
    shared = jax.jit(lambda x, w: op(op(x, w), w))
    shared.lower(x, w)
    with ThreadPoolExecutor(6) as pool:
        reports = [pool.submit(sw.explain, shared, x, w) for _ in range(4)]
        result = pool.submit(shared, x, w)
        reports += [pool.submit(sw.explain, shared, x, w) for _ in range(8)]
    for report in reports:
        assert facts(report.result()) == facts(alone)
        assert [c.reason for c in report.result().collectives] == [
            c.reason for c in alone.collectives
        ]
    np.testing.assert_allclose(result.result(), np.asarray(x) @ w @ w, rtol=1e-3, atol=1e-3)
