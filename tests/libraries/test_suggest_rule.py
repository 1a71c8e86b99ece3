"""`suggest_rule` and `check` on other people's kernels."""

import jax
import jax_finufft
import lineax
import numpy as np
import pytest

import shardwise as sw
from tests.analysis.suggest.cases import rules_in
from tests.helpers import make_mesh, random

ONE_THREAD = jax_finufft.options.Opts(nthreads=1)  # its threads spin, and the tests share two cores
CASES = {}
rule = rules_in(CASES)


@rule("b j, b j -> b k", random(6, 20, dtype=np.complex64), (6, 20), reduced="j")
def nufft_to_modes(strengths, points):
    return jax_finufft.nufft1(12, strengths, points, opts=ONE_THREAD)


@rule("b k, b j -> b j", random(6, 12, dtype=np.complex64), (6, 20), whole="k")
def nufft_to_points(modes, points):
    return jax_finufft.nufft2(modes, points, opts=ONE_THREAD)


@rule("b i j, b i -> b i", random(8, 3, 3) + 4 * np.eye(3), (8, 3), whole="i j")
def linear_solve(matrices, vectors):
    def solve(matrix, vector):
        return lineax.linear_solve(lineax.MatrixLinearOperator(matrix), vector).value

    return jax.vmap(solve)(matrices, vectors)


@pytest.mark.parametrize("name", CASES)
def test_the_suggested_rule_is_the_written_one(name):
    suggested = sw.suggest_rule(CASES[name].kernel, *CASES[name].args)
    assert CASES[name].is_exact(suggested), suggested


def test_check_gives_a_nan_to_the_strengths_and_none_to_the_points():
    """One among the points would corrupt the heap."""
    rule, kernel, args = CASES["nufft_to_modes"]
    mesh = make_mesh(jax.sharding.AxisType.Auto, x=2)
    sw.check(sw.partitioned(rule)(kernel), *args, mesh=mesh)

    def guarded(strengths, points):
        return jax.numpy.where(jax.numpy.isnan(strengths).any(), 0, kernel(strengths, points))

    with pytest.raises(AssertionError, match="strengths was given one NaN"):
        sw.check(sw.partitioned(rule)(guarded), *args, mesh=mesh)
    assert sw.suggest_rule(guarded, *args).need_replication_factors == ("a", "b")
