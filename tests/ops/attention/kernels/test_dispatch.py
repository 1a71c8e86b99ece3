"""A kernel is one subclass and one entry in the table."""

import functools

import jax
import pytest

import shardwise as sw
from shardwise.ops.attention.kernels import dispatch
from shardwise.ops.attention.kernels.portable import PortableKernel
from tests.helpers import assert_close, random
from tests.ops.attention.kernels import by_keyword

Q = random(1, 6, 2, 3)


@pytest.fixture
def traces(monkeypatch):
    """Adds a kernel for TPUs, and lists the passes of it that have been traced."""
    traced = []

    class NewKernel(PortableKernel):
        platform = "tpu"

        def forward(self, block):
            traced.append(("forward", self.options.scale))
            return jax.lax.optimization_barrier(super().forward(block))

        def backward(self, block, inputs):
            traced.append(("backward", self.options.scale))
            return super().backward(block, inputs)

    monkeypatch.setitem(dispatch.KERNELS, "new", NewKernel)
    return traced


def test_a_new_kernel_can_be_named(traces):
    def loss(q, implementation):
        return sw.dot_product_attention(q, Q, Q, scale=0.5, implementation=implementation).sum()

    assert_close(jax.grad(loss)(Q, "new"), jax.grad(loss)(Q, "xla"))
    assert set(traces) == {("forward", 0.5), ("backward", 0.5)}


def test_a_new_kernel_is_the_default_on_its_platform_only(traces):
    traced = jax.jit(functools.partial(by_keyword.forward, scale=1.0)).trace(Q, Q, Q)
    for platform in "tpu", "cpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("optimization_barrier" in text) == (platform == "tpu")
