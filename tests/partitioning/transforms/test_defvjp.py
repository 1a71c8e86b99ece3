"""`op.defvjp`: a forward and a backward kernel, each written for blocks."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import (
    assert_close,
    has_sharding,
    kinds,
    make_mesh,
    pulled_back,
    put,
    random,
    with_gradients,
)
from tests.partitioning.examples import lapack_cholesky, layer, positive_definite
from tests.partitioning.own_kernels import plain_rms_norm, rms_norm

pytestmark = pytest.mark.matrix

X, W = random(8, 12), random(12, 16)


def layer_forward(x, w):
    return layer(x, w), (jnp.tanh(x), w)


def layer_backward(residuals, dy):
    h, w = residuals
    return (dy @ jnp.sin(w).T) * (1 - h * h), (h.T @ dy) * jnp.cos(w)


def layer_op(forward=layer_forward, backward=layer_backward, residuals="m k, k n"):
    op = sw.partitioned("m k, k n -> m n", reduction_factors="k")(layer)
    op.defvjp(forward, backward, residuals=residuals)
    return op


def loss_of(function):
    return lambda *operands: jnp.sin(function(*operands)).sum()


@pytest.mark.parametrize(
    "specs",
    [(P("x"), P(None, "y")), (P("x", "y"), P("y")), (P(None, "x"), P("y")), (P(), P())],
    ids=str,
)
def test_values_gradients_and_collectives(any_mesh, maybe_jit, specs):
    operands = put(X, any_mesh, specs[0]), put(W, any_mesh, specs[1])
    assert_close(maybe_jit(pulled_back(layer_op()))(*operands), pulled_back(layer)(X, W))
    assert_close(maybe_jit(layer_op())(*operands), layer(X, W))


def test_the_plan_shows_the_backward_pass_and_the_report_agrees(mesh):
    operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
    op = layer_op()
    plan, report = op.plan(*operands), sw.explain(pulled_back(op), *operands)
    assert report.bytes == plan.bytes + plan.backward.bytes
    assert [c.axes for c in report.collectives] == [("y",), ("x",)]
    words = "the cotangent of w is summed over x"
    assert words in repr(plan) and words in report.collectives[1].reason
    assert "residuals[0] stays P('x', 'y')" in repr(plan)
    gradients = pulled_back(op)(*operands)[1]
    assert has_sharding(gradients[0], mesh, P("x", "y"))
    assert has_sharding(gradients[1], mesh, P("y"))


def test_an_unused_cotangent_is_not_summed(mesh):
    operands = put(X, mesh, P("x")), put(W, mesh, P())
    assert kinds(jax.grad(loss_of(layer_op())), *operands) == []


def test_a_residual_is_not_resharded_to_match_the_operands():
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    op = sw.partitioned("m n -> m n", need_replication_factors="n")(jax.nn.softmax)

    def backward(p, dy):
        return 2 * p * (dy - (2 * p * dy).sum(1, keepdims=True))

    op.defvjp(lambda x: (jax.nn.softmax(x), jax.nn.softmax(x) / 2), backward, residuals="m n")
    x = put(X, mesh, P(None, "y"))
    assert_close(with_gradients(op)(x), with_gradients(jax.nn.softmax)(X))
    assert kinds(pulled_back(op), x) == ["all-to-all"] * 4  # x, y, and their cotangents


def test_the_forward_kernel_runs_once_and_the_plain_kernel_not_at_all(mesh):
    operands = put(X, mesh, P("x")), put(W, mesh, P(None, "y"))
    op = layer_op(lambda x, w: (lax.erf(x) @ w, (x, w)))
    program = with_gradients(op).lower(*operands).compile().as_text()
    assert program.count(" erf(") == 1 and " tanh(" not in program


def test_a_custom_call_that_jax_cannot_differentiate(mesh, maybe_jit):
    def plain_log_determinant(a):
        return jnp.linalg.slogdet(a)[1]

    def forward(a):
        factor = jnp.tril(lapack_cholesky(a))
        return 2 * jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(1), factor

    def backward(factor, dy):
        inverse = jnp.linalg.inv(factor)
        return dy[:, None, None] * (inverse.mT @ inverse)

    op = sw.partitioned("b i j -> b")(lambda a: forward(a)[0])
    op.defvjp(forward, backward, residuals="b i j")
    a = positive_definite(8, size=3)
    found = maybe_jit(pulled_back(op))(put(a, mesh, P(("x", "y"))))
    assert_close(found, pulled_back(plain_log_determinant)(a))
    assert kinds(pulled_back(op), put(a, mesh, P(("x", "y")))) == []


@pytest.mark.parametrize(
    ("rule", "kernel", "operands"),
    [
        ("b i j -> b i j", lapack_cholesky, [positive_definite(2, size=8)]),
        ("m n, n -> m n", rms_norm.__wrapped__, [X, random(12)]),
    ],
    ids=["ffi", "pallas"],
)
def test_without_defvjp_the_error_names_it(rule, kernel, operands):
    with pytest.raises(ValueError, match=r"give the op a backward kernel with op\.defvjp"):
        pulled_back(sw.partitioned(rule)(kernel))(*operands)


def scanned(norm):
    return lambda xs, w: lax.scan(lambda w, x: (0.9 * w, norm(x, w)), w, xs)[1]


TRANSFORMS = {
    "grad of vmap": lambda norm: jax.grad(loss_of(jax.vmap(norm, (0, None))), (0, 1)),
    "vmap of grad": lambda norm: jax.vmap(jax.grad(loss_of(norm), (0, 1)), (0, None)),
    "grad of scan": lambda norm: jax.grad(loss_of(scanned(norm)), (0, 1)),
    "scan of remat": lambda norm: jax.grad(loss_of(scanned(jax.checkpoint(norm))), (0, 1)),
    "grad of jit": lambda norm: jax.grad(loss_of(jax.jit(lambda xs, w: norm(xs[1], w))), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_pallas_kernels_under_transformations(any_mesh, maybe_jit, name):
    xs, w = random(3, 32, 12), random(12)
    with jax.set_mesh(any_mesh):
        operands = put(xs, any_mesh, P(None, "y")), put(w, any_mesh, P())
        found = maybe_jit(TRANSFORMS[name](rms_norm))(*operands)
        assert set(kinds(TRANSFORMS[name](rms_norm), *operands)) == {"all-reduce"}
    assert_close(found, TRANSFORMS[name](plain_rms_norm)(xs, w))


def test_a_jitted_op_differentiated_by_one_operand_and_then_by_another(mesh):
    loss, operands = jax.jit(loss_of(layer_op())), (put(X, mesh, P("x")), put(W, mesh, P()))
    for argnum in (0, 1, 0):
        with jax.set_mesh(mesh):
            found = jax.grad(loss, argnum)(*operands)
        assert_close(found, jax.grad(loss_of(layer), argnum)(X, W))


def test_a_second_derivative_differentiates_the_two_kernels(mesh):
    def second(function):
        return jax.jit(jax.grad(loss_of(jax.grad(loss_of(function))), (0, 1)))

    found = second(layer_op())(put(X, mesh, P("x", "y")), put(W, mesh, P("y")))
    assert_close(found, second(layer)(X, W), 1e-4)


def test_inside_a_shard_map_and_inside_another_op():
    mesh, op = make_mesh(AxisType.Explicit, x=2, y=4), layer_op()
    operands, expected = (put(X, mesh, P("x")), put(W, mesh, P())), with_gradients(layer)(X, W)
    for manual in ({"x"}, {"x", "y"}):
        specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
        mapped = jax.shard_map(op, mesh=mesh, axis_names=manual, **specs)
        assert_close(with_gradients(mapped)(*operands), expected)
    outer = sw.partitioned("m k, k n -> m n")(lambda x, w: op(x, w))
    assert_close(with_gradients(outer)(*operands), expected)


def test_an_out_sharding_and_an_operand_that_is_on_no_mesh(mesh, maybe_jit):
    op = functools.partial(layer_op(), out_sharding=P(None, "y"))
    found = maybe_jit(lambda x: pulled_back(op)(x, W))(put(X, mesh, P(None, "y")))
    assert_close(found, pulled_back(layer)(X, W))
    assert has_sharding(found[0], mesh, P(None, "y"))


def test_the_cotangent_is_not_scaled_for_a_kernel_with_its_own_collective(any_mesh, maybe_jit):
    @sw.partitioned("t v -> t", permutation_factors="v")
    def total(x, mesh_axes):
        return lax.psum((x * x).sum(1), mesh_axes["v"])

    total.defvjp(
        lambda x, mesh_axes: (total.__wrapped__(x, mesh_axes), x),
        lambda x, dy: 2 * x * dy[:, None],
        residuals="t v",
    )
    x = put(X, any_mesh, P("x", "y"))
    assert_close(maybe_jit(pulled_back(total))(x), pulled_back(lambda x: (x * x).sum(1))(X))
    assert kinds(pulled_back(total), x) == ["all-reduce"]


def test_a_custom_vjp_inside_the_kernel_gets_a_share_of_the_cotangent(mesh):
    @sw.partitioned("t v -> t", permutation_factors="v")
    def total(x, mesh_axes):
        axes = mesh_axes["v"]
        summed = jax.custom_vjp(lambda x: lax.psum(x, axes))
        summed.defvjp(lambda x: (summed(x), None), lambda _, dy: (lax.psum(dy, axes),))
        return summed((x * x).sum(1))

    found = with_gradients(total)(put(X, mesh, P("x", "y")))
    assert_close(found, with_gradients(lambda x: (x * x).sum(1))(X))


def test_a_ring_gets_a_backward_pass_whose_factors_share_no_axis(mesh):
    def product(q, k, mesh_axes):
        result, count = 0, lax.axis_size(mesh_axes["s"])
        for step in range(count):
            if step:
                k = lax.ppermute(k, mesh_axes["s"], [(i, (i + 1) % count) for i in range(count)])
            result += jnp.sin(q[:, None] * k).sum(1)
        return result

    def backward(residuals, dy):
        q, k = residuals
        slopes = dy[:, None] * jnp.cos(q[:, None] * k)
        return slopes @ k, q @ slopes

    op = sw.partitioned("t, s -> t", permutation_factors="s")(product)
    op.defvjp(
        lambda q, k, mesh_axes: (product(q, k, mesh_axes), (q, k)), backward, residuals="t, s"
    )
    q, k = random(8), random(12)
    operands = put(q, mesh, P("y")), put(k, mesh, P("y"))
    assert op.plan(*operands).factor_axes == {"t": ("y",), "s": ("y",)}
    expected = with_gradients(lambda q, k: product(q, k, {"s": ()}))(q, k)
    assert_close(with_gradients(op)(*operands), expected)


def logsumexp_op(forward):
    op = sw.partitioned("t v -> t", reduction_factors={"v": "logsumexp"})(row_logsumexp)
    op.defvjp(
        forward, lambda r, dy: dy[:, None] * jnp.exp(r[0] - r[1][:, None]), residuals="t v, t"
    )
    return op


def row_logsumexp(x):
    return jax.nn.logsumexp(x, axis=1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_a_result_saved_as_a_residual_comes_after_the_reduction(any_mesh, wrap):
    def forward(x):
        result = row_logsumexp(x)
        return result, (x, result)

    op, x = logsumexp_op(wrap(forward)), put(X, any_mesh, P("x", "y"))
    assert_close(with_gradients(op)(x), with_gradients(row_logsumexp)(X))
    assert kinds(pulled_back(op), x) == ["all-reduce"] * 2


def test_so_does_one_that_has_a_permutation_factor(mesh):
    def kernel(x, mesh_axes):
        return row_logsumexp(x - lax.psum(x.sum(0), mesh_axes["t"]))

    def forward(x, mesh_axes):
        result = kernel(x, mesh_axes)
        return result, (x - lax.psum(x.sum(0), mesh_axes["t"]), result)

    def backward(residuals, dy, mesh_axes):
        dx = dy[:, None] * jnp.exp(residuals[0] - residuals[1][:, None])
        return dx - lax.psum(dx.sum(0), mesh_axes["t"])

    kinds = {"reduction_factors": {"v": "logsumexp"}, "permutation_factors": "t"}
    op = sw.partitioned("t v -> t", **kinds)(kernel)
    op.defvjp(forward, backward, residuals="t v, t")
    expected = with_gradients(lambda x: kernel(x, {"t": ()}))(X)
    assert_close(with_gradients(op)(put(X, mesh, P("x", "y"))), expected)


def test_a_partial_result_saved_as_a_residual_is_never_used(mesh):
    op = logsumexp_op(lambda x: (row_logsumexp(x), (x, row_logsumexp(x) + 0)))
    x, message = put(X, mesh, P("x", "y")), r"residuals\[1\] is computed from one block of 'v'"
    with pytest.raises(ValueError, match=message):
        pulled_back(op)(x)
    if mesh.auto_axes:
        with pytest.warns(UserWarning, match=message):
            assert_close(with_gradients(op)(x), with_gradients(row_logsumexp)(X))


def test_pytrees_static_arguments_integers_keys_and_mesh_axes(mesh, maybe_jit):
    def noise(key, x, mesh_axes):
        rows = mesh_axes.offset("m") + jnp.arange(len(x))
        return jax.vmap(lambda row: jax.random.uniform(jax.random.fold_in(key, row)))(rows)[:, None]

    def kernel(params, x, ids, key, power, mesh_axes, gain=3.0):
        y = gain * noise(key, x, mesh_axes) * (x**power * params["w"] + params["b"])
        return {"y": y * ids[:, None], "next": ids + 1}

    def forward(params, x, ids, key, power, gain, *, mesh_axes):
        saved = {"x": x, "w": params["w"], "ids": ids, "key": key, "nothing": None}
        return kernel(params, x, ids, key, power, mesh_axes, gain), saved

    def backward(power, r, cotangent, mesh_axes, gain):
        assert cotangent["next"].dtype == jax.dtypes.float0
        d = gain * noise(r["key"], r["x"], mesh_axes) * cotangent["y"] * r["ids"][:, None]
        dparams = {"w": (d * r["x"] ** power).sum(0), "b": d.sum(0)}
        return dparams, d * r["w"] * power * r["x"] ** (power - 1), None, None

    def gradients(op, params, x):
        def loss(params, x):
            return jnp.sin(op(params, x, np.arange(8), jax.random.key(1), power=2)["y"]).sum()

        return jax.grad(loss, (0, 1))(params, x)

    decorator = sw.partitioned("n, n, m n, m, -> m, m n", static_argnames="power")
    op, params = decorator(kernel), {"w": random(12), "b": random(12, seed=1)}
    op.defvjp(forward, backward, residuals="m, , n, m n")
    with jax.set_mesh(mesh):
        found = maybe_jit(functools.partial(gradients, op))(params, put(X, mesh, P("y")))
    assert_close(found, gradients(decorator(kernel), params, X), 1e-4)


@pytest.mark.parametrize(
    ("form", "kept"),
    [
        (lambda a, b, x: ({"b": b, "a": a}, x), (1, 1, 1)),
        (lambda a, b, x: [a, b, x], (1, 1, 1)),
        (lambda a, b, x: (None, x.astype(jnp.bfloat16)), (0, 0, 1)),
        (lambda a, b, x: ({"a": a, "b": None}, None), (1, 0, 0)),
    ],
)
def test_the_forms_in_which_cotangents_may_come(form, kept):
    op = sw.partitioned("i, i, i -> i")(lambda p, x: p["a"] + 2 * p["b"] + 4 * x)
    op.defvjp(lambda p, x: (op(p, x), None), lambda _, dy: form(dy, 2 * dy, 4 * dy))
    ones = np.ones(3, np.float32)
    found = jax.grad(lambda p, x: op(p, x).sum(), (0, 1))({"a": ones, "b": ones}, ones)
    assert_close(
        jax.tree.leaves(found), [n * k * ones for n, k in zip((1, 2, 4), kept, strict=True)]
    )


def test_each_kernel_sees_its_closure_as_it_was_at_the_call(mesh, maybe_jit):
    def run(x, first):
        scale = first
        op = sw.partitioned("... n -> ... n")(lambda x: x * scale)
        op.defvjp(lambda x: (x * scale, ()), lambda _, dy: dy * scale, residuals="")
        result, pull_back = jax.vjp(op, x)
        scale = -1.0
        return result, pull_back(result)

    assert_close(maybe_jit(run)(put(X, mesh, P("x", "y")), 3.0), (3 * X, (9 * X,)))


def test_with_known_shardings_the_backward_kernel_is_traced_at_the_call(mesh):
    class Settings:
        scale = 3.0

    op = sw.partitioned("m n -> m n")(lambda x: x)
    op.defvjp(lambda x: (x, ()), lambda _, dy: dy * Settings.scale)
    result, pull_back = jax.vjp(op, put(X, mesh, P("x", "y")))
    Settings.scale = -1.0
    assert_close(pull_back(result), (3 * X,))


def test_a_closed_over_array_cannot_be_differentiated():
    def loss(scale):
        op = sw.partitioned("m n -> m n")(lambda x: x * scale)
        op.defvjp(lambda x: (x * scale, ()), lambda _, dy: dy * scale)
        return op(X).sum()

    with pytest.raises(TypeError, match=r"closes over an array that is being differentiated"):
        jax.grad(loss)(2.0)


def test_a_second_defvjp_replaces_the_first(mesh):
    op, operands = layer_op(), (put(X, mesh, P("x")), put(W, mesh, P()))
    before = pulled_back(op)(*operands)[1]
    op.defvjp(layer_forward, lambda r, dy: (layer_backward(r, dy)[0], None), residuals="m k, k n")
    assert_close(pulled_back(op)(*operands)[1], (before[0], 0 * W))


def test_a_method():
    class Scale:
        @sw.partitioned("i -> i", static_argnums=0)
        def apply(self, x):
            return self.factor * x

        apply.defvjp(lambda self, x: (self.factor * x, ()), lambda self, _, dy: self.factor * dy)

    scale = Scale()
    scale.factor = 3.0
    assert_close(pulled_back(scale.apply)(W[0]), (3 * W[0], (9 * W[0],)))


def test_a_dropped_op_frees_what_its_kernels_closed_over():
    def use():
        table = jnp.arange(12.0)
        op = sw.partitioned("m n -> m n", need_replication_factors="n")(lambda x: x)
        op.defvjp(lambda x: (x, ()), lambda _, dy: dy * table)
        pulled_back(op)(X)
        return weakref.ref(table)

    table = use()
    gc.collect()
    assert table() is None


def test_in_a_rule_table(mesh):
    def library(x):
        return lax.composite(lambda x, gain: gain * jnp.sin(x), "test.sine")(x, gain=2.0)

    op = sw.partitioned("m n -> m n")(lambda x, gain: gain * jnp.sin(x))
    op.defvjp(
        lambda x, gain: (gain * jnp.sin(x), x),
        lambda x, dy, gain: gain * jnp.cos(x) * dy,
        residuals="m n",
    )
    found = with_gradients(sw.with_rules(library, {"test.sine": op}))(put(X, mesh, P("x", "y")))
    assert_close(found, with_gradients(lambda x: 2 * jnp.sin(x))(X))


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"residuals": "m k"}, r"(?s)1 residual\(s\), but there are 2.*\(12, 16\)  no pattern"),
        ({"residuals": "m, k n"}, r"residuals\[0\] has rank 2, but its pattern 'm'"),
        ({"residuals": "k n, m k"}, r"dimension 0 of residuals\[0\], 'k', has size 8"),
        ({"residuals": "m k, k j"}, r"residuals\[1\] is w itself, whose dimensions are \['k', 'n'"),
        ({"residuals": "b k, k n"}, r"residuals\[0\] as float32\[8, (\d+)\], but .*\[4, \1\]"),
        ({"forward": layer}, r"must return a pair \(result, residuals\)"),
        (
            {"forward": lambda x, w: (x, (x, w))},
            r"float32\[8, 16\]. But its result is float32\[8, 12",
        ),
        (
            {"forward": lambda x, w: (x @ w, (x, "w"))},
            r"residuals\[1\] = 'w', which is not an array",
        ),
        ({"forward": lambda x: x}, r"forward kernel of layer must take the kernel's arguments"),
        ({"backward": lambda x, w, dy: x}, r"must take the residuals, the cotangent"),
        (
            {"backward": lambda r, dy: r[0]},
            r"a cotangent for each of x, w, but it returns \(8, 12\)",
        ),
        ({"backward": lambda r, dy: r[::-1]}, r"float32\[12, 16\] as the cotangent of x, whose"),
        (
            {"backward": lambda r, dy: (1j * r[0], r[1])},
            r"complex64\[8, 12\] as the cotangent of x",
        ),
    ],
)
def test_a_wrong_pass_is_refused_in_the_users_terms(mesh, maybe_jit, faults, message):
    operands = put(X, mesh, P("x")), put(W, mesh, P())
    with pytest.raises((ValueError, TypeError), match=message):
        maybe_jit(pulled_back(layer_op(**faults)))(*operands)


def test_a_backward_kernel_with_a_global_size_in_it():
    op = layer_op(backward=lambda r, dy: (jnp.zeros((8, 12)), r[1]))
    with pytest.raises(ValueError, match=r"cotangent of x, whose block is float32\[4, 12\]"):
        pulled_back(op)(put(X, make_mesh(AxisType.Explicit, x=2), P("x")), W)


@pytest.mark.parametrize(
    ("faults", "error", "message"),
    [
        ({"residuals": "m k -> m"}, ValueError, "takes no '->'"),
        ({"residuals": "m (k"}, ValueError, "Malformed rule"),
        ({"residuals": ["m k"]}, TypeError, "two functions and a string"),
        ({"backward": None}, TypeError, "two functions and a string"),
    ],
)
def test_bad_arguments_are_refused_at_once(faults, error, message):
    with pytest.raises(error, match=message):
        layer_op(**faults)


def test_a_forward_kernel_may_not_call_an_op_that_needs_its_position():
    op = sw.partitioned("i -> i")(lambda x, mesh_axes: x * mesh_axes.offset("i"))
    op.defvjp(lambda x: (op(x), ()), lambda _, dy: dy)
    with pytest.raises(TypeError, match=r"calls the op itself.*__wrapped__"):
        pulled_back(op)(W[0])
