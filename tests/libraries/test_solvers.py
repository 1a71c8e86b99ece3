"""Other people's solvers as kernels, under `jax.set_mesh`. They make constants while they trace."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, put, random

pytestmark = pytest.mark.matrix

STATES, RATES = random(8, 3), np.abs(random(8))
MATRICES = random(8, 3, 3) + 4 * np.eye(3, dtype=np.float32)
CALLS = pytest.mark.parametrize("jit", [lambda f: f, sw.jit], ids=["eager", "sw.jit"])


@sw.partitioned("b d, b -> b d", need_replication_factors=("d",))
@jax.vmap
def decay(state, rate):
    term = diffrax.ODETerm(lambda _, y, rate: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.1, state, rate).ys[0]


@sw.partitioned("b i j, b i -> b j")
@jax.vmap
def solve(matrix, vector):
    return lineax.linear_solve(lineax.MatrixLinearOperator(matrix), vector).value


@CALLS
def test_a_diffrax_solve(mesh, jit):
    operands = put(STATES, mesh, P("y")), put(RATES, mesh, P("y"))
    with jax.set_mesh(mesh):
        assert_close(jit(decay)(*operands), STATES * np.exp(-RATES)[:, None])
        assert kinds(sw.jit(decay), *operands) == []


@pytest.mark.full
@CALLS
def test_the_gradient_of_a_diffrax_solve(mesh, jit):
    gradient = jit(jax.grad(lambda *operands: decay(*operands).sum(), 1))
    with jax.set_mesh(mesh):
        found = gradient(put(STATES, mesh, P("y")), put(RATES, mesh, P("y")))
    assert_close(found, -STATES.sum(1) * np.exp(-RATES))


@CALLS
def test_a_lineax_solve_and_its_gradient(mesh, jit):
    def with_gradients(solve):
        return jax.value_and_grad(lambda *operands: jnp.sin(solve(*operands)).sum(), (0, 1))

    expected = with_gradients(jax.vmap(jnp.linalg.solve))(MATRICES, STATES)
    operands = put(MATRICES, mesh, P("y")), put(STATES, mesh, P("y"))
    with jax.set_mesh(mesh):
        assert_close(jit(with_gradients(solve))(*operands), expected)
        assert kinds(sw.jit(solve), *operands) == []
