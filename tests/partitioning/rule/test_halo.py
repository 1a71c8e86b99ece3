"""The options `halo`, `result_halo` and `boundary`, as people type them."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Rule

SPEC = "i j, j -> i j"


@pytest.mark.parametrize(
    "halo",
    [
        {"i": (2, 0), "j": (1, 1)},
        {"j": 1, "i": [2, 0]},
        {"i": np.array([2, 0]), "j": np.int64(1)},
        {"i": (2, 0), "j": np.array(1)},
        [{"i": (2, 0), "j": 1}, {"j": 1}],
        ({"i": (2, 0), "j": 1}, {"j": [1, 1]}),
    ],
)
def test_spellings_of_one_halo_are_equal(halo):
    tidy = Rule(SPEC, halo={"i": (2, 0), "j": 1})
    assert Rule(SPEC, halo=halo) == tidy
    assert hash(Rule(SPEC, halo=halo)) == hash(tidy)
    assert Rule(SPEC, halo=halo, boundary={"i": "periodic"}) == tidy
    assert Rule(SPEC, halo=halo, boundary={"i": "zero"}) != tidy


@pytest.mark.parametrize("halo", [None, {}, {"i": 0}, [None, {}], {"j": (0, 0)}])
def test_no_width_is_no_halo(halo):
    assert Rule(SPEC, halo=halo, boundary="edge") == Rule(SPEC)


@pytest.mark.parametrize(
    "options",
    [
        {"halo": {"j": (2, 1)}},
        {"halo": {"i": 1}, "boundary": "zero"},
        {"halo": [None, {"j": 3}], "result_halo": {"i": 4}, "boundary": {"i": "edge"}},
    ],
)
def test_repr_gives_the_rule_back(options):
    rule = Rule(SPEC, **options)
    assert eval(repr(rule)) == rule != Rule(SPEC)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (SPEC, {"halo": 1}, r"map factors to widths, as in \{'i': 1"),
        (SPEC, {"halo": (1, 1)}, "map factors to widths"),
        (SPEC, {"halo": "i"}, "map factors to widths"),
        (SPEC, {"halo": [{"i": 1}]}, "1 entries, but the rule has 2 operand"),
        (SPEC, {"result_halo": [None, None]}, "2 entries, but the rule has 1 result"),
        (SPEC, {"halo": {"x": 1}}, r"'x', which is not .* any operand. Choose from \['i', 'j'\]"),
        (SPEC, {"halo": {0: 1}}, "names 0, which is not"),
        (SPEC, {"halo": [None, {"i": 1}]}, r"not a named factor of operand 1. Choose from \['j'\]"),
        ("i j -> i", {"result_halo": {"j": 1}}, "not a named factor of any result"),
        ("... i -> ... i", {"halo": {"...": 1}}, "not a named factor"),
        ("(i j) -> i j", {"halo": {"j": 1}}, "stands in brackets.*Reshape"),
        *[
            (SPEC, {"halo": {"i": width}}, r"the width .* \(before, after\)")
            for width in (-1, 1.0, (1, -1), (1,), (1, 2, 3), "11", None, ((1, 1), 1), {1, 2})
        ],
        *[
            (SPEC, {"halo": {"i": 1}, "boundary": name}, r"unknown. Choose from \['periodic'")
            for name in ("wrap", "Periodic", None, ["zero"], {"i": "reflect"}, 0)
        ],
        (SPEC, {"halo": {"i": 1}, "boundary": {"x": "zero"}}, "boundary names 'x'"),
        (
            "i k -> i",
            {"result_halo": {"i": 1}, "reduction_factors": {"k": "max"}},
            "do not commute.*need_replication_factors",
        ),
    ],
)
def test_a_bad_option_is_named_with_its_cure(spec, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rule(spec, **options)


def test_a_width_past_the_limit_is_refused_before_the_kernel_is_traced():
    op = sw.partitioned("i -> i", halo={"i": 10**12})(lambda u: 1 / 0)
    with pytest.raises(ValueError, match="limit is the factor's size, 8, or 256"):
        op(np.ones(8))
