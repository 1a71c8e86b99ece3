import base64
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format
from jax.extend.sharding import GSPMDSharding
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise._compat import to_hlo_sharding
from shardwise.analysis.draw.blocks import find_blocks
from shardwise.analysis.draw.svg import COLOURS, GREY
from tests.helpers import make_mesh, put

SVG = "{http://www.w3.org/2000/svg}"
MESH = AbstractMesh((2, 4), ("x", "y"), (AxisType.Auto,) * 2)
CUBE = AbstractMesh((2, 2, 2), ("a", "b", "c"))


def described(shape, spec, mesh=MESH):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))


def images(drawing):
    sources = re.findall(r'base64,([^"]*)"', drawing._repr_html_())
    return [ElementTree.fromstring(base64.b64decode(source)) for source in sources]


def edge_labels(image):
    return [text.text for text in image.iter(f"{SVG}text") if text.get("fill") == GREY]


def device_labels(image):
    """Where on the page each device's number stands."""
    texts = [text for text in image.iter(f"{SVG}text") if text.get("fill") != GREY]
    return {text.text: np.array([float(text.get("x")), float(text.get("y"))]) for text in texts}


def covers(polygon, point):
    corners = np.array([pair.split(",") for pair in polygon.get("points").split()], float)
    edges, offsets = np.roll(corners, -1, axis=0) - corners, point - corners
    return abs(np.sign(edges[:, 0] * offsets[:, 1] - edges[:, 1] * offsets[:, 0]).sum()) == 4


@pytest.mark.parametrize(
    "spec", [P(), P("x"), P(None, "y"), P("y", None, "x"), P(None, ("y", "x")), P(("x", "y"))]
)
def test_holders_are_those_of_the_real_array(spec):
    shuffled = np.array(jax.devices("cpu"))[[3, 0, 6, 1, 7, 2, 5, 4]].reshape(2, 4)
    x = put(np.zeros((8, 16, 6)), Mesh(shuffled, ("x", "y")), spec)
    expected = {}
    for shard in sorted(x.addressable_shards, key=lambda shard: shard.device.id):
        sizes = zip(shard.index, shard.data.shape, strict=True)
        position = tuple((index.start or 0) // size for index, size in sizes)
        expected[position] = (*expected.get(position, ()), shard.device.id)
    assert find_blocks(x).device_ids == expected
    unnamed = GSPMDSharding(tuple(shuffled.flat), to_hlo_sharding(x.sharding, x.ndim))
    array = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=unnamed)
    assert find_blocks(array).device_ids == expected


def test_a_grid_has_its_devices_in_order_and_in_their_colours():
    (image,) = images(sw.draw(described((8, 16), P("x", "y"))))
    labels = device_labels(image)
    assert sorted(labels, key=lambda device: tuple(labels[device][::-1])) == list("01234567")
    for device, point in labels.items():
        (block,) = [p for p in image.iter(f"{SVG}polygon") if covers(p, point)]
        assert block.get("fill") == COLOURS[int(device)]
    assert edge_labels(image) == ["8 over x", "16 over y"]


@pytest.mark.parametrize(
    "value",
    [
        described((), P()),
        described((16,), P("y")),
        described((4096, 2), P(None, "x")),
        described((16, 8, 24), P(("x", "y"))),
        described((16, 8, 24), P(None, None, ("x", "y"))),
        described((16, 8, 24), P("x", None, "y")),
        described((16, 8, 24), P(None, "x", "y")),
        described((16, 8, 24), P(None, None, "y")),
        described((16, 8, 24), P("a", "b", "c"), CUBE),
        described((2, 64, 8, 16), P("x", None, "y")),
        described((2, 4, 6, 8, 10), P("a", None, "b", None, "c"), CUBE),
        described((2, 4, 6, 8), P(*"abcd"), AbstractMesh((2,) * 4, tuple("abcd"))),
        described((5,), P(("x", "y"))),
        described((0, 8), P("x", "y")),
    ],
    ids=lambda value: f"{value.shape} {value.sharding.spec}",
)
def test_every_device_is_labelled_and_no_label_is_hidden(value):
    (image,) = images(sw.draw(value))
    labels = device_labels(image)
    assert sorted(map(int, labels)) == list(range(value.sharding.mesh.size))
    for index, element in enumerate(image):
        if element.text in labels:
            later = [e for e in image[index:] if e.tag == f"{SVG}polygon"]
            assert not any(covers(polygon, labels[element.text]) for polygon in later)
    points = np.array(list(labels.values()))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    assert distances[np.triu_indices(len(points), 1)].min() > 12


def test_an_array_keeps_its_outline_from_one_picture_to_the_next():
    specs = P(), P(("x", "y")), P(None, ("x", "y"))
    pictures = images(sw.draw(*(described((8, 16), spec) for spec in specs)))
    sizes = [(int(image.get("width")), int(image.get("height"))) for image in pictures]
    assert np.ptp(sizes, axis=0).max() <= 1


def test_higher_ranks_show_the_dimensions_that_any_picture_splits():
    heads, sequence = (described((2, 64, 8, 16), s) for s in (P(None, None, "y"), P(None, "y")))
    before, after = map(edge_labels, images(sw.draw(heads, sequence)))
    assert before == ["dim 1: 64 whole", "dim 2: 8 over y"]
    assert after == ["dim 1: 64 over y", "dim 2: 8 whole"]


def test_uneven_blocks_show_their_padding():
    drawing = sw.draw(described((10,), P("y")))
    assert "4 blocks of 3, padded" in str(drawing)
    assert [p.get("fill") for p in images(drawing)[0].iter(f"{SVG}polygon")].count("none") == 1


def test_many_devices_stay_within_a_page():
    mesh = AbstractMesh((16, 32), ("x", "y"))
    split, rows = images(sw.draw(*(described((64, 64), s, mesh) for s in (P("x", "y"), P("x")))))
    assert len(list(split.iter(f"{SVG}polygon"))) == 512
    assert max(int(split.get("width")), int(split.get("height"))) < 600
    assert set(device_labels(rows)) == {f"{first}-{first + 31}" for first in range(0, 512, 32)}


def test_text():
    sharding = NamedSharding(make_mesh(AxisType.Auto, x=2, y=4), P(None, "x"))
    assert str(sw.draw(jax.device_put(np.zeros((3, 4)), sharding), titles="w")) == (
        "w: 3×4 P(None, 'x'): 2 blocks of 3×2, 4 copies\n"
        "+---------+---------+\n"
        "| 0,1,2,3 | 4,5,6,7 |\n"
        "+---------+---------+"
    )
    assert str(sw.draw(sharding)).startswith("P(None, 'x'): 2 blocks, 4 copies\n")
    assert str(sw.draw(Format(None, sharding))) == str(sw.draw(sharding))
    assert "block [1, 0, 3] on 7" in str(sw.draw(described((2, 3, 4), P("x", None, "y"))))
    assert "| 5 |" in str(sw.draw(jax.device_put(np.zeros(3), jax.devices("cpu")[5])))
    explicit = make_mesh(AxisType.Explicit, x=2, y=4)
    assert "unreduced over y" in str(sw.draw(NamedSharding(explicit, P("x", unreduced={"y"}))))


def test_save(tmp_path):
    drawing = sw.draw(described((8, 4), P("x")), described((8, 4), P()), titles=["a < b", "c"])
    assert "a &lt; b" in drawing._repr_html_()
    drawing.save(tmp_path / "blocks.svg")
    root = ElementTree.parse(tmp_path / "blocks.svg").getroot()
    assert "a < b" in [text.text for text in root.iter(f"{SVG}text")]
    assert len(list(root.iter(f"{SVG}polygon"))) == 3
    with pytest.raises(ValueError, match=r"must end in \.svg"):
        drawing.save(tmp_path / "blocks.png")


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        (np.zeros(3), TypeError, "not ndarray"),
        ([], TypeError, "Unpack it"),
        (P("x"), TypeError, "names no devices"),
        (jax.ShapeDtypeStruct((3,), jnp.float32), ValueError, "has no sharding"),
        (NamedSharding(MESH, P(P.UNCONSTRAINED)), ValueError, "UNCONSTRAINED"),
    ],
)
def test_refuses_what_has_no_blocks(value, error, cause):
    with pytest.raises(error, match=f"argument 1: .*{cause}"):
        sw.draw(described((), P()), value)


def test_refuses_wrong_calls():
    with pytest.raises(TypeError, match="at least one"):
        sw.draw()
    with pytest.raises(ValueError, match="got 2 for 1"):
        sw.draw(described((), P()), titles=["a", "b"])
    with pytest.raises(TypeError, match="being traced"):
        jax.eval_shape(sw.draw, np.zeros(3))


@pytest.mark.parametrize("character", "\x00\x08\n\x1b\x85\u2028\ud800\uffff", ids=ascii)
def test_a_control_character_is_shown_as_its_escape(tmp_path, character):
    name, shown = f"a{character}<b", ascii(f"a{character}<b")[1:-1]
    axis = name.replace("\ud800", "\x01")  # JAX takes no surrogate in a spec
    mesh = AbstractMesh((2, 4), (axis, "y"), (AxisType.Explicit,) * 2)
    arrays = described((8, 8), P(axis), mesh), described((8, 8), P(unreduced={axis}), mesh)
    drawing = sw.draw(*arrays, titles=[name, "é 轴"])
    drawing.save(tmp_path / "a.svg")
    texts = [text.text for text in ElementTree.parse(tmp_path / "a.svg").iter(f"{SVG}text")]
    assert {shown, "é 轴"} <= set(texts)
    assert f"8 over {ascii(axis)[1:-1]}" in edge_labels(images(drawing)[0])
    assert drawing._repr_html_().isprintable()
    assert str(drawing).startswith(shown)
    assert all(line.isprintable() for line in str(drawing).split("\n"))
