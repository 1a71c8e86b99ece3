import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, make_mesh, put, random
from tests.partitioning.examples import lapack_cholesky, positive_definite

TARGET = "lapack_spotrf_ffi"
RULE = sw.Rule("... i j -> ... i j, ...", need_replication_factors=("i", "j"))
A = positive_definite(8, size=3)


def cholesky(a):
    return jnp.tril(lapack_cholesky(a))


def square(a):
    factor = cholesky(a)
    return (factor[..., None, :] * factor[..., None, :, :]).sum(-1) + 1


def in_scan(a):
    def step(total, scale):
        factor = cholesky(a * scale)
        return total + factor, factor

    return lax.scan(step, jnp.zeros(a.shape), jnp.arange(1.0, 4.0), reverse=True)


def in_while(a):
    def step(state):
        return state[0] + 1, state[1] + cholesky(a * (1 + state[0]))

    return lax.while_loop(lambda state: state[0] < 2, step, (0, jnp.zeros(a.shape)))


def in_cond(a):
    return [lax.cond(flag, cholesky, lambda a: jnp.zeros(a.shape), a) for flag in jnp.arange(2) > 0]


PLACES = {
    "plain": square,
    "jit": jax.jit(lambda a: jax.jit(square)(a) * 2),
    "scan": in_scan,
    "while": in_while,
    "cond": in_cond,
    "remat": jax.checkpoint(square),
    "platform": lambda a: lax.platform_dependent(a, cpu=cholesky, default=square),
    "unlisted composite": lax.composite(square, "test.square"),
    "nested": jax.jit(jax.checkpoint(in_scan)),
    "beside a custom_jvp": lambda a: jax.nn.relu(cholesky(a)),
}


@pytest.mark.matrix
@pytest.mark.parametrize("place", PLACES)
def test_a_lapack_call_gathers_before_and_not_after(mesh, place):
    function = PLACES[place]
    ruled, a = sw.with_rules(function, {TARGET: RULE}), put(A, mesh, P(("x", "y")))
    with jax.set_mesh(mesh):
        actual = ruled(a)
        assert "all-gather" in kinds(function, a)
        assert kinds(ruled, a) == []
    assert_close(actual, function(A))


def test_a_while_loop_under_vmap():
    def function(a):
        def one(a, steps):
            return lax.while_loop(
                lambda s: s[0] < steps, lambda s: (s[0] + 1, square(s[1])), (0, a)
            )

        return jax.vmap(one)(a, jnp.arange(2))

    values = positive_definite(2, 4, size=3)
    a = put(values, make_mesh(AxisType.Auto, x=2, y=4), P(None, "y"))
    assert_close(sw.with_rules(function, {TARGET: RULE})(a), function(values))


def test_layouts_aliases_and_attributes_survive():
    a = put(A, make_mesh(AxisType.Explicit, x=2, y=4), P("y"))

    def custom_call(function):
        text = jax.jit(function).lower(a).as_text()
        return re.search(rf"@{TARGET}\(.*?\) (\{{.*\}}) : \((.*?)\)", text).groups()

    before, after = custom_call(cholesky), custom_call(sw.with_rules(cholesky, {TARGET: RULE}))
    assert after[0] == before[0]
    assert all(word in after[0] for word in ("uplo", "operand_layouts", "output_operand_aliases"))
    assert (before[1], after[1]) == ("tensor<8x3x3xf32>", "tensor<2x3x3xf32>")


def test_a_rule_function_gets_shapes_and_attributes(mesh):
    seen = []

    def rule(a, *, uplo):
        seen.append((a.shape, chr(uplo)))
        return RULE

    a = put(A, mesh, P("y"))
    assert has_sharding(sw.with_rules(cholesky, {TARGET: rule})(a), mesh, P("y"))
    assert seen == [((8, 3, 3), "L")]


def test_an_op_replaces_a_custom_call(mesh):
    @sw.partitioned(RULE)
    def portable(a, uplo):
        return 2 * jnp.linalg.cholesky(a), jnp.zeros(a.shape[:-2], jnp.int32)

    ruled, a = sw.with_rules(cholesky, {TARGET: portable}), put(A, mesh, P("y"))
    assert_close(ruled(a), 2 * np.linalg.cholesky(A))
    assert kinds(ruled, a) == []


def log_det(a):
    return 2 * jnp.log((lapack_cholesky(a) * jnp.eye(3)).sum(-1)).sum(-1)


def inverse(a):
    """By cofactors and the custom call, so that the backward pass holds that call too."""
    rolled = [a[..., [1, 2, 0], :], a[..., [2, 0, 1], :]]
    cofactors = rolled[0][..., [1, 2, 0]] * rolled[1][..., [2, 0, 1]]
    cofactors -= rolled[0][..., [2, 0, 1]] * rolled[1][..., [1, 2, 0]]
    return cofactors / jnp.exp(log_det(a))[..., None, None]


def with_vjp(primal):
    function = jax.custom_vjp(lambda a, unused: primal(a))
    function.defvjp(
        lambda a, unused: (primal(a), a), lambda a, ct: (ct[..., None, None] * inverse(a), None)
    )
    return lambda a: function(a, 1)


def with_jvp(primal):
    # On Explicit axes JAX wants the result typed like its tangent, which is split as `a` is.
    function = jax.custom_jvp(lambda a: primal(a) + 0 * a.sum((-2, -1)))
    function.defjvps(lambda da, _, a: (inverse(a) * da).sum((-2, -1)))
    return function


@pytest.mark.parametrize("customise", [with_vjp, with_jvp])
def test_both_passes_of_a_custom_derivative(mesh, customise):
    def gradient(f):
        return jax.jit(jax.grad(lambda a: jnp.sin(f(a)).sum()))

    function, a = jax.jit(customise(log_det)), put(A, mesh, P(("x", "y")))
    ruled = sw.with_rules(function, {TARGET: RULE})
    expected = gradient(lambda a: jnp.linalg.slogdet(a)[1])(A)
    with jax.set_mesh(mesh):
        for derived in (gradient(ruled), sw.with_rules(gradient(function), {TARGET: RULE})):
            assert_close(derived(a), expected)
            assert kinds(derived, a) == []


def test_an_entry_that_only_the_backward_pass_uses_is_no_mismatch():
    function = with_vjp(lambda a: a.sum((-2, -1)))
    gradient = jax.grad(lambda a: sw.with_rules(function, {TARGET: RULE})(a).sum())
    a = put(A, make_mesh(AxisType.Auto, x=2, y=4), P("y"))
    assert_close(gradient(a), np.linalg.inv(A))
    assert kinds(gradient, a) == []


def test_vmap_keywords_and_static_arguments(mesh):
    def function(a, *, mode):
        return {"factor": cholesky(a) * (2 if mode == "double" else 1)}

    ruled, values = sw.with_rules(function, {TARGET: RULE}), positive_definite(2, 4, size=3)
    mapped = jax.vmap(lambda a: ruled(a, mode="double"))
    a = put(values, mesh, P("x", "y"))
    assert_close(mapped(a), {"factor": 2 * np.linalg.cholesky(values)})
    assert kinds(mapped, a) == []


def test_a_refused_later_operation_names_auto_axes():
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    ruled = sw.with_rules(lambda a: cholesky(a)[:3], {TARGET: RULE})
    with jax.set_mesh(mesh):
        a = put(A, mesh, P("y"))
        with pytest.raises(TypeError, match=r"jax\.sharding\.auto_axes"):
            ruled(a)
        actual = jax.sharding.auto_axes(ruled, out_sharding=P())(a)
    assert_close(actual, np.linalg.cholesky(A)[:3])


def test_an_entry_that_matches_nothing_lists_what_was_found():
    with pytest.warns(UserWarning, match=rf"\['potrf'\] match nothing.*\['{TARGET}'\]"):
        sw.with_rules(cholesky, {"potrf": RULE})(A)


def test_a_call_that_cannot_be_reached_is_reported():
    def function(a):
        return lax.custom_linear_solve(lambda x: x, a, lambda _, b: b * cholesky(a))

    with pytest.warns(UserWarning, match="not partitioned inside a custom_linear_solve"):
        sw.with_rules(function, {TARGET: RULE})(A)


def test_inside_a_full_shard_map_the_call_is_local_already(mesh):
    mapped = jax.shard_map(cholesky, mesh=mesh, in_specs=P("y"), out_specs=P("y"), check_vma=False)
    assert_close(sw.with_rules(mapped, {TARGET: RULE})(put(A, mesh, P("y"))), cholesky(A))


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        ("b i -> b i, b", ValueError, "rank 3"),
        ("b i j -> b i j", ValueError, "1 result"),
        ("b i j", ValueError, "Malformed"),
        (3, TypeError, "Give a rule"),
        (sw.Rule("b i j -> b i j, b", permutation_factors="b"), ValueError, "cannot communicate"),
        (sw.Rule("b i j -> b i j, b", halo={"b": 1}), ValueError, "arrays with no halo"),
        (sw.partitioned("b i j -> b i j")(lambda a: a), TypeError, "attributes .'uplo'."),
        (sw.partitioned("b i j -> b i j")(lambda a, uplo: a), ValueError, "must return"),
    ],
)
def test_an_entry_that_does_not_fit_names_the_target(entry, error, message):
    with pytest.raises(error, match=f"{TARGET}.*{message}"):
        sw.with_rules(cholesky, {TARGET: entry})(A)


GAIN = np.array([[1.5]], np.float32)


def decomposition(x, w, *, scale):
    return (x * GAIN) @ w * scale


composite = lax.composite(decomposition, "test.project", version=3)
project = sw.partitioned("m k, k n -> m n", reduction_factors=("k",))
X, W = random(6, 16), random(16, 10)


def model(x, w):
    return jnp.tanh(composite(x, w, scale=0.125))


@pytest.mark.parametrize("kernel", [decomposition, composite], ids=["decomposition", "composite"])
def test_a_listed_composite_stays_one_op_at_local_shapes(kernel):
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    ruled = sw.with_rules(model, {"test.project": project(kernel)})
    lowered = jax.jit(ruled).lower(put(X, mesh, P("x", "y")), put(W, mesh, P("y")))

    assert lowered.compiler_ir().operation.verify()
    text = lowered.as_text()
    (line,) = (line for line in text.splitlines() if "stablehlo.composite" in line)
    assert '"test.project"' in line and "version = 3" in line and "scale = 1.25" in line
    symbol = re.search(r"decomposition = (@[\w.]+)", line)[1]
    body = text[text.index(f"func.func private {symbol}(") :].split("return")[0]
    local_shapes = re.findall(r"tensor<\d+x\d+xf32>", line)
    assert re.findall(r"tensor<\d+x\d+xf32>", body.splitlines()[0]) == local_shapes
    assert local_shapes[-3:] == ["tensor<3x4xf32>", "tensor<4x10xf32>", "tensor<3x10xf32>"]
    assert "all_reduce" in text and "all_reduce" not in body


@pytest.mark.parametrize("kernel", [decomposition, composite], ids=["decomposition", "composite"])
def test_values_and_collectives_of_a_listed_composite(mesh, kernel):
    ruled = sw.with_rules(model, {"test.project": project(kernel)})
    operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
    assert_close(ruled(*operands), model(X, W))
    assert kinds(ruled, *operands) == ["all-reduce"]


def test_an_unlisted_composite_is_left_as_it_is(mesh):
    def function(a, x):
        return cholesky(a), model(x, W)

    ruled = jax.jit(sw.with_rules(function, {TARGET: RULE}))
    text = ruled.lower(put(A, mesh, P("y")), put(X, mesh, P("x"))).as_text()
    assert re.search(r"stablehlo.composite.*tensor<6x10xf32>", text)


def test_a_composite_needs_an_op():
    with pytest.raises(TypeError, match=r"test.project.*needs a partitioned op"):
        sw.with_rules(model, {"test.project": "m k, k n -> m n"})(X, W)


def test_a_rebound_variable_is_read_again(mesh):
    scale, shift = 1.0, put(np.zeros(8, np.float32), mesh, P())
    ruled = sw.with_rules(lambda a: cholesky(a) * scale + shift.sum(), {TARGET: RULE})
    a, expected = put(A, mesh, P("x")), np.linalg.cholesky(A)
    assert_close(ruled(a), expected)
    scale = 3.0
    assert_close(ruled(a), 3 * expected)
    shift = shift + 1
    assert_close(ruled(a), 3 * expected + 8)


def test_a_change_to_an_argument_is_refused_rather_than_lost():
    def counted(state, a):
        state["calls"] += 1
        return cholesky(a)

    with pytest.raises(ValueError, match="returns the new state"):
        sw.with_rules(counted, {TARGET: RULE})({"calls": jnp.zeros(())}, A)


def test_a_dtype_is_a_static_argument():
    ruled = sw.with_rules(lambda a, dtype: cholesky(a).astype(dtype), {TARGET: RULE})
    assert ruled(A, jnp.bfloat16).dtype == jnp.bfloat16


def test_a_plain_function_is_not_taken_for_a_replacement():
    with pytest.raises(TypeError, match=rf"{TARGET}.*sw.partitioned\(rule\)\(function\)"):
        sw.with_rules(cholesky, {TARGET: sw.fftn})(A)


def test_an_eager_call_sees_any_change_and_compiles_only_then(mesh, caplog):
    settings = types.ModuleType("settings")
    entry = project(lambda x, w, *, scale: decomposition(x, w, scale=scale) * settings.inside)
    ruled = sw.with_rules(
        lambda x, w: composite(x, w, scale=1.0) * settings.outside, {"test.project": entry}
    )
    operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
    for settings.inside, settings.outside in [(1, 1), (2, 1), (2, 3)]:
        assert_close(ruled(*operands), 1.5 * X @ W * settings.inside * settings.outside)
    with jax.log_compiles():
        ruled(*operands)
    assert "Compiling" not in caplog.text


def test_an_op_after_a_listed_call_is_planned_for_the_new_types():
    a = put(A, make_mesh(AxisType.Explicit, x=2, y=4), P("y"))
    double = sw.partitioned("... -> ...")(lambda x: 2 * x)
    ruled = sw.with_rules(lambda a: double(cholesky(a)), {TARGET: RULE})
    assert_close(ruled(a), 2 * np.linalg.cholesky(A))
    assert kinds(ruled, a) == []


@pytest.mark.parametrize(
    ("rule", "shape", "spec", "local"),
    [
        (RULE, (4, 12), P("x", "y"), "2,3"),
        (sw.Rule("(a b) i j -> (a b) k l, (a b)", sizes={"a": 2}), (24,), P(("x", "y")), "3"),
    ],
    ids=["ellipsis", "brackets"],
)
def test_the_results_of_a_custom_call_get_local_shapes(mesh, rule, shape, spec, local):
    values = positive_definite(*shape, size=3)
    ruled, a = jax.jit(sw.with_rules(cholesky, {TARGET: rule})), put(values, mesh, spec)
    assert_close(ruled(a), np.linalg.cholesky(values))
    assert f"s32[{local}]" in ruled.lower(a).compile().as_text()
