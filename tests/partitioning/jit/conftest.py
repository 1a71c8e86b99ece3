import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.helpers import make_mesh, put
from tests.partitioning.jit.comparison import W, X


@pytest.fixture
def auto():
    return make_mesh(AxisType.Auto, x=2, y=4)


@pytest.fixture
def operands(auto):
    return put(X, auto, P("x", "y")), put(W, auto, P("y"))
