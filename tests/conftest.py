import jax
import pytest
from jax.sharding import AxisType

from tests.helpers import make_mesh


def pytest_addoption(parser):
    parser.addoption("--platform", default="cpu", help="JAX's default platform: cpu or gpu")


def pytest_configure(config):
    jax.config.update("jax_num_cpu_devices", 8)
    if config.getoption("platform") == "cpu":
        jax.config.update("jax_platforms", "cpu")
    else:
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def axis_type(request):
    return request.param


@pytest.fixture
def mesh(axis_type):
    """The 2×4 mesh of most tests, once with Auto axes and once with Explicit ones."""
    return make_mesh(axis_type, x=2, y=4)
