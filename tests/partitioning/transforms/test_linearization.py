"""Where the shardings are known, a gradient keeps the forward pass's residuals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, make_mesh, pulled_back, put, random, traffic
from tests.partitioning.state import IN_PLACE, RULES

OPERANDS = random(16, 24), random(24, 40) / 5, random(40, 24) / 5
RULE = sw.Rule("t d, d f, f e -> t e", reduction_factors="f")


def mlp(x, up, down):
    return jnp.tanh(x @ jnp.sin(up)) @ down


@jax.custom_vjp
def with_custom_vjp(x, up, down):
    return mlp(x, up, down)


with_custom_vjp.defvjp(lambda *xs: jax.vjp(mlp, *xs), lambda pull_back, g: pull_back(g))
each_kernel = pytest.mark.parametrize("kernel", [mlp, with_custom_vjp], ids=["plain", "custom_vjp"])


@pytest.fixture
def explicit():
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, x=2, y=4)):
        yield mesh


def placed(mesh):
    return [put(x, mesh, s) for x, s in zip(OPERANDS, (P("x"), P(None, "y"), P("y")), strict=True)]


def by_hand(kernel):
    return jax.shard_map(
        lambda *blocks: lax.psum(mlp(*blocks), "y"),
        in_specs=(P("x"), P(None, "y"), P("y")),
        out_specs=P("x"),
    )


def gradient_of_steps(layer, wrap=lambda step: step):
    def loss(x, *weights):
        step = wrap(lambda x, _: (layer(x, *weights), None))
        return (lax.scan(step, x, length=8)[0] ** 2).sum()

    return jax.jit(jax.grad(loss, (0, 1, 2)))


def costs(function, operands):
    compiled = function.lower(*operands).compile()
    flops, memory = compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes
    return np.array([traffic(function, *operands).bytes, flops, memory])


@each_kernel
def test_a_scan_costs_what_shard_map_does(explicit, kernel):
    """`sin(up)` is the same in every step, so it must be stored once."""
    ours, peer = map(gradient_of_steps, (sw.partitioned(RULE)(kernel), by_hand(kernel)))
    assert_close(ours(*placed(explicit)), peer(*placed(explicit)), 1e-4)
    assert (costs(ours, placed(explicit)) <= 1.1 * costs(peer, placed(explicit))).all()


def test_checkpoint_gives_the_memory_back(explicit):
    op, (_, *weights) = sw.partitioned(RULE)(mlp), placed(explicit)
    operands = put(random(512, 24), explicit, P("x")), *weights
    kept, again = gradient_of_steps(op), gradient_of_steps(op, jax.checkpoint)
    assert_close(kept(*operands), again(*operands), 1e-4)
    _, flops, memory = costs(again, operands) / costs(kept, operands)
    assert flops > 1.1 and memory < 0.8


def counting(runs):
    """The identity, through the host. It counts the devices that run it."""

    def note(x):
        runs.append(None)
        return x

    @jax.custom_jvp
    def identity(x):
        return jax.pure_callback(note, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    identity.defjvp(lambda x, t: (identity(*x), *t))
    return identity


@pytest.mark.parametrize("reduction", ["sum", "max", "logsumexp"])
def test_an_eager_gradient_runs_the_kernel_once(any_mesh, reduction):
    runs, reduce = [], {"sum": jnp.sum, "max": jnp.max, "logsumexp": jax.nn.logsumexp}[reduction]
    identity = counting(runs)
    op = sw.partitioned("t v -> t", reduction_factors={"v": reduction})(
        lambda x: reduce(jnp.sin(identity(x)), 1)
    )
    actual = pulled_back(op)(put(OPERANDS[0], any_mesh, P("x", "y")))
    assert_close(actual, pulled_back(lambda x: reduce(jnp.sin(x), 1))(OPERANDS[0]))
    assert len(runs) == 8


def test_so_does_one_with_no_mesh_and_one_inside_shard_map():
    runs, x = [], OPERANDS[0]
    identity = counting(runs)
    op = sw.partitioned("t v -> t v")(lambda x: jnp.sin(identity(x)))
    assert_close(pulled_back(op)(x), pulled_back(jnp.sin)(x))
    assert len(runs) == 1
    mesh = make_mesh(AxisType.Auto, x=2)
    mapped = jax.shard_map(op, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    result, pull_back = jax.vjp(jax.jit(mapped), put(x, mesh, P("x")))
    assert_close((result, pull_back(result)), pulled_back(jnp.sin)(x))
    assert len(runs) == 3


def test_an_operand_is_not_stored_twice(explicit):
    op = sw.partitioned("t d, d f -> t f")(jnp.matmul)
    x, up, _ = placed(explicit)
    assert {id(leaf) for leaf in jax.tree.leaves(jax.vjp(op, x, up)[1])} <= {id(x), id(up)}


TRANSFORMATIONS = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "linearize": lambda f: lambda *xs: jax.linearize(f, *xs)[1](*xs),
    "jvp of grad": lambda f: lambda *xs: jax.jvp(pulled_back(f), xs, xs),
    "grad of grad": lambda f: pulled_back(pulled_back(f)),
    "grad of jvp": lambda f: pulled_back(lambda *xs: jax.jvp(f, xs, xs)),
    "third derivative": lambda f: pulled_back(pulled_back(pulled_back(f))),
    "grad of checkpoint of grad": lambda f: pulled_back(jax.checkpoint(pulled_back(f))),
    "vmap of grad": lambda f: (
        lambda x, *ws: jax.vmap(lambda x: pulled_back(f)(x, *ws))(jnp.stack([x, 2 * x, -x]))
    ),
    "vmap of the pull-back": lambda f: (
        lambda *xs: jax.vmap(jax.vjp(f, *xs)[1])(jnp.stack([f(*xs), 2 * f(*xs)]))
    ),
    "cond": lambda f: pulled_back(lambda *xs: lax.cond(xs[0].sum() > -1e9, f, f, *xs)),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_give_the_values_of_one_device(any_mesh, maybe_jit, name):
    transform = TRANSFORMATIONS[name]
    with jax.enable_x64():
        operands = [x.astype(np.float64) for x in placed(any_mesh)]
        actual = maybe_jit(transform(sw.partitioned(RULE)(mlp)))(*operands)
        assert_close(actual, jax.jit(transform(mlp))(*map(np.asarray, operands)), 1e-10)


def test_vmap_of_grad_splits_the_batch_and_keeps_the_residuals(explicit):
    def per_example(layer):
        return jax.jit(jax.vmap(gradient_of_steps(layer), (0, None, None)))

    _, *weights = placed(explicit)
    operands = put(random(6, 16, 24), explicit, P("x")), *weights
    ours, peer = (
        per_example(sw.partitioned(RULE)(mlp)),
        per_example(
            lambda x, up, down: jnp.matmul(jnp.tanh(x @ jnp.sin(up)), down, out_sharding=P())
        ),
    )
    assert_close(ours(*operands), peer(*operands), 1e-4)
    assert (costs(ours, operands) <= 1.1 * costs(peer, operands))[:2].all()


@pytest.mark.parametrize("jit", [jax.jit, sw.jit])
def test_an_eager_pull_back_may_be_compiled(any_mesh, jit):
    result, pull_back = jax.vjp(sw.partitioned(RULE)(mlp), *placed(any_mesh))
    actual = jit(lambda pull_back, g: pull_back(g))(pull_back, result)
    assert_close(actual, pulled_back(mlp)(*OPERANDS)[1], 1e-4)


def test_a_cotangent_on_a_larger_mesh_is_refused():
    op = sw.partitioned("t d -> t d")(jnp.sin)
    _, pull_back = jax.vjp(op, put(OPERANDS[0], make_mesh(AxisType.Auto, x=2), P("x")))
    with pytest.raises(ValueError, match="residuals are on"):
        pull_back(put(OPERANDS[0], make_mesh(AxisType.Auto, x=8), P("x")))


def test_an_unused_result_gets_no_cotangent_of_zeros(explicit):
    op = sw.partitioned("t d -> t d, t d")(lambda x: (jnp.sin(x), jnp.sqrt(x * 0)))
    gradient = jax.jit(jax.grad(lambda x: op(x)[0].sum()))(placed(explicit)[0])
    assert_close(gradient, np.cos(OPERANDS[0]))


def test_a_backward_rule_may_close_over_the_kernels_arrays(explicit):
    @sw.partitioned("t d -> t d")
    def scaled(x, mesh_axes):
        rows = (mesh_axes.offset("t") + jnp.arange(len(x)))[:, None]
        scale = jax.custom_vjp(lambda x: x * 1.0)
        scale.defvjp(lambda x: (x * 1.0, None), lambda _, g: (g * rows,))
        return scale(x)

    gradient = jax.jit(jax.grad(lambda x: scaled(x).sum()))(placed(explicit)[0])
    assert_close(gradient, np.arange(16.0)[:, None] * np.ones(24))


def test_random_keys_booleans_and_integers_may_be_residuals(explicit):
    @sw.partitioned("t d, t -> t d, t", need_replication_factors="d")
    def dropout(x, seeds):
        def row(x, key):
            return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), jnp.sort(x), 0)

        keys = jax.vmap(jax.random.key)(seeds)
        return jax.checkpoint(jax.vmap(row))(jax.nn.relu(x), keys), x.argmax(1)

    def gradient(function, x):
        return jax.jit(jax.grad(lambda x: (function(x, np.arange(16))[0] ** 2).sum()))(x)

    actual = gradient(dropout, placed(explicit)[0])
    assert_close(actual, gradient(dropout.__wrapped__, put(OPERANDS[0], explicit, P())))


@pytest.mark.filterwarnings("error")
def test_a_collective_that_only_the_forward_pass_needs_is_not_missed(explicit):
    @sw.partitioned("t v -> t v", permutation_factors="v")
    def shifted(x, mesh_axes):
        return jnp.exp(x - lax.pmax(lax.stop_gradient(x).max(1, keepdims=True), mesh_axes["v"]))

    x, gradient = OPERANDS[0], jax.jit(jax.grad(lambda x: shifted(x).sum()))
    assert_close(gradient(put(x, explicit, P("x", "y"))), np.exp(x - x.max(1, keepdims=True)))


@pytest.mark.parametrize("spec", [P(), P("x")])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("holder", IN_PLACE)
def test_an_array_that_changes_before_the_backward_pass_is_not_read(explicit, spec, rule, holder):
    read, assign = holder()
    assign(2.0)
    op = sw.partitioned("t -> t")(rule(lambda x: x * read()))
    result, pull_back = jax.vjp(op, put(np.full(4, 0.5, np.float32), explicit, spec))
    assign(-1.0)
    try:
        assert_close(pull_back(result)[0], np.full(4, 2.0))
    except ValueError as error:
        assert "has changed since the call" in str(error)
