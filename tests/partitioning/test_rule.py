import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import shardwise as sw


def test_spacing_does_not_matter():
    tidy = sw.Rule("... m k, (k j) n -> ... m n", reduction_factors=("k", "j"))
    untidy = sw.Rule(" ...m\tk ,\n( k j )n->...  m n\n", reduction_factors=["j", "k"])
    assert tidy == untidy and hash(tidy) == hash(untidy)
    assert tidy != sw.Rule(tidy.spec)


def test_the_repr_rebuilds_the_rule():
    rule = sw.Rule("(h g) t, -> h t", permutation_factors="t", sizes={"g": 2})
    assert eval(repr(rule), {"Rule": sw.Rule}) == rule


def test_a_rule_is_immutable():
    with pytest.raises(AttributeError):
        sw.Rule("i -> i").reduction_factors = ("i",)


@pytest.mark.parametrize(
    ("text", "position", "problem"),
    [
        ("i j", 3, "no '->'"),
        ("i -> j -> k", 7, "second '->'"),
        ("i (j k -> i", 7, "inside brackets"),
        ("i -> (j k", 5, "never closed"),
        ("i j) -> i", 3, "never opened"),
        ("i () -> i", 3, "empty"),
        ("((i j) k) -> i", 1, "inside brackets"),
        ("(... i) -> i", 1, "inside brackets"),
        ("... i ... -> i", 6, "two ellipses"),
        ("i i -> i", 2, "twice"),
        ("i .. -> i", 2, "not part of the notation"),
        ("i,\n2j -> i", 3, "not part of the notation"),
    ],
)
def test_a_malformed_rule_names_the_position(text, position, problem):
    with pytest.raises(ValueError, match=f"position {position}: .*{re.escape(problem)}") as caught:
        sw.Rule(text)
    assert str(caught.value).splitlines()[-1] == "  " + " " * position + "^"


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("i -> i", {"reduction_factors": ("k",)}, ValueError, "'k', which is not in the rule"),
        ("mk,kn->mn", {"reduction_factors": ("k",)}, ValueError, "separate the factors"),
        ("i -> i", {"reduction_factors": "i", "permutation_factors": "i"}, ValueError, "one kind"),
        ("i -> i", {"reduction_factors": 3}, TypeError, "must name factors"),
        ("i -> i", {"sizes": {"j": 2}}, ValueError, "not in the rule"),
        ("i -> i", {"sizes": {"i": -1}}, ValueError, "whole number"),
        ("i -> i", {"sizes": {"i": 2.5}}, ValueError, "whole number"),
        ("i -> i", {"sizes": [2]}, TypeError, "must map"),
        ("i -> ... i", {}, ValueError, "in no operand"),
        (None, {}, TypeError, "is a string"),
    ],
)
def test_bad_options(text, options, error, message):
    with pytest.raises(error, match=message):
        sw.Rule(text, **options)


@seed(0)
@settings(max_examples=600, deadline=None, database=None)
@given(st.text() | st.lists(st.sampled_from([*"ij(), \n.1_é", "->", "..."])).map("".join))
def test_arbitrary_text_parses_or_raises_our_own_error(text):
    try:
        rule = sw.Rule(text)
    except ValueError as error:
        assert str(error).startswith(("Malformed rule at position", "The rule"))
    else:
        assert sw.Rule(rule.spec) == rule
