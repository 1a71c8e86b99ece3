"""`with_rules` on libraries that call their C++ from a primitive of their own."""

import jax
import jax.numpy as jnp
import jax_finufft
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, put, random

pytestmark = pytest.mark.matrix

STRENGTHS, POINTS = random(6, 20, dtype=np.complex64), random(6, 20, seed=1)
NUFFT = {"nufft1": sw.Rule("b t j, b j -> b t k", reduction_factors=("j",))}


@pytest.fixture(scope="module", autouse=True)
def finufft_set_up():
    """FINUFFT's first call may crash if several simulated devices make it at once."""
    spectrum(STRENGTHS, POINTS).block_until_ready()


@pytest.fixture
def klujax():
    """Importing it changes two of JAX's settings for the whole process."""
    before = {name: jax.config.values[name] for name in ("jax_enable_x64", "jax_platform_name")}
    import klujax

    for name, value in before.items():
        jax.config.update(name, value)
    with jax.enable_x64(True):
        yield klujax


def with_gradients(function):
    return jax.value_and_grad(lambda *operands: (abs(function(*operands)) ** 2).sum(), (0, 1))


def spectrum(strengths, points):
    return jax_finufft.nufft1(12, strengths, points)


def test_a_sparse_solve_keeps_its_derivatives(klujax, mesh, maybe_jit):
    rows, columns = np.int32(np.nonzero(np.eye(5) + np.eye(5, k=1)))
    values, vectors = 3 + random(8, 9, dtype=np.float64), random(8, 5, 3, dtype=np.float64)

    def dense(values, vectors):
        return jnp.linalg.solve(jnp.zeros((8, 5, 5)).at[:, rows, columns].set(values), vectors)

    split = sw.with_rules(
        lambda *operands: klujax.solve(rows, columns, *operands),
        {"solve_f64": "z, z, b z, b i r -> b j r"},
    )
    operands = put(values, mesh, P("y")), put(vectors, mesh, P("y"))
    expected = with_gradients(dense)(values, vectors)
    with jax.set_mesh(mesh):
        assert_close(maybe_jit(with_gradients(split))(*operands), expected, 1e-10)
    assert kinds(split, *operands) == []
    assert kinds(with_gradients(split), *operands) == ["all-reduce"]  # of the loss


def test_a_transform_whose_points_are_summed_over(mesh, maybe_jit):
    def written_out(strengths, points):
        waves = jnp.exp(1j * points[..., None] * jnp.arange(-6, 6))
        return jnp.einsum("bj,bjk->bk", strengths, waves)

    split = sw.with_rules(spectrum, NUFFT)
    operands = put(STRENGTHS, mesh, P("x", "y")), put(POINTS, mesh, P("x", "y"))
    expected = with_gradients(written_out)(STRENGTHS, POINTS)
    with jax.set_mesh(mesh):
        assert_close(maybe_jit(with_gradients(split))(*operands), expected, 1e-4)
    assert kinds(split, *operands) == ["all-reduce"]


def test_explain_and_the_warning_both_lead_to_the_key():
    mesh = make_mesh(AxisType.Auto, x=2)
    operands = put(STRENGTHS, mesh, P("x")), put(POINTS, mesh, P("x"))
    reason = sw.explain(spectrum, *operands).collectives[0].reason
    assert "the custom call nufft1d1f" in reason and "Its key in the table is 'nufft1'" in reason
    with pytest.warns(UserWarning, match=r"\['nufft1d1f'\] match nothing.* are \['nufft1'\], and"):
        sw.with_rules(spectrum, {"nufft1d1f": NUFFT["nufft1"]})(*operands)
