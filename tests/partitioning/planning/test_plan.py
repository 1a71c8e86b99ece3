import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import has_sharding, put, random

MESH = AbstractMesh((2, 4), ("x", "y"), (AxisType.Explicit,) * 2)
project = sw.partitioned("m k, k n -> m n", reduction_factors=("k",))(lambda x, w: x @ w)


def abstract(shape, spec, mesh=MESH):
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))


def test_a_plan_reads_as_factors_local_shapes_and_bytes():
    plan = project.plan(abstract((16, 24), P("x", "y")), abstract((24, 40), P("y")))
    assert repr(plan).splitlines() == [
        "factors  m: x, k: y, n: whole",
        "operand 0 stays P('x', 'y')",
        "  local shape (8, 6)",
        "operand 1 stays P('y', None)",
        "  local shape (6, 40)",
        "result 0 is summed over y",
        "  local shape (8, 40), all-reduce, 1,920 bytes",
        "1,920 bytes a device",
    ]


def test_operands_that_agree_stay_although_gathering_them_would_send_less():
    plan = project.plan(abstract((512, 8), P(None, "y")), abstract((8, 256), P("y")))
    assert plan.factor_axes["k"] == ("y",)


def test_of_operands_that_disagree_the_smaller_moves():
    tall = project.plan(abstract((512, 3), P("y")), abstract((3, 8), P(None, "y")))
    assert (tall.operands[0].bytes, tall.factor_axes["m"]) == (0, ("y",))


def test_the_work_stays_split_although_the_result_is_wanted_whole():
    operands = abstract((512, 3), P("y")), abstract((3, 255), P())
    assert project.plan(*operands, out_sharding=P()).factor_axes["m"] == ("y",)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "expected"),
    [
        (P("x"), P(None, "y"), P("x", "y")),
        (P("y"), P(None, "y"), P("y")),
        (P("x"), P(None, ("y", "x")), P("x", "y")),
        (P("x"), P(None, ("x", "y")), P("x")),
        (P(None, "x"), P("y", "x"), P(None, "x")),
    ],
)
def test_precedence_of_the_result_and_the_bytes_of_the_plan(mesh, x_spec, w_spec, expected):
    operands = put(random(16, 24), mesh, x_spec), put(random(24, 40), mesh, w_spec)
    assert has_sharding(project(*operands), mesh, expected)
    report = sw.explain(lambda x, w: project(x, w, out_sharding=expected), *operands)
    assert report.bytes == project.plan(*operands).bytes


def test_a_rule_function_sees_shardings_where_they_are_known(mesh, axis_type):
    seen = []

    def rule(x, flag):
        seen.append((x.shape, x.sharding and x.sharding.spec[0], flag))
        return "i j -> i j"

    op = sw.partitioned(rule, static_argnums=1)(lambda x, flag: x)
    x = put(random(4, 6), mesh, P("y"))
    op(x, "eager")
    jax.eval_shape(lambda x: op(x, "traced"), x)
    typed = "y" if axis_type == AxisType.Explicit else None
    assert seen == [((4, 6), "y", "eager"), ((4, 6), typed, "traced")]


def test_planning_for_512_devices_needs_none():
    mesh = AbstractMesh((8, 4, 4, 4), tuple("abcd"), (AxisType.Explicit,) * 4)
    operands = abstract((64, 48), P(("a", "b"), "c"), mesh), abstract((48, 20), P("c", "d"), mesh)
    assert project.plan(*operands).factor_axes == {"m": ("a", "b"), "k": ("c",), "n": ("d",)}
