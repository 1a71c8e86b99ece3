"""One of two processes, each with two devices: `python -m tests.hosts.worker ADDRESS RANK`."""

import functools
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import assert_equal, process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, random
from tests.ops.attention.kernels import reference
from tests.partitioning.examples import layer_by_hand


def put(array, mesh, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def fetch(arrays):
    return process_allgather(arrays, tiled=True)


def result_and_gradients(op, *operands):
    """The gradients are those of half the result's squared norm."""

    def run(*operands):
        result, pull_back = jax.vjp(op, *operands)
        return result, *pull_back(result.conj())

    compiled = jax.jit(run).lower(*operands).compile()
    assert_equal(np.uint32(zlib.crc32(compiled.as_text().encode())), "The programs differ.")
    return fetch(compiled(*operands))


def matmul(mesh):
    a, b = random(6, 16), random(16, 10)
    operands = put(a, mesh, "y", "x"), put(b, mesh, "x")
    assert kinds(sw.matmul, *operands) == ["all-reduce"]
    assert_close(fetch(sw.matmul(*operands)), a @ b)
    assert_close(result_and_gradients(sw.matmul, *operands), (a @ b, a @ b @ b.T, a.T @ a @ b))


def block_scales(mesh):
    """Two blocks of scales take half of an axis of four. The gradient keeps residuals."""

    def kernel(a, scales):
        return (jnp.sin(a).reshape(len(scales), -1) * scales[:, None]).reshape(-1)

    line, op = (
        jax.make_mesh((4,), ("x",), mesh.axis_types[:1]),
        sw.partitioned("(b i), b -> (b i)")(kernel),
    )
    a, scales = random(12), random(2)
    operands = put(a, line, "x"), put(scales, line)
    assert kinds(op, *operands) == []
    result, pull_back = jax.vjp(kernel, a, scales)
    assert_close(result_and_gradients(op, *operands), (result, *pull_back(result)))
    eager, eager_pull_back = jax.vjp(op, *operands)
    assert_close(fetch((eager, *eager_pull_back(eager))), (result, *pull_back(result)))


def complex_transforms(mesh):
    a = random(4, 6, 10, dtype=np.complex64)
    pencils = put(a, mesh, "x", "y")
    assert kinds(sw.fftn, pencils) == ["all-to-all"] * 2
    assert_close(result_and_gradients(sw.fftn, pencils), (np.fft.fftn(a), a.size * a.conj()))
    assert_close(result_and_gradients(sw.ifftn, pencils), (np.fft.ifftn(a), a.conj() / a.size))


def real_transforms(mesh):
    a = random(8, 12, 6)
    pencils = put(a, mesh, "x", "y")
    assert set(kinds(sw.rfftn, pencils)) == {"all-to-all"}
    assert_close(fetch(jax.jit(sw.rfftn)(pencils)), np.fft.rfftn(a))
    assert_close(
        result_and_gradients(lambda a: sw.irfftn(2 * sw.rfftn(a)), pencils), (2 * a, 4 * a)
    )


def ring_attention(mesh):
    q, k, v = (random(1, 24, heads, 5, seed=seed) for seed, heads in enumerate([6, 3, 3]))
    operands = [put(array, mesh, None, ("x", "y")) for array in (q, k, v)]
    op = functools.partial(sw.dot_product_attention, is_causal=True, scale=0.4)
    assert set(kinds(op, *operands)) == {"collective-permute"}
    given = {"query": q, "key": k, "value": v, "scale": 0.4, "causal": True}
    out, lse = reference.forward(**given)
    gradients = reference.backward(**given, lse=lse, delta=(out * out).sum(3), dout=out)
    assert_close(result_and_gradients(op, *operands), (out, *gradients[:3]))


def two_passes(mesh):
    a, b = random(6, 16), random(16, 10)
    operands = put(a, mesh, "y", "x"), put(b, mesh, "x")
    function = sw.jit(lambda a, b: sw.matmul(-a, b) + layer_by_hand()(a, b))
    text = function.lower(*operands).as_text()
    assert_equal(np.uint32(zlib.crc32(text.encode())), "The programs differ.")
    assert_close(fetch(function(*operands)), np.tanh(a) @ np.sin(b) - a @ b)


def einshard():
    def product(a, b):
        return sw.matmul(sw.einshard(a, "m k -> m* k"), sw.einshard(b, "k n -> k n*"))

    a, b = random(8, 6), random(6, 12)
    rows = sw.einshard(a, "m k -> m* k")
    assert len(rows.addressable_shards) == 2
    for shard in rows.addressable_shards:
        assert_close(shard.data, a[shard.index])
    assert_close(fetch([product(a, b), jax.jit(product)(a, b)]), [a @ b, a @ b])


def main(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
        for case in (matmul, block_scales, complex_transforms, real_transforms, ring_attention):
            case(mesh)
            print("passed", case.__name__, axis_type.name)
    two_passes(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2))
    print("passed two_passes")
    einshard()
    print("passed einshard")


if __name__ == "__main__":
    main(*sys.argv[1:])
