import re

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise import _compat
from tests.helpers import make_mesh, put, random


def test_a_per_device_function_brings_no_stack_frame_that_the_program_lacks(tmp_path):
    def loops(x, count=30):  # each at a depth of its own, so that each has a new frame
        x = jax.lax.fori_loop(0, 2, lambda _, x: jnp.sin(x), x)
        return loops(x, count - 1) if count else x

    op = sw.partitioned("i -> i")(lambda x: loops(x))
    lowered = jax.jit(op).lower(put(random(8), make_mesh(AxisType.Auto, x=2), P("x")))
    dump = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "spmd-partitioning"}
    _compat.compile_afresh(lowered, dump)

    text = max(tmp_path.glob("*after_spmd-partitioning*.txt")).read_text()
    assert re.search(r'op_name="[^"]*/sin"', text)
    assert set(re.findall(r"stack_frame_id=(\d+)", text)) <= set(
        re.findall(r"^(\d+) \{file_location_id", text, re.M)
    )
