"""Kernels with no collective in them send no more than careful `shard_map` versions do."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import nbformat
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from scripts.versions import ROOT
from tests.helpers import assert_close, make_mesh, put, random, with_gradients
from tests.partitioning import own_kernels
from tests.partitioning.own_kernels import cross_entropy, plain_rms_norm, rms_norm

pytestmark = pytest.mark.matrix

LOGITS, LABELS = 5 * random(24, 40), np.random.default_rng(0).integers(0, 40, 24)
X, W = random(64, 48), random(48)


def plain_cross_entropy(logits, labels):
    return -jax.nn.log_softmax(logits)[np.arange(len(labels)), labels]


def careful_cross_entropy(mesh, spec):
    """Three all-reduces of one number a token, and none in the backward pass."""
    tokens, vocabulary = spec

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(spec, P(tokens)), out_specs=P(tokens))
    def loss(logits, labels):
        ids = lax.axis_index(vocabulary) * logits.shape[1] + jnp.arange(logits.shape[1])
        shifted = logits - lax.pmax(lax.stop_gradient(logits.max(1)), vocabulary)[:, None]
        chosen = lax.psum(jnp.where(ids == labels[:, None], shifted, 0).sum(1), vocabulary)
        return jnp.log(lax.psum(jnp.exp(shifted).sum(1), vocabulary)) - chosen

    return loss


def careful_rms_norm(mesh, rows):
    """Nothing in the forward pass, and one all-reduce of the weight's gradient."""
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)
    saved = P(rows), P(), P(rows)

    def backward(residuals, dy):
        dx, dw = own_kernels.backward(residuals, dy)
        return dx, lax.psum(dw, rows)

    forward = mapped(own_kernels.forward, in_specs=saved[:2], out_specs=(P(rows), saved))
    norm = jax.custom_vjp(lambda x, w: forward(x, w)[0])
    norm.defvjp(forward, mapped(backward, in_specs=(saved, P(rows)), out_specs=saved[:2]))
    return norm


def of_logits(loss):
    return lambda logits, labels: with_gradients(lambda x: loss(x, labels))(logits)


@pytest.mark.parametrize("spec", [P("x", "y"), P(None, ("x", "y")), P("y", "x")], ids=str)
def test_cross_entropy_over_a_split_vocabulary(any_mesh, spec):
    operands = put(LOGITS, any_mesh, spec), put(LABELS, any_mesh, P(spec[0]))
    assert_close(
        of_logits(cross_entropy)(*operands), of_logits(plain_cross_entropy)(LOGITS, LABELS)
    )

    peer_mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    peer = careful_cross_entropy(peer_mesh, spec)
    peer_operands = put(LOGITS, peer_mesh, spec), put(LABELS, peer_mesh, P(spec[0]))
    assert_close(peer(*peer_operands), plain_cross_entropy(LOGITS, LABELS))
    for transform in (lambda loss: loss, of_logits):
        ours = sw.explain(transform(cross_entropy), *operands)
        assert 0 < ours.bytes <= sw.explain(transform(peer), *peer_operands).bytes
        assert set(ours.kinds) == {"all-reduce"}


@pytest.mark.parametrize("rows", ["x", "y", ("x", "y")], ids=str)
def test_rms_norm_with_a_backward_kernel(any_mesh, rows):
    operands = put(X, any_mesh, P(rows)), put(W, any_mesh, P())
    expected = with_gradients(plain_rms_norm)(X, W)
    assert_close(with_gradients(rms_norm)(*operands), expected)
    y, pull_back = jax.vjp(rms_norm, *operands)
    assert_close((y, pull_back(y)), expected)

    peer_mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    peer = with_gradients(careful_rms_norm(peer_mesh, rows))
    peer_operands = put(X, peer_mesh, P(rows)), put(W, peer_mesh, P())
    assert_close(peer(*peer_operands), expected)
    ours = sw.explain(with_gradients(rms_norm), *operands)
    assert 0 < ours.bytes <= sw.explain(peer, *peer_operands).bytes
    assert ours.kinds == ["all-reduce"]
    assert "vjp(rms_norm): the cotangent of w is summed over" in ours.collectives[0].reason
    assert sw.explain(rms_norm, *operands).kinds == []


def test_the_welcome_pages_softmax_for_blocks_that_are_not_whole_tiles():
    cells = nbformat.read(ROOT / "book" / "welcome.ipynb", as_version=4).cells
    other_sizes = """if True:
        for rows in (32, 96):
            x = jax.device_put(np.resize(LOGITS, (rows, 128)), NamedSharding(mesh, P("x")))
            for op in (softmax, jax.jit(softmax)):
                np.testing.assert_allclose(op(x), jax.nn.softmax(x), atol=1e-6)
    """
    script = "\n".join([cells[2].source, cells[3].source, other_sizes])
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.full
def test_both_pass_check():
    mesh = make_mesh(AxisType.Explicit, x=4)
    sw.check(rms_norm, X[:32], W, mesh=mesh, grad=True, reference=plain_rms_norm)
    sw.check(cross_entropy, LOGITS, LABELS, mesh=mesh, grad=True, reference=plain_cross_entropy)
