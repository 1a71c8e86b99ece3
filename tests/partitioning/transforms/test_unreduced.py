"""Sums that are left owed: `out_sharding=P(unreduced=...)`, and gradients of `reduced` operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, put, random, traffic

A, B = random(16, 24), random(24, 12)
RULE = sw.Rule("m k, k n -> m n", reduction_factors="k")
plain = sw.partitioned(RULE)(lambda a, b: a @ b)
with_defvjp = sw.partitioned(RULE)(lambda a, b: a @ b)
with_defvjp.defvjp(
    lambda a, b: (a @ b, (a, b)), lambda ab, g: (g @ ab[1].T, ab[0].T @ g), residuals="m k, k n"
)
each_matmul = pytest.mark.parametrize(
    "matmul", [sw.matmul, plain, with_defvjp], ids=["builtin", "plain", "defvjp"]
)


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, x=2, y=4)):
        yield mesh


def summed(array):
    return jax.reshard(array, P())


@each_matmul
def test_a_sum_is_left_owed(mesh, maybe_jit, matmul):
    def product(a, b):
        return matmul(a, b, out_sharding=P("x", None, unreduced={"y"}))

    operands = put(A, mesh, P("x", "y")), put(B, mesh, P("y"))
    owed = maybe_jit(product)(*operands)
    assert owed.sharding.spec == P("x", None, unreduced={"y"})
    assert_close(summed(owed), A @ B)
    assert kinds(product, *operands) == []


@pytest.mark.matrix
@each_matmul
@pytest.mark.parametrize("specs", [(P(), P()), (P("y"), P(None, "x")), (P(None, ("y", "x")), P())])
@pytest.mark.parametrize(
    "out_sharding",
    [
        P(unreduced={"y"}),
        P(unreduced={"x", "y"}),
        P(None, "y", unreduced={"x"}),
        P(reduced={"y"}),
        P(reduced={"x"}, unreduced={"y"}),
    ],
    ids=["y", "both", "split", "reduced", "each"],
)
def test_any_sharding_gives_the_sum_and_its_gradient(mesh, matmul, specs, out_sharding):
    def loss(a, b):
        product = matmul(a, b, out_sharding=out_sharding)
        spec = jax.typeof(product).sharding.spec
        assert (spec.reduced, spec.unreduced) == (out_sharding.reduced, out_sharding.unreduced)
        return jnp.sin(summed(product)).sum()

    actual = jax.jit(jax.value_and_grad(loss, (0, 1)))(*map(put, (A, B), [mesh] * 2, specs))
    assert_close(actual, jax.value_and_grad(lambda a, b: jnp.sin(a @ b).sum(), (0, 1))(A, B), 1e-4)


@each_matmul
def test_microbatches_cost_one_all_reduce(mesh, matmul):
    def accumulate(matmul):
        def step(batches, weights):
            weights = jax.reshard(weights, P(reduced={"x"}))
            gradient = jax.grad(lambda w, batch: jnp.sin(matmul(batch, w)).sum())
            zeros = jax.reshard(jnp.zeros(weights.shape), P(unreduced={"x"}))
            total, _ = lax.scan(
                lambda t, batch: (t + gradient(weights, batch), None), zeros, batches
            )
            return summed(total)

        return jax.jit(step)

    operands = put(random(3, 16, 24), mesh, P(None, "x")), put(B, mesh, P())
    ours, theirs = accumulate(matmul), accumulate(jnp.matmul)
    assert_close(ours(*operands), theirs(*operands))
    assert traffic(ours, *operands).bytes == traffic(theirs, *operands).bytes == B.nbytes


@each_matmul
def test_an_eager_gradient_of_a_reduced_operand_is_unreduced(mesh, matmul):
    a, b = put(A, mesh, P("x")), put(B, mesh, P(reduced={"x"}))
    owed = jax.grad(lambda b: matmul(a, b).sum())(b)
    assert owed.sharding.spec.unreduced == {"x"}
    assert_close(summed(owed), A.T @ np.ones((16, 12)))


def test_each_result_has_its_own(mesh):
    @sw.partitioned("m k -> m, m, m", reduction_factors={"k": ("sum", "max", "sum")})
    def statistics(a):
        return a.sum(1), a.max(1), (a * a).sum(1)

    def owed(a):
        return statistics(a, out_sharding=(P(unreduced={"y"}), P(), P(unreduced={"y"})))

    a = put(A, mesh, P(None, "y"))
    assert_close([*map(summed, jax.jit(owed)(a))], [A.sum(1), A.max(1), (A * A).sum(1)])
    assert traffic(owed, a).bytes == 2 * 3 * 16
    finished = jax.jit(lambda a: summed(statistics(a, out_sharding=P(unreduced={"y"}))[1]))
    assert_close(finished(a), A.max(1))


def test_under_vmap_and_jvp(mesh):
    def product(a, b):
        return summed(plain(a, b, out_sharding=P(unreduced={"y"})))

    batch = random(6, 16, 24)
    a, b = put(batch, mesh, P("x", None, "y")), put(B, mesh, P("y"))
    mapped = jax.vmap(product, (0, None))
    assert_close(
        jax.jit(lambda a, b: jax.jvp(mapped, (a, b), (a, b)))(a, b), (batch @ B, 2 * batch @ B)
    )


@pytest.mark.parametrize(
    "function", [sw.fftn, lambda a: sw.dot_product_attention(a, a, a)], ids=["fft", "attention"]
)
def test_the_other_ops_take_reduced_operands(mesh, function):
    values = random(8, 4, 6)
    gradient = jax.jit(jax.grad(lambda a: (abs(function(a)) ** 2).sum()))
    owed = gradient(put(values, mesh, P("y", reduced={"x"})))
    assert owed.sharding.spec.unreduced == {"x"}
    assert_close(summed(owed), np.asarray(gradient(put(values, mesh, P()))), 1e-4)


def test_attention_leaves_the_gradient_of_shared_keys_owed(mesh):
    def gradient(q, k):
        return jax.grad(lambda k: sw.dot_product_attention(q, k, k).sum())(k)

    q, k = random(3, 16, 2, 5), random(3, 12, 2, 5)
    operands = put(q, mesh, P(None, "y")), put(k, mesh, P(reduced={"y"}))
    expected = gradient(put(q, mesh, P()), put(k, mesh, P()))
    assert_close(summed(jax.jit(gradient)(*operands)), expected)
    assert kinds(gradient, *operands) == []


def test_attentions_result_may_be_typed_unreduced(mesh):
    def attend(q, k, **options):
        out = sw.dot_product_attention(q, k, k, **options)
        assert bool(options) == bool(jax.typeof(out).sharding.spec.unreduced)
        return jnp.sin(summed(out)).sum()

    operands = put(random(3, 8, 2, 5), mesh, P()), put(random(3, 12, 2, 5), mesh, P(None, "y"))
    owed = functools.partial(attend, out_sharding=P(unreduced={"y"}))
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(*operands) for f in (owed, attend)))


def test_an_owed_sum_may_be_the_next_ops_operand(mesh, maybe_jit):
    def twice(a, b):
        return plain(plain(a, b, out_sharding=P(unreduced={"y"})), b.T)

    assert_close(maybe_jit(twice)(put(A, mesh, P(None, "y")), put(B, mesh, P("y"))), A @ B @ B.T)


def test_only_explicit_axes_can_be_unreduced():
    a = put(A, make_mesh(AxisType.Auto, x=2, y=4), P(None, "y"))
    with pytest.raises(ValueError, match="must be among the mesh's Explicit axes"):
        sw.matmul(a, B, out_sharding=P(unreduced={"y"}))
    with pytest.raises(ValueError, match="no operand is on a mesh"):
        sw.matmul(A, B, out_sharding=P(unreduced={"y"}))
