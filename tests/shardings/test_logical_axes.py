import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw

RULES = {"batch": "x", "heads": "y", "embed": None, "all": ("x", "y")}
SWAP = (("x", "y"), ("y", "x"))
RENAMED = [
    (P(), P()),
    (P("batch", None, "heads"), P("x", None, "y")),
    (P("embed", "all"), P(None, ("x", "y"))),
    (P("other", "batch"), P("other", "x")),
    (P(P.UNCONSTRAINED, "batch"), P(P.UNCONSTRAINED, "x")),
]


@pytest.mark.parametrize(("spec", "expected"), RENAMED)
def test_renames_a_spec_by_rules_in_any_form(spec, expected):
    pairs = tuple(RULES.items())
    for rules in RULES, pairs, iter(pairs), [list(pair) for pair in pairs]:
        assert sw.apply_rules(spec, rules) == expected


def test_renames_shardings_and_formats(mesh):
    sharding = NamedSharding(mesh, P("x", None, "y"))
    swapped = NamedSharding(mesh, P("y", None, "x"))
    assert sw.apply_rules(sharding, SWAP) == swapped
    layout = Layout((2, 0, 1))
    form = Format(layout, sharding)
    assert sw.apply_rules(form, SWAP) == Format(layout, swapped)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (P(("heads", "batch")), P(("y", "x"))),
        (P(("embed", "batch"), ("embed",)), P("x", None)),
        (P(("z", "all")), P(("z", "x", "y"))),
        (P("batch", unreduced={"heads"}), P("x", unreduced={"y"})),
        (P("batch", unreduced={"embed"}, reduced={"heads"}), P("x", reduced={"y"})),
    ],
)
def test_renames_inside_tuples_and_sets(spec, expected):
    assert sw.apply_rules(spec, RULES) == expected


def test_keeps_the_memory_kind(mesh):
    sharding = NamedSharding(mesh, P("x"), memory_kind="pinned_host")
    assert sw.apply_rules(sharding, SWAP).memory_kind == "pinned_host"
    assert sw.apply_rules(Format(None, sharding), SWAP).sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize(
    "spec", [P("batch", "all"), P(("batch", "x")), P("batch", "batch"), P("x", unreduced={"batch"})]
)
def test_refuses_an_axis_twice(spec):
    with pytest.raises(ValueError, match="mesh axis 'x' twice"):
        sw.apply_rules(spec, RULES)


def test_refuses_an_axis_that_the_mesh_lacks(mesh):
    with pytest.raises(ValueError, match="the mesh has no axis 'z'"):
        sw.apply_rules(NamedSharding(mesh, P("x")), {"x": "z"})


def test_refuses_only_rules_that_conflict():
    assert sw.apply_rules(P("batch"), [("batch", "x"), ("batch", ("x",))]) == P("x")
    with pytest.raises(ValueError, match="'batch' has two rules"):
        sw.apply_rules(P("batch"), [("batch", "x"), ("batch", "y")])


@pytest.mark.parametrize("rules", [None, "xy", ("ab", "xy"), [("a", "x", "y")], {"a": 0}, {0: "x"}])
def test_refuses_malformed_rules(rules):
    with pytest.raises(TypeError, match="pairs"):
        sw.apply_rules(P("a"), rules)


@pytest.mark.parametrize("sharding", [None, "batch", ["batch"], Format()])
def test_refuses_other_types(sharding):
    with pytest.raises(TypeError, match="takes a PartitionSpec"):
        sw.apply_rules(sharding, RULES)
