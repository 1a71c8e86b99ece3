"""The one suite that every local kernel runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from shardwise.ops.attention.kernels import dispatch
from shardwise.ops.attention.kernels.splash import SplashKernel
from tests.helpers import assert_close, make_mesh, random
from tests.ops.attention.kernels import by_keyword, reference

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}

# Each case runs once, so nearly all of its time would go on optimising the machine code.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class InterpretedSplash(SplashKernel):
    platform = None  # so that it is never a default
    interpret = True


def with_lse(forward):
    return forward.out, forward.peak + jnp.log(forward.total)


class Kernel:
    def __init__(self, implementation, dtype):
        self.implementation, self.dtype = implementation, dtype

    def operands(self, b=2, t=70, s=100, n=4, k=2, h=24, v=None):
        if self.implementation == "cudnn":
            h = min(128, -(-h // 8) * 8)
        shapes = {"query": (b, t, n, h), "key": (b, s, k, h), "value": (b, s, k, v or h)}
        shapes["dout"] = b, t, n, v or h
        return {
            name: random(*shape, dtype=self.dtype, seed=seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }

    def both(self, dout, **arguments):
        """The results of the forward pass and then of the backward pass."""
        arguments["implementation"] = self.implementation
        out, lse = with_lse(by_keyword.forward(**arguments))
        delta = (dout * out).sum(3)
        gradients = by_keyword.backward(
            **arguments, lse=lse, delta=delta, dout=dout, with_dbias=True
        )
        return out, lse, *gradients

    def run(self, **arguments):
        names = "scale", "causal", "window", "soft_cap"
        static = {name: arguments.pop(name, None) for name in names}
        return jax.device_get(jit(functools.partial(self.both, **static))(**arguments))

    def check(self, **arguments):
        arguments = {"scale": 0.3, **arguments}
        self.compare(self.run(**arguments), expected(**arguments))

    def compare(self, actual, wanted):
        fully_masked = wanted[1] == -np.inf
        np.testing.assert_array_equal(np.asarray(actual[1]) == -np.inf, fully_masked)
        assert not np.asarray(actual[0])[fully_masked].any()
        actual, wanted = ((r[0], np.where(fully_masked, 0, r[1]), *r[2:]) for r in (actual, wanted))
        assert_close(actual, wanted, TOLERANCES[np.dtype(self.dtype).name])


def expected(dout, **arguments):
    out, lse = reference.forward(**arguments)
    delta = (dout.astype(np.float64) * out).sum(3)
    return out, lse, *reference.backward(**arguments, lse=lse, delta=delta, dout=dout)


# A quick run has splash attention in tests/tpu/test_interpreter.py.
@pytest.fixture(params=[*dispatch.KERNELS, pytest.param("splash", marks=pytest.mark.full)])
def kernel(request, monkeypatch):
    if request.param == "splash":
        monkeypatch.setitem(dispatch.KERNELS, "splash", InterpretedSplash)
    if request.param == "cudnn":
        request.getfixturevalue("real_cudnn")
        yield Kernel("cudnn", jnp.bfloat16)
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield Kernel(request.param, np.float32)


def lengths(*values):
    return np.array(values, np.int32)


def segments(*rows):
    """Each row is a dict from an id to the length of its run."""
    return np.stack([np.repeat(list(row), list(row.values())) for row in rows]).astype(np.int32)


PACKED = segments({7: 1, -3: 280, 2**31 - 1: 300, 0: 19}, {5: 513, -(2**31): 87})
SCATTERED = np.random.default_rng(0).integers(5, size=(2, 170), dtype=np.int32)

CASES = {
    "packed": (
        {"t": 600, "s": 600, "n": 2, "k": 1, "h": 8},
        {"query_segments": PACKED, "key_segments": PACKED, "causal": True},
    ),
    "scattered ids, some with no key": (
        {},
        {"query_segments": SCATTERED[:, :70], "key_segments": SCATTERED[:, 70:] % 4},
    ),
    "all but a bias and a mask": (
        {"t": 530, "s": 600, "n": 2, "k": 1, "h": 8, "v": 3},
        {
            "query_segments": PACKED[:, 70:],
            "key_segments": PACKED,
            "query_lengths": lengths(700, 400),
            "key_lengths": lengths(450, 600),
            "query_offset": 70,
            "window": (200, 9),
            "soft_cap": 2.0,
        },
    ),
    "soft cap and narrow values": ({"v": 8}, {"soft_cap": 1.5}),
    "soft cap far above the scores, and wide values": ({"h": 8, "v": 72}, {"soft_cap": 1e6}),
    "one of everything": ({"b": 1, "t": 1, "s": 1, "n": 1, "k": 1, "h": 1}, {}),
    "plain": ({"n": 3, "k": 3, "h": 64}, {}),
    "negative scale": ({"n": 3, "k": 3, "h": 64}, {"scale": -0.1}),
    "zero scale": ({"t": 100}, {"scale": 0.0, "causal": True}),
    "square and causal": ({"t": 128, "s": 128, "k": 1}, {"causal": True}),
    "many ragged tiles": ({"b": 1, "t": 601, "s": 1031, "n": 1, "k": 1, "h": 5}, {"causal": True}),
    "wide heads": ({"t": 3, "n": 6, "h": 133}, {"scale": 0.05}),
    "window": ({"t": 301, "s": 523, "h": 7}, {"window": (100, 30), "query_offset": 250}),
    # Splash attention cuts 1,024 keys into two tiles, and these queries see keys 511 and 512.
    "one key of each tile": ({"t": 2, "s": 1024, "h": 3}, {"window": (0, 0), "query_offset": 511}),
    "window of the past": ({}, {"window": (2**40, -20)}),
    "keys in the future": ({}, {"causal": True, "query_offset": 30, "key_offset": 100}),
    "lengths": (
        {"b": 4},
        {
            "query_lengths": lengths(75, 1000, -(2**31), 50),
            "key_lengths": lengths(2**31 - 1, 21, 60, 20),
            "query_offset": 10,
            "key_offset": 20,
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_dense_attention(kernel, case):
    sizes, options = CASES[case]
    kernel.check(**kernel.operands(**sizes), **options)


@pytest.mark.parametrize(
    "kept", [(1, 1, 1, 1), (0, 0, 1, 1), (1, 0, 0, 1), (0, 1, 1, 0), (0, 0, 0, 0)], ids=str
)
def test_bias_and_mask_broadcast(kernel, kept):
    full = (2, 6, 259, 515)
    shape = np.where(kept, full, 1)
    mask = random(*np.where(kept[::-1], full, 1), seed=1) > -1
    operands = kernel.operands(t=259, s=515, n=6, h=3)
    actual = kernel.run(**operands, bias=random(*shape), mask=mask, scale=0.3)
    wanted = expected(**operands, bias=random(*shape), mask=mask, scale=0.3)
    kernel.compare(actual[:-1], wanted[:-1])
    # A bias that is the same for all keys has no effect, so its gradient is a sum that cancels.
    # Its rounding is measured against the terms of that sum.
    terms = expected(**operands, bias=np.broadcast_to(random(*shape), full), mask=mask, scale=0.3)
    size = np.sqrt((terms[-1] ** 2).sum(tuple(np.flatnonzero(shape == 1))).max())
    assert_close(actual[-1] / size, wanted[-1] / size, TOLERANCES[np.dtype(kernel.dtype).name])


def test_everything_at_once_with_rows_and_tiles_that_are_wholly_masked(kernel):
    mask = random(2, 1, 300, 600) > -1
    mask[:, :, 7] = mask[:, :, :160, 290:] = False
    mask[:, :, 150:, :200] = True
    bias = random(1, 4, 300, 600)
    bias[:, 1, 9] = bias[:, 2, :, :250] = -np.inf
    kernel.check(
        **kernel.operands(t=300, s=600, h=8, v=5),
        query_segments=PACKED[:, 150:450],
        key_segments=PACKED,
        soft_cap=2.0,
        bias=bias,
        mask=mask,
        query_lengths=lengths(700, 600),
        key_lengths=lengths(650, 500),
        query_offset=400,
        key_offset=50,
        causal=True,
        window=(500, 7),
    )


def test_scores_far_apart_neither_overflow_nor_vanish(kernel):
    operands = kernel.operands()
    bias = np.float32([-1e4, 1e4])[:, None, None, None] + 1000 * (np.arange(100) == 98)
    out, *_ = kernel.run(**operands, bias=bias.astype(np.float32), scale=0.3)
    wanted = np.repeat(operands["value"][:, 98:99], 2, axis=2).astype(np.float32)
    assert_close(out, np.broadcast_to(wanted, out.shape))


def test_nan_reaches_only_the_rows_that_see_it(kernel):
    operands = kernel.operands()
    operands["key"][0, 40] = np.nan
    out, *_ = kernel.run(**operands, causal=True, scale=0.3)
    assert np.isnan(out[0, 40:]).all()
    assert np.isfinite(out[0, :40]).all() and np.isfinite(out[1]).all()


HIDING = {
    "mask": {"mask": np.arange(2048).reshape(1, 1, 1, -1) < 100},
    "lengths": {"key_lengths": lengths(100)},
    # The hidden keys lie between two parts of a segment, and their id between two visible ids.
    "segments": {
        "query_segments": segments({1: 2, 9: 2}),
        "key_segments": np.repeat(np.int32([[9, 1, 5, 9]]), [50, 50, 1900, 48], axis=1),
    },
}


@pytest.mark.parametrize("by", HIDING)
def test_tiles_that_are_wholly_masked_are_not_computed(kernel, by, monkeypatch):
    by_keyword.bypass_jit_cache(monkeypatch)
    monkeypatch.setattr(dispatch, "_in_any_example", lambda _: False)  # no second try on a NaN
    operands = kernel.operands(b=1, t=4, s=2048, h=4)
    operands["value"][:, 512:1536] = np.nan  # which even a weight of 0 would let through
    results = kernel.run(**operands, **HIDING[by], scale=0.3)
    assert all(np.isfinite(x).all() for x in results[:5])


@pytest.mark.parametrize("name", ["query", "key", "value", "dout"])
def test_nothing_past_a_length_reaches_a_result(kernel, name):
    arguments = {"query_lengths": lengths(33, 50), "key_lengths": lengths(50, 41), "scale": 0.3}
    operands = kernel.operands()
    wanted = expected(**operands, **arguments)
    operands[name][:, 50:] = np.nan
    kernel.compare(kernel.run(**operands, **arguments), wanted)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_dtypes_give_float32(kernel, dtype):
    kernel.dtype = dtype
    arguments = {**kernel.operands(), "bias": random(1, 4, 70, 100, dtype=dtype), "scale": 0.3}
    results = kernel.run(**arguments)
    assert {x.dtype for x in results} == {np.dtype(np.float32)}
    kernel.compare(results, expected(**arguments))


def test_float64_keeps_its_accuracy():
    kernel = Kernel(None, np.float64)
    with jax.enable_x64():
        kernel.check(**kernel.operands(), bias=random(1, 1, 70, 100, dtype=np.float64), causal=True)


def test_integer_bias_with_64_bit_mode_on(kernel):
    with jax.enable_x64():
        kernel.check(**kernel.operands(), bias=np.arange(100).reshape(1, 1, 1, -1) % 3)


def test_64_bit_ids_that_differ_only_in_their_high_bits(kernel):
    ids = SCATTERED.astype(np.int64) << 32
    with jax.enable_x64():
        kernel.check(**kernel.operands(), query_segments=ids[:, :70], key_segments=ids[:, 70:])


@pytest.mark.parametrize("empty", ["b", "t", "s"])
def test_empty_blocks(kernel, empty):
    operands = kernel.operands(**{empty: 0})
    out, lse, dq, dk, dv, _ = kernel.run(**operands, scale=1.0)
    assert (out.shape, dk.shape) == (operands["query"].shape, operands["key"].shape)
    assert (lse == -np.inf).all() and not any(x.any() for x in (out, dq, dk, dv))


def test_backward_takes_the_statistics_of_all_the_keys(kernel):
    operands = kernel.operands()
    inputs = {"lse": 6 + random(2, 70, 4), "delta": random(2, 70, 4, seed=1), "scale": 0.3}
    actual = by_keyword.backward(**operands, **inputs, implementation=kernel.implementation)
    tolerance = TOLERANCES[np.dtype(kernel.dtype).name]
    assert_close(actual, reference.backward(**operands, **inputs), tolerance)


def test_dbias_is_computed_only_if_asked_for(kernel):
    inputs = {"lse": random(2, 70, 4), "delta": random(2, 70, 4), "bias": random(1, 1, 70, 100)}
    backward = functools.partial(
        by_keyword.backward, scale=1.0, implementation=kernel.implementation
    )
    assert jax.eval_shape(backward, **kernel.operands(), **inputs)[3] is None


@pytest.mark.parametrize(
    "batched",
    [("query", "mask"), ("value", "key_offset", "bias"), ("key_segments", "key_offset")],
    ids=str,
)
def test_vmap_over_some_operands(kernel, batched):
    shared = kernel.operands(t=9, s=11) | {"key_offset": np.int32(2)}
    if "key_segments" in batched:
        shared |= {"query_segments": SCATTERED[:, :9] - 2, "key_segments": SCATTERED[:, -11:] - 2}
    else:
        shared |= {"bias": random(1, 4, 9, 11), "mask": random(2, 1, 9, 11) > -1}
    stacks = {name: np.stack([shared[name], -1 * shared[name]]) for name in batched}
    stacks = {name: x.astype(shared.pop(name).dtype) for name, x in stacks.items()}
    if "mask" in stacks:
        stacks["mask"][1] = ~stacks["mask"][1]
    options = {"scale": 0.3, "causal": True}
    mapped = jax.vmap(lambda some: kernel.both(**some, **shared, **options))
    results = jax.device_get(jit(mapped)(stacks))
    for i in range(2):
        wanted = expected(**{name: x[i] for name, x in stacks.items()}, **shared, **options)
        kernel.compare(jax.tree.map(lambda x, i=i: x[i], results), wanted)


def test_the_forward_pass_has_a_derivative(kernel):
    operands = kernel.operands(t=9, s=11)
    dout = operands.pop("dout")

    def loss(query):
        others = {**operands, "query": query, "implementation": kernel.implementation}
        return (by_keyword.forward(**others, scale=0.3, causal=True, key_offset=2)[0] * dout).sum()

    wanted = expected(dout, **operands, scale=0.3, causal=True, key_offset=2)[2]
    actual = jit(jax.grad(loss))(operands["query"]).astype(np.float32)
    assert_close(actual, wanted, TOLERANCES[np.dtype(kernel.dtype).name])


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_eight_devices_call_it_at_once(implementation):
    kernel = Kernel(implementation, np.float32)
    operands = kernel.operands(t=300, s=8 * 200, n=2, h=4)
    options = {"scale": 0.3, "window": (90, 1500)}

    def per_device(key, value):
        some = {"key": key, "value": value, "key_offset": 200 * jax.lax.axis_index("x")}
        return jax.tree.map(lambda x: x[None], kernel.both(**operands | some, **options))

    mesh = make_mesh(AxisType.Auto, x=8)
    specs = {"in_specs": P(None, "x"), "out_specs": P("x")}
    split = jax.shard_map(per_device, mesh=mesh, **specs, check_vma=False)
    results = jax.device_get(jit(split)(operands["key"], operands["value"]))
    for i in (0, 7):
        some = {name: operands[name][:, 200 * i : 200 * (i + 1)] for name in ("key", "value")}
        wanted = expected(**operands | some, key_offset=200 * i, **options)
        kernel.compare(jax.tree.map(lambda x, i=i: x[i], results), wanted)


def test_memory_is_linear_in_the_sequence(kernel):
    length = 16384
    operands = kernel.operands(b=1, t=length, s=length, n=1, k=1, h=8)
    operands |= {"bias": random(1, 1, 1, length), "mask": random(1, 1, length, 1) > 0}
    compiled = jit(functools.partial(kernel.both, scale=1.0)).lower(**operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < length * length / 32
