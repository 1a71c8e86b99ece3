"""An expert layer whose tokens and experts are split over one mesh axis."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, pulled_back, put, random, traffic

TOKENS, WEIGHTS = random(96, 3), random(8, 3, 5)
RULE = "t d, e d f -> t f"


def experts(tokens, weights, mesh_axes):
    """Token `t` goes to expert `t % 8`."""
    axes = mesh_axes["e"]

    def exchange(x):
        return lax.all_to_all(x, axes, 1, 1) if axes else x

    sent = exchange(tokens.reshape(-1, lax.axis_size(axes), len(weights), tokens.shape[1]))
    return exchange(jnp.tanh(jnp.einsum("tped,edf->tpef", sent, weights))).reshape(len(tokens), -1)


def with_counts(tokens, weights, mesh_axes):
    """Gathers a number from each device too, and uses its own."""
    count = (tokens > -100).mean()
    if axes := mesh_axes["e"]:
        count = lax.all_gather(count, axes)[lax.axis_index(axes)]
    return count * experts(tokens, weights, mesh_axes)


def on_one_device(tokens, weights):
    return jnp.tanh(jnp.einsum("td,tdf->tf", tokens, weights[jnp.arange(len(tokens)) % 8]))


def placed(mesh):
    return put(TOKENS, mesh, P("y")), put(WEIGHTS, mesh, P("y"))


def is_shared(op, mesh):
    axes = op.plan(*placed(mesh)).factor_axes
    return axes["t"] == axes["e"] == ("y",)


@pytest.mark.parametrize("permuted", ["e", ("t", "e")])
def test_all_to_alls_out_and_back_share_an_axis(mesh, maybe_jit, permuted):
    op = sw.partitioned(RULE, permutation_factors=permuted)(experts)
    assert is_shared(op, mesh)
    assert_close(
        maybe_jit(pulled_back(op))(*placed(mesh)), pulled_back(on_one_device)(TOKENS, WEIGHTS)
    )
    assert traffic(op, *placed(mesh)).bytes == 4 * (96 // 4) * (3 + 5) * 3 // 4
    assert set(kinds(pulled_back(op), *placed(mesh))) == {"all-to-all"}


@pytest.mark.parametrize("share_axes", [(), [("t", "e")]])
def test_a_kernel_that_also_gathers_shares_only_if_its_rule_says_so(mesh, share_axes):
    op = sw.partitioned(RULE, permutation_factors="e", share_axes=share_axes)(with_counts)
    assert is_shared(op, mesh) == bool(share_axes)
    actual = jax.jit(pulled_back(op))(*placed(mesh))
    assert_close(actual, pulled_back(on_one_device)(TOKENS, WEIGHTS))


def test_a_backward_kernel_shares_what_the_rule_declares(mesh):
    def backward(operands, cotangent, mesh_axes):
        assert mesh_axes["t"] == mesh_axes["e"]
        return jax.vjp(lambda *xs: experts(*xs, mesh_axes), *operands)[1](cotangent)

    op = sw.partitioned(RULE, permutation_factors="e", share_axes=[("t", "e")])(experts)
    op.defvjp(
        lambda t, w, mesh_axes: (experts(t, w, mesh_axes), (t, w)), backward, residuals="t d, e d f"
    )
    actual = jax.jit(pulled_back(op))(*placed(mesh))
    assert_close(actual, pulled_back(on_one_device)(TOKENS, WEIGHTS))
    assert set(kinds(pulled_back(op), *placed(mesh))) == {"all-to-all"}


def test_check_finds_a_false_promise_where_the_sizes_give_no_hint():
    @sw.partitioned("t d, e d, d u -> t u", permutation_factors="e", share_axes=[("t", "e")])
    def summed(tokens, weights, other, mesh_axes):
        return lax.psum(jnp.tanh(tokens @ weights.T).sum(1)[:, None] * other[0], mesh_axes["e"])

    operands = random(8, 8), random(4, 8), random(8, 4)
    with pytest.raises(
        AssertionError, match=r"tokens .*P\('x', None\)\n.*weights .*P\('x', None\)"
    ):
        sw.check(summed, *operands, mesh=make_mesh(AxisType.Auto, x=2))


@pytest.mark.parametrize("given", [[("t", "e")], [["e", "t"]], ("t", "e"), {("t", "e")}])
def test_a_pair_may_be_written_in_several_ways(given):
    rule = sw.Rule(RULE, permutation_factors="e", share_axes=given)
    assert repr(rule).endswith("share_axes=[('t', 'e')])")
    assert eval(f"sw.{rule!r}") == rule


def test_an_ellipsis_may_share(mesh):
    rule = sw.Rule("... d, e d f -> ... f", permutation_factors="e", share_axes=[("...", "e")])
    assert sw.partitioned(rule)(with_counts).plan(*placed(mesh)).bytes == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"share_axes": [("t", "q")]}, "'q', which is not in the rule"),
        ({"share_axes": "t e"}, "not in the rule"),
        ({"share_axes": "t"}, "takes pairs"),
        ({"share_axes": [("t", "t")]}, "takes pairs"),
        ({"share_axes": [("t", "e", "f")]}, "takes pairs"),
        ({"share_axes": True}, "must name factors"),
        ({"share_axes": [("e", "f")]}, "one array has both"),
        ({"share_axes": [("t", "e")], "permutation_factors": ()}, "neither is in permutation"),
        ({"share_axes": [("t", "e")], "need_replication_factors": "t"}, "need_replication"),
        (
            {"share_axes": [("t", "e")], "permutation_factors": "t", "reduction_factors": "e"},
            "reduced over",
        ),
    ],
)
def test_a_pair_that_cannot_share_is_refused(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        sw.Rule(RULE, **{"permutation_factors": "e", **options})
