import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import shardwise as sw
from shardwise._messages import shorten


def test_spacing_does_not_matter():
    tidy = sw.Rule("... m k, (k j) n -> ... m n", reduction_factors=("k", "j"))
    untidy = sw.Rule(" ...m\tk ,\n( k j )n->...  m n\n", reduction_factors=["j", "k"])
    assert tidy == untidy and hash(tidy) == hash(untidy)
    assert tidy != sw.Rule(tidy.spec)


@pytest.mark.parametrize(
    ("text", "spaced"),
    [
        ("...qd,...kd,...ke->...qe", "... q d, ... k d, ... k e -> ... q e"),
        ("ij...->ji...", "i j ... -> j i ..."),
        ("b...(hr), ...1td -> b", "b ... (h r), ...1 t d -> b"),
    ],
)
def test_einsums_spelling_beside_an_ellipsis_is_refused_with_the_cure(text, spaced):
    with pytest.raises(ValueError, match=f"with spaces: {re.escape(repr(spaced))}"):
        sw.Rule(text)
    assert sw.Rule(spaced).spec == spaced


def test_one_letter_or_a_plain_name_may_touch_an_ellipsis():
    assert sw.Rule("...d,d_in...,...d1->... out").spec == "... d, d_in ..., ... d1 -> ... out"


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
        ("i -> i", {"multiple_of": 8}, TypeError, "multiple_of must map"),
        ("i -> i", {"multiple_of": {"j": 8}}, ValueError, "multiple_of names 'j'"),
        ("i -> i", {"multiple_of": {"i": 0}}, ValueError, "whole number that is positive"),
        ("... -> ...", {"multiple_of": {"...": 8}}, ValueError, "each named factor"),
        ("i ->", {"reduction_factors": {"i": "mean"}}, ValueError, "'mean', which is unknown"),
        ("i ->", {"reduction_factors": {"i": max}}, ValueError, "Choose from .'sum', 'max'"),
        ("i -> ,", {"reduction_factors": {"i": ("max",)}}, ValueError, "has 2 result"),
        ("i ->", {"reduction_factors": {"i": ()}}, ValueError, "0 reduction"),
        ("i j ->", {"reduction_factors": {"i": "max", "j": "sum"}}, ValueError, "do not commute"),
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


MANY = " ".join(f"f{i}" for i in range(4000))
LONG = "n" * 20_000


def test_a_rule_may_be_as_long_as_the_limit_and_no_longer():
    text = f"{MANY} -> {MANY}".ljust(50_000)
    assert len(sw.Rule(text, permutation_factors=MANY.split()).permutation_factors) == 4000
    with pytest.raises(ValueError) as caught:
        sw.Rule(text + "?")
    assert str(caught.value) == (
        "The rule has 50,001 characters, but the limit is 50,000. "
        "Use shorter names, or '...' for dimensions that go together."
    )
    assert "50,000 characters" in sw.Rule.__doc__


@pytest.mark.parametrize("position", [0, 59, 60, 61, 5000, 9939, 9940, 9941, 9999])
def test_the_caret_points_into_an_excerpt_of_a_long_rule(position):
    text = " \n" * 5000
    with pytest.raises(ValueError, match=f"position {position}:") as caught:
        sw.Rule(f"{text[:position]}?{text[position + 1 :]}")
    _, excerpt, caret = str(caught.value).splitlines()
    assert excerpt.index("?") == caret.index("^") and len(excerpt) < 140
    assert excerpt.startswith("  [...]") == (position > 60)
    assert excerpt.endswith("[...]") == (position < 9940)


LONG_MISTAKES = {
    "no '->'": (MANY, {}),
    "stands twice": (f"{LONG} {LONG} ->", {}),
    "inside brackets": (f"(...{'1' * 5000}) ->", {}),
    "in no operand": (f"i -> ...{'1' * 5000}", {}),
    r"Choose from \['f0', .* \.\.\. .*'f3999'\]": (f"{MANY} ->", {"reduction_factors": LONG}),
    "separate the factors": (f"{LONG} ->", {"reduction_factors": "k"}),
    "not in the rule": ("i ->", {"reduction_factors": [MANY.split()]}),
    "one kind": (f"{LONG} ->", {"reduction_factors": LONG, "permutation_factors": LONG}),
    "whole number": (f"{LONG} ->", {"sizes": {LONG: -(10**5000)}}),
    "must name factors": ("i ->", {"reduction_factors": 10**5000}),
    "must map": ("i ->", {"sizes": MANY.split()}),
    "is a string": (MANY.encode(), {}),
}


@pytest.mark.parametrize("message", LONG_MISTAKES)
def test_errors_shorten_what_they_quote(message):
    text, options = LONG_MISTAKES[message]
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        sw.Rule(text, **options)
    assert len(str(caught.value)) < (1000 if options else 600)


def test_shorten_keeps_both_ends():
    assert shorten("x" * 200) == "x" * 200 and shorten((1, "a")) == "(1, 'a')"
    assert shorten("abcdefghijklmnop", width=10) == "abc ... op"
    assert len(shorten("x" * 201)) == 200
    assert shorten(10**5000) == "<int too long to print>"


@pytest.mark.parametrize("reductions", ["max", ["max", "sum"], ("logsumexp", "min"), "sum"])
def test_reductions_and_tiles_are_in_the_repr_and_in_equality(reductions):
    rule = sw.Rule("t v -> t, t", reduction_factors={"v": reductions}, multiple_of={"t": 8})
    assert eval(repr(rule), {"Rule": sw.Rule}) == rule
    summed = sw.Rule("t v -> t, t", reduction_factors=("v",), multiple_of={"t": 8})
    assert (rule == summed) == (reductions == "sum")
    assert summed != sw.Rule("t v -> t, t", reduction_factors=("v",))
