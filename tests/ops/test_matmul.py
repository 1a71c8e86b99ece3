import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, put, random

X, W = random(16, 24), random(24, 40)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_sharding", "expected"),
    [
        (P("x"), P(None, "y"), None, []),
        (P(None, "y"), P("y"), None, ["all-reduce"]),
        (P(None, ("x", "y")), P(("x", "y")), None, ["all-reduce"]),
        (P("x", "y"), P("y"), None, ["all-reduce"]),
        (P("x", "y"), P("y"), P("x", "y"), ["reduce-scatter"]),
        (P("x", "y"), P("y"), P(("x", "y")), ["reduce-scatter"]),
        (P(None, ("x", "y")), P(("x", "y")), P(None, ("y", "x")), ["reduce-scatter"]),
    ],
)
def test_collectives(mesh, x_spec, w_spec, out_sharding, expected):
    function = jax.jit(functools.partial(sw.matmul, out_sharding=out_sharding))
    operands = put(X, mesh, x_spec), put(W, mesh, w_spec)
    result = function(*operands)
    assert_close(result, X @ W)
    assert kinds(function, *operands) == expected
    assert out_sharding is None or has_sharding(result, mesh, out_sharding)


@pytest.mark.parametrize(
    ("a_shape", "a_spec", "b_shape", "b_spec"),
    [
        ((8,), P("y"), (8,), P("y")),
        ((8,), P("y"), (2, 8, 3), P("x", "y")),
        ((2, 3, 8), P("x", None, "y"), (8,), P("y")),
        ((2, 1, 3, 8), P("x"), (4, 8, 5), P("y")),
        ((1, 3, 8), P(None, None, "x"), (6, 4, 8, 5), P(None, "y", "x")),
    ],
)
def test_vectors_and_broadcasting(mesh, a_shape, a_spec, b_shape, b_spec):
    def gradients(matmul):
        return jax.jit(jax.value_and_grad(lambda a, b: (matmul(a, b) ** 2).sum(), (0, 1)))

    a, b = random(*a_shape), random(*b_shape, seed=1)
    operands = put(a, mesh, a_spec), put(b, mesh, b_spec)
    assert_close(sw.matmul(*operands), a @ b)
    assert_close(gradients(sw.matmul)(*operands), gradients(jnp.matmul)(a, b))
    assert set(kinds(sw.matmul, *operands)) <= {"all-reduce"}


@pytest.mark.parametrize(
    ("dtypes", "options"),
    [
        ((jnp.bfloat16, jnp.bfloat16), {"preferred_element_type": jnp.float32}),
        ((jnp.int8, jnp.int8), {"preferred_element_type": jnp.int32}),
        ((jnp.int32, jnp.float32), {"precision": "highest"}),
        ((jnp.float32, jnp.float32), {"precision": ("highest", "default")}),
    ],
)
def test_dtypes_and_options_are_those_of_jnp(mesh, dtypes, options):
    x, w = (20 * X).astype(dtypes[0]), (20 * W).astype(dtypes[1])
    result = sw.matmul(put(x, mesh, P(None, "y")), put(w, mesh, P("y")), **options)
    expected = jnp.matmul(x, w, **options)
    assert result.dtype == expected.dtype
    assert_close(result, expected)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (X, 2.0, ValueError, "rank 1 or more"),
        (X, W[:5], ValueError, "size 5.*size 24"),
        (np.ones((2, 3, 4)), np.ones((5, 4, 3)), ValueError, "broadcast"),
        (X, [1.0] * 24, TypeError, "jnp.asarray"),
    ],
)
def test_bad_operands(a, b, error, message):
    with pytest.raises(error, match=message):
        sw.matmul(a, b)


# From JAX 0.12.2, `jnp.matmul` warns that this is deprecated, and so does ours.
@pytest.mark.filterwarnings("ignore:Input type is incompatible with:DeprecationWarning")
def test_a_whole_number_result_of_floats_is_rounded_once(mesh):
    a, b = np.full((6, 8), 0.25, np.float32), np.ones((8, 3), np.float32)
    product = jax.jit(lambda a, b: sw.matmul(a, b, preferred_element_type=jnp.int32))
    result = product(put(a, mesh, P(None, "y")), put(b, mesh, P("y")))
    np.testing.assert_array_equal(result, jnp.matmul(a, b, preferred_element_type=jnp.int32))
