import jax
import pytest

from scripts.versions import ROOT
from tests.chapter_14 import cell_with, compile_the_matmul


@pytest.mark.parametrize("definition", ["def kernel(", "def partition("])
def test_the_op_is_that_of_chapter_3(definition):
    cell = cell_with(definition)
    function, gap, _ = cell[cell.index(definition) :].partition("\n\n\n")
    assert cell_with(function + gap, ROOT / "book" / "03-a-rule-and-a-callback.ipynb")


def test_the_script_for_that_op():
    assert compile_the_matmul(jax.devices("cpu")).bytes == 1152
