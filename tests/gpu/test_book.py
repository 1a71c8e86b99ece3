from tests.chapter_14 import compile_the_matmul


def test_the_op_of_chapter_3_under_sw_jit(gpus):
    assert compile_the_matmul(gpus).bytes == 1152
