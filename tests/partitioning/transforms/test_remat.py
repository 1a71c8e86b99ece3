import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, put, random

POLICIES = {
    "dots": policies.dots_saveable,
    "unbatched dots": policies.dots_with_no_batch_dims_saveable,
    "offload": policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "nothing": policies.nothing_saveable,
    "everything": policies.everything_saveable,
}


def layer(matmul, policy):
    return jax.checkpoint(lambda x, w: jnp.sin(matmul(x, w)), policy=policy)


def saved(function, *args):
    residuals = jax.make_jaxpr(lambda *args: jax.vjp(function, *args)[1])(*args).out_avals
    return sorted((aval.size, str(aval.memory_space)) for aval in residuals)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("w_shape", [(16, 10), (2, 16, 10), (3, 1, 16, 10)], ids=str)
def test_a_policy_saves_of_sw_matmul_what_it_saves_of_jnp_matmul(policy, w_shape):
    operands = random(2, 6, 16), random(*w_shape)
    ours, theirs = (layer(matmul, POLICIES[policy]) for matmul in (sw.matmul, jnp.matmul))
    assert saved(ours, *operands) == saved(theirs, *operands)


@pytest.mark.parametrize(("policy", "sums"), [("dots", 1), ("offload", 1), ("nothing", 2)])
def test_a_saved_matmul_is_not_summed_again(mesh, policy, sums):
    def gradient(matmul):
        return jax.jit(jax.value_and_grad(lambda x, w: layer(matmul, POLICIES[policy])(x, w).sum()))

    x, w = random(6, 16), random(16, 10)
    operands = put(x, mesh, P(None, "y")), put(w, mesh, P("y"))
    assert_close(gradient(sw.matmul)(*operands), gradient(jnp.matmul)(x, w))
    calls = str(gradient(sw.matmul).trace(*operands).jaxpr).count("op=matmul")
    assert calls == sums
    assert set(kinds(gradient(sw.matmul), *operands)) == {"all-reduce"}


def test_a_kernel_may_name_its_result():
    op = sw.partitioned("i j, j -> i j")(lambda x, w: checkpoint_name(x * w, "product"))
    operands = random(6, 16), random(16)
    named, other = (layer(op, policies.save_only_these_names(n)) for n in ("product", "other"))
    assert len(saved(named, *operands)) == len(saved(other, *operands)) + 1
