"""`check` on Auto axes, where `jax.jit` would not partition an op and `sw.jit` does."""

import functools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from scripts.versions import ROOT
from shardwise.partitioning.lowering import routes
from tests.helpers import make_mesh, put, random

pytestmark = pytest.mark.matrix

TRUE = sw.Rule("m n -> m n", need_replication_factors=("n",))
FALSE = sw.Rule("m n -> m n")


@pytest.fixture
def mesh():
    return make_mesh(AxisType.Auto, x=4)


def running_sum(rows):
    return jnp.cumsum(rows, axis=1)


def on_the_host(rows):
    like = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
    return jax.pure_callback(lambda rows: np.cumsum(np.asarray(rows), axis=1), like, rows)


def with_a_side_effect(rows):
    jax.debug.callback(lambda: None)
    return running_sum(rows)


def by_hand(rule, kernel, lower_fn=None):
    def partition(mesh, operands, result):
        m, n = operands[0].sharding.spec
        sharding = NamedSharding(mesh, P(m, None if rule is TRUE else n))
        return mesh, lower_fn or kernel, sharding, (sharding,)

    op = custom_partitioning(kernel)
    op.def_partition(partition, sharding_rule="m n -> m n")
    return op


def assert_only_the_true_rule_passes(function_of_rule, mesh, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sw.check(function_of_rule(TRUE), random(8, 12), mesh=mesh, **options)
    with pytest.raises(AssertionError, match=r"(?s)is wrong on a mesh of .*P\(None, 'x'\)"):
        sw.check(function_of_rule(FALSE), random(8, 12), mesh=mesh, **options)


@pytest.mark.parametrize("kernel", [on_the_host, with_a_side_effect])
@pytest.mark.parametrize("wrap", [lambda op: op, jax.jit, sw.jit], ids=["bare", "jax", "sw"])
def test_a_kernel_that_calls_the_host(mesh, kernel, wrap):
    assert_only_the_true_rule_passes(lambda rule: wrap(sw.partitioned(rule)(kernel)), mesh)


def test_a_platform_with_no_callbacks(mesh, monkeypatch):
    monkeypatch.setattr(routes, "_obstacle_to_callbacks", lambda *_: "on TPU")
    assert_only_the_true_rule_passes(lambda rule: sw.partitioned(rule)(running_sum), mesh)


@pytest.mark.full
@pytest.mark.parametrize("is_hand_written", [False, True])
def test_inside_a_partly_manual_shard_map(is_hand_written):
    def mapped(rule):
        op = by_hand(rule, running_sum) if is_hand_written else sw.partitioned(rule)(running_sum)
        fn = jax.shard_map(
            op, in_specs=P("y"), out_specs=P("y"), axis_names={"y"}, check_vma=not is_hand_written
        )
        return sw.jit(fn) if is_hand_written else fn

    mesh = make_mesh(AxisType.Auto, x=4, y=2)
    assert_only_the_true_rule_passes(mapped, mesh, reference=running_sum)


@pytest.mark.full
def test_a_backward_kernel_that_calls_the_host(mesh):
    def with_backward(rule):
        # The forward kernel fits either rule, so only the gradient can be wrong.
        op = sw.partitioned(rule)(lambda rows: 2 * rows)
        op.defvjp(lambda rows: (2 * rows, ()), lambda _, d: (on_the_host(d),), residuals="")
        return op

    assert_only_the_true_rule_passes(with_backward, mesh, grad=True)


def test_jax_jit_still_warns_after_a_check(mesh):
    op = sw.partitioned(TRUE)(on_the_host)
    sw.check(op, random(8, 12), mesh=mesh)
    with pytest.warns(UserWarning, match="cannot be partitioned over Auto axes"):
        jax.jit(op).lower(put(random(8, 12), mesh, P("x")))


def check_hand_written_ops():
    mesh = make_mesh(AxisType.Auto, x=4)
    for wrap in (lambda fn: fn, functools.partial, lambda fn: lambda rows: fn(rows) + 1):
        assert_only_the_true_rule_passes(
            lambda rule, w=wrap: w(sw.jit(by_hand(rule, on_the_host))), mesh
        )
    for kernels in [(on_the_host,), (running_sum, on_the_host), (running_sum, with_a_side_effect)]:
        assert_only_the_true_rule_passes(lambda rule, k=kernels: by_hand(rule, *k), mesh)


def test_a_hand_written_op_that_calls_the_host():
    """In a process of its own, since these ops crash it if they go through `jax.jit`."""
    program = (
        "import jax; jax.config.update('jax_num_cpu_devices', 8)\n"
        "from tests.analysis.check.test_choice_of_jit import check_hand_written_ops\n"
        "check_hand_written_ops()"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
