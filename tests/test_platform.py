"""The primitives on JAX's default devices, which `--platform=gpu` requires to be GPUs."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, put, random, with_gradients
from tests.ops.attention.kernels import gpu


@pytest.fixture
def platform(request):
    wanted = request.config.getoption("platform")
    assert jax.default_backend() == wanted, f"JAX has found no {wanted}"
    return wanted


@pytest.fixture
def compare(platform, axis_type):
    """Checks an op and its gradients against the CPU, and where they ran. Gives their program."""
    count = math.gcd(jax.device_count(), 8)
    mesh = jax.make_mesh((count,), ("x",), (axis_type,), devices=jax.devices()[:count])

    def compare(op, reference, operands, specs, tolerance=1e-4):
        with jax.set_mesh(mesh):
            placed = list(map(put, operands, [mesh] * len(specs), specs))
            compiled = with_gradients(op).lower(*placed).compile()
            actual = compiled(*placed)
        for array in jax.tree.leaves(actual):
            assert [device.platform for device in array.devices()] == [platform] * count
        on_cpu = jax.device_put(operands, jax.devices("cpu")[0])
        assert_close(actual, with_gradients(reference)(*on_cpu), tolerance)
        return compiled.as_text()

    return compare


def test_matmul(compare):
    compare(sw.matmul, jnp.matmul, [random(6, 16), random(16, 10)], [P(None, "x"), P("x")])


@pytest.mark.parametrize(("name", "dtype"), [("fftn", np.complex64), ("rfftn", np.float32)])
def test_transforms(compare, name, dtype):
    def filtered(module):
        return lambda a: getattr(module, f"i{name}")(getattr(module, name)(a) ** 2)

    compare(filtered(sw), filtered(jnp.fft), [random(8, 16, 6, dtype=dtype)], [P("x")])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (jnp.bfloat16, 3e-2)])
def test_attention(compare, dtype, tolerance):
    """On a GPU that has it, bfloat16 goes to cuDNN."""
    operands = [random(2, 128, heads, 32, dtype=dtype, seed=i) for i, heads in enumerate([6, 3, 3])]
    ours, theirs = (
        functools.partial(m.dot_product_attention, is_causal=True) for m in (sw, jax.nn)
    )
    program = compare(ours, theirs, operands, [P(None, "x")] * 3, tolerance)
    fused = dtype == jnp.bfloat16 and gpu.why_no_cudnn() is None
    assert gpu.cudnn_passes(program) == ({"forward", "backward"} if fused else set())


def test_paged_attention(compare):
    lengths, table = np.array([9, 4], np.int32), np.array([[4, 0, 2], [1, 3, 3]], np.int32)

    def dense(q, *cache):
        k, v = (jnp.moveaxis(pages[:, table], 0, 3).reshape(2, 12, 8, 6) for pages in cache)
        return jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=lengths)[:, 0]

    operands = [random(2, 16, 6), random(8, 5, 4, 6), random(8, 5, 4, 6, seed=1)]
    paged = functools.partial(sw.paged_attention, lengths=lengths, page_indices=table)
    compare(paged, dense, operands, [P(None, "x"), P("x"), P("x")])
