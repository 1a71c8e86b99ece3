"""What the book says about the TPU's compiler."""

import os
from types import SimpleNamespace

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType

from tests.chapters import chapter
from tests.helpers import python_blocks
from tests.test_errors_page import QUOTED
from tests.tpu.cases import on_mesh
from tests.tpu.hand_written import CASES


def test_raw_custom_partitioning_fails_as_the_errors_page_says(tpus):
    if tpus[0].platform == "cpu":
        pytest.skip("the message is libtpu's")
    function, _, operands, _ = CASES["a sum over k"]
    (quotation,) = QUOTED["TPU"]
    with pytest.raises(jax.errors.JaxRuntimeError, match=quotation):
        jax.jit(function).lower(*on_mesh(operands, tpus, AxisType.Auto)).compile()


def test_the_script_for_libtpu_in_chapter_14(tpus, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(topologies, "get_topology_desc", lambda *_: SimpleNamespace(devices=tpus))
    (script,), namespace = python_blocks(chapter("14")), {}
    exec(script, namespace)
    assert (set(namespace["report"].kinds), namespace["report"].bytes) == ({"all-to-all"}, 15_360)
