import pytest

from shardwise.analysis.explain.groups import axes_of, parse_groups

ALONG_Y = [[0, 1, 2, 3], [4, 5, 6, 7]]
ALONG_X = [[0, 4], [1, 5], [2, 6], [3, 7]]
NEIGHBOURS = [[0, 1], [2, 3], [4, 5], [6, 7]]
ALTERNATE = [[0, 2], [1, 3], [4, 6], [5, 7]]
MESH = {"x": 2, "y": 4}


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", ALONG_Y),
        ("{}", [list(range(8))]),
        ("[2,4]<=[8]", ALONG_Y),
        ("[4,2]<=[2,4]T(1,0)", ALONG_X),
        ("[4,2]<=[2,2,2]T(0,2,1)", ALTERNATE),
        ("mesh['a'=2,'b'=4] {'b'}", ALONG_Y),
        ("mesh['a'=2,'b'=4] {'a'}", ALONG_X),
        ("mesh['a'=2,'b'=4] {'b','a'}", [[0, 4, 1, 5, 2, 6, 3, 7]]),
        ("mesh['a'=2,'b'=4] {'b':(2)2}", NEIGHBOURS),
        ("mesh['a'=2,'b'=4] {'b':(1)2}", ALTERNATE),
        ("mesh['a'=4,'b'=1,'c'=2], device_ids=([2,4]T(1,0)) {'a'}", ALONG_Y),
        ("mesh['a'=4,'b'=2], device_ids=([2,2,2]T(0,2,1)) {'a':(2)2}", NEIGHBOURS),
        ("mesh['a'=4,'b'=2], device_ids=(0,4,1,5,2,6,3,7) {'b'}", ALONG_X),
    ],
)
def test_every_format_of_groups_is_read(text, groups):
    assert parse_groups(f"{text}, dimensions={{0}}", 8) == groups


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        (ALONG_Y, ("y",)),
        (ALONG_X, ("x",)),
        ([list(range(8))], ("x", "y")),
        (NEIGHBOURS, ("part of y",)),
        ([[0, 1, 4, 5], [2, 3, 6, 7]], ("x", "part of y")),
        ([[0, 5], [1, 4], [2, 7], [3, 6]], ("part of x", "part of y")),
        ([[device] for device in range(8)], ()),
    ],
)
def test_groups_are_named_by_their_axes(groups, axes):
    assert axes_of(groups, [MESH], pairs=False) == axes


def test_the_mesh_that_fits_best_names_the_groups():
    assert axes_of(NEIGHBOURS, [MESH, {"a": 4, "b": 2}], pairs=False) == ("b",)
    assert axes_of([list(range(8))], [{"all": 8}, MESH], pairs=False) == ("all",)


def test_an_axis_may_be_named_like_part_of_another():
    assert axes_of(NEIGHBOURS, [MESH, {"a": 4, "part of a": 2}], pairs=False) == ("part of a",)
