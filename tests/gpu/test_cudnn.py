"""What XLA leaves around cuDNN's calls, for our attention and for JAX's."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.analysis.explain.hlo import Module
from shardwise.ops.attention.kernels import cudnn
from tests.helpers import pulled_back
from tests.tpu.cases import array, on_mesh

QUERY, KEY = (2, 256, 8, 64), (2, 256, 4, 64)
FORWARD, BACKWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"
FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")


@pytest.fixture(autouse=True)
def as_if_cudnn_were_found(monkeypatch):
    monkeypatch.setattr(cudnn, "_capabilities", lambda: [9.0])
    fused = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{fused}.check_cudnn_version", lambda: 91900)
    yield
    jax.clear_caches()  # their traces hold the mocks


@pytest.fixture
def work(tmp_path_factory):
    """The cuDNN calls of an optimised program, and the elements of each other result."""

    def work(fn, operands, jit=jax.jit):
        folder = tmp_path_factory.mktemp("dump")
        lowered = jit(fn).lower(*operands)
        # Building cuDNN's own kernels needs a GPU, but comes after XLA's fusions and layouts.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            lowered.compile({"xla_dump_to": str(folder), "xla_dump_hlo_pass_re": ".*"})
        dumps = sorted(folder.glob("*.jit_*.[0-9][0-9][0-9][0-9].*.txt"))  # one for each pass
        assert any("after_layout-assignment" in path.name for path in dumps)
        found = [o.instruction for o in Module(dumps[-1].read_text()).walk() if not o.callers]
        calls = [i for i in found if i.opcode == "custom-call"]
        others = [i for i in found if i.opcode not in (*FREE, "custom-call")]
        return calls, [math.prod(i.dimensions) for i in others]

    return work


def target(call):
    return call.find(r'custom_call_target="([^"]*)"')


def description(call):
    """All that cuDNN is told, but the seed of its unused dropout, and whether to return the lse."""
    operands = call.find(r"operand_layout_constraints=(.*?\}\})")
    config = re.sub(r'"seed": ?"?\d+', "", call.find(r"(backend_config=.*)"))
    return target(call), call.dimensions, operands, config


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_on_one_gpu_it_makes_the_calls_that_jax_makes(gpus, work, causal, backward):
    one = NamedSharding(jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=gpus[:1]), P())
    operands = [jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=one) for s in (QUERY, KEY, KEY)]

    def program(attention, **options):
        attend = functools.partial(attention, is_causal=causal, **options)
        return work(pulled_back(attend) if backward else attend, operands)

    ours, extra = program(sw.dot_product_attention)
    theirs, _ = program(jax.nn.dot_product_attention, implementation="cudnn")
    assert list(map(target, ours)) == [FORWARD, BACKWARD][: 1 + backward]
    assert list(map(description, ours)) == list(map(description, theirs))
    assert extra == [math.prod(QUERY[:3])] * backward  # one pass over the log-sum-exp


@pytest.mark.parametrize(
    ("axis_type", "jit"),
    [(AxisType.Explicit, jax.jit), (AxisType.Auto, jax.jit), (AxisType.Auto, sw.jit)],
    ids=["explicit", "auto", "sw.jit"],
)
def test_splitting_the_batch_and_the_heads_adds_nothing(gpus, work, axis_type, jit):
    operands = [array(jnp.bfloat16, s, "x", None, "y") for s in (QUERY, QUERY, QUERY)]
    attend = functools.partial(sw.dot_product_attention, is_causal=True)
    calls, extra = work(pulled_back(attend), on_mesh(operands, gpus, axis_type), jit)
    assert list(map(target, calls)) == [FORWARD, BACKWARD]
    assert extra == [math.prod(QUERY[:3]) // 8]
