import pytest

from tests.chapters import cell_with, chapter


@pytest.mark.parametrize("definition", ["def kernel(", "def partition("])
def test_the_op_is_that_of_chapter_3(definition):
    cell = cell_with(definition, chapter("14"))
    function, gap, _ = cell[cell.index(definition) :].partition("\n\n\n")
    assert cell_with(function + gap, chapter("03"))
