from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import make_mesh, put, random


def test_a_flax_step_is_explained_and_leaves_its_model_alone():
    @nnx.jit
    def step(model, x):
        model.bias[...] += model(x).sum(axis=0)

    model = nnx.Linear(24, 8, rngs=nnx.Rngs(0))
    x = put(random(16, 24), make_mesh(AxisType.Auto, x=2, y=4), P("y"))
    (sent,) = sw.explain(step, model, x).collectives
    assert (sent.kind, sent.axes, sent.bytes, sent.count) == ("all-reduce", ("y",), 48, 1)
    assert not model.bias[...].any()
