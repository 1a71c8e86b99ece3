import base64
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shardwise.notebook import diagrams, record
from shardwise.notebook.recorder import Calls, recording
from tests.helpers import make_mesh, put, random


def product_and_operands():
    """An op that gathers an operand, sums in `lower_fn`, and has its result gathered."""

    def partition(mesh, operands, result):
        def lower_fn(lhs, rhs):
            return jax.lax.psum(lhs @ rhs, "y")

        def on(*spec):
            return NamedSharding(mesh, P(*spec))

        return mesh, lower_fn, on("x", None), (on("x", "y"), on("y", None))

    op = custom_partitioning(lambda lhs, rhs: lhs @ rhs)
    op.def_partition(partition, sharding_rule=lambda *_: "m k, k n -> i j")
    mesh = make_mesh(AxisType.Auto, x=2, y=4)
    return op, put(random(16, 32), mesh, P("x", "y")), put(random(32, 24), mesh, P("y", "x"))


def labels(diagram):
    return repr(diagram).splitlines()


def test_the_pipeline_numbers_the_calls_and_marks_the_callbacks_that_were_not_called():
    text = "|".join(labels(diagrams.pipeline(record(*product_and_operands()))))
    for label in "your kernel|call 1", "sharding_rule|call 2", "partition|call 3", "fn|call 4":
        assert label in text
    assert text.count("(GSPMD)|not called") == 2


def test_each_callback_runs_in_the_stage_that_the_pipeline_shows():
    (op, *operands), calls, seen = product_and_operands(), Calls(), []
    with recording(calls):
        stage = jax.jit(op).trace(*operands)
    for advance in "lower", "compile":
        seen.append({call.callback for call in calls})
        calls.clear()
        stage = getattr(stage, advance)()
    seen.append({call.callback for call in calls})
    assert seen == [set(diagrams.STAGES[row][1]) for row in (0, 1, 3)]


def test_each_collective_is_drawn_in_its_step():
    drawn = labels(diagrams.reshards(*product_and_operands()))
    assert [line for line in drawn if line.startswith("P(")] == [
        *("P('x', 'y')", "P('y', 'x')", "P('x', 'y')", "P('y', None)"),
        *("P('x', None)", "P(None, None)"),
    ]
    assert drawn[-5::2] == ["all-gather", "all-reduce", "all-gather"]


def test_a_collective_that_belongs_to_no_step_is_refused():
    op, lhs, rhs = product_and_operands()
    with pytest.raises(ValueError, match="would leave out a collective"):
        diagrams.reshards(lambda lhs, rhs: (op(lhs, rhs), lhs.sum()), lhs, rhs)


def test_only_the_explicit_types_show_a_sharding():
    meshes = [make_mesh(kind, x=2, y=4) for kind in (AxisType.Auto, AxisType.Explicit)]
    arrays = [put(random(16, 32), mesh, P("x", "y")) for mesh in meshes]
    drawn = labels(diagrams.auto_and_explicit(jnp.transpose, *arrays))
    assert [line for line in drawn if line.startswith(("float32", "P("))] == [
        *("float32[16,32]", "float32[32,16]", "P('y', 'x')"),
        *("float32[16@x,32@y]", "float32[32@y,16@x]", "P('y', 'x')"),
    ]


def test_the_ring_has_an_image_for_each_step_with_the_blocks_that_were_held():
    held = [np.roll(np.arange(4), step) for step in range(4)]
    images = re.findall(r'base64,(.*?)"', diagrams.ring(held)._repr_html_())
    assert len(images) == 4
    for image, blocks in zip(images, held, strict=True):
        texts = ElementTree.fromstring(base64.b64decode(image)).itertext()
        assert [text for text in texts if text.startswith("kv")] == [f"kv{b}" for b in blocks]


def test_a_name_stays_text():
    meshes = [make_mesh(kind, **{"<b>&": 2}) for kind in (AxisType.Auto, AxisType.Explicit)]
    arrays = [put(random(4, 6), mesh, P("<b>&")) for mesh in meshes]
    page = diagrams.auto_and_explicit(jnp.transpose, *arrays)._repr_html_()
    assert "<b>" not in page
    image = ElementTree.fromstring(base64.b64decode(re.search(r'base64,(.*?)"', page)[1]))
    assert "float32[4@<b>&,6]" in image.itertext()
