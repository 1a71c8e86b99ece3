import gc

import jax
import pytest
from jax.sharding import AxisType

from tests.helpers import make_mesh
from tests.selection import quick


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of every test")
    parser.addoption("--platform", default="cpu", help="JAX's default platform: cpu or gpu")
    parser.addoption(
        "--optimize", action="store_true", help="compile as fully as a user's JAX does"
    )
    parser.addoption("--libtpu", action="store_true", help="compile tests/tpu for a TPU")


def pytest_configure(config):
    jax.config.update("jax_num_cpu_devices", 8)
    if config.getoption("platform") == "cpu":
        jax.config.update("jax_platforms", "cpu")
        # Most of the tests' time is compilation. This turns down LLVM, and changes no HLO pass.
        jax.config.update("jax_disable_most_optimizations", not config.getoption("optimize"))
    else:
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.hookimpl(trylast=True)  # after -k, so that it chooses among the tests that were asked for
def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        chosen = quick(items)
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen


def pytest_collection_finish():
    # JAX's caches hold millions of objects, which Python would search for cycles again and again.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def axis_type(request):
    return request.param


@pytest.fixture
def mesh(axis_type):
    """The 2×4 mesh of most tests, once with Auto axes and once with Explicit ones."""
    return make_mesh(axis_type, x=2, y=4)


@pytest.fixture(
    params=[AxisType.Auto, AxisType.Explicit, (AxisType.Explicit, AxisType.Auto)],
    ids=["auto", "explicit", "mixed"],
)
def any_mesh(request):
    """`mesh`, and also one with an Explicit x and an Auto y."""
    return make_mesh(request.param, x=2, y=4)


@pytest.fixture(params=[lambda function: function, jax.jit], ids=["eager", "jit"])
def maybe_jit(request):
    return request.param
