import shutil

import nbformat
import pytest

from scripts.stamp import stamp
from scripts.versions import ROOT, WHEEL


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "book", tmp_path / "book")
    shutil.copy(ROOT / "_config.yml", tmp_path)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def stamp_with(address, root):
    (root / "pyproject.toml").write_text(f'tool.shardwise.repository = "{address}"')
    stamp(root)


def stamped_files(root):
    return {
        path.name: path.read_text() for path in [root / "_config.yml", *root.glob("book/*.ipynb")]
    }


def test_the_book_is_stamped_with_the_current_address_and_versions(copy):
    stamp_with("https://github.com/OWNER/NAME", copy)
    shutil.copy(ROOT / "pyproject.toml", copy)
    stamp(copy)
    stale = [name for name, _ in stamped_files(ROOT).items() - stamped_files(copy).items()]
    assert not stale, "run `make stamp`"


def test_an_address_reaches_the_config_and_every_chapter(copy):
    stamp_with("https://github.com/OWNER/NAME.git", copy)
    assert '"https://github.com/OWNER/NAME"' in (copy / "_config.yml").read_text()
    chapters = list(copy.glob("book/*.ipynb"))
    assert len(chapters) >= 15
    for path in chapters:
        opening, setup, *rest = nbformat.read(path, as_version=4).cells
        assert opening.source.count("[Open in Colab]") == 1
        assert f"/github/OWNER/NAME/blob/main/book/{path.name})" in opening.source
        assert 'REPOSITORY = "https://github.com/OWNER/NAME"' in setup.source
        assert not any("REPOSITORY =" in cell.source for cell in rest)


def test_an_address_that_colab_cannot_open_changes_nothing(copy):
    with pytest.raises(ValueError, match="only from GitHub"):
        stamp_with("OWNER/NAME", copy)
    assert stamped_files(copy) == stamped_files(ROOT)


def test_the_link_to_the_wheel_follows_the_version(copy):
    welcome = copy / "book" / "welcome.ipynb"
    assert f"](../dist/{WHEEL})" in welcome.read_text()
    welcome.write_text(welcome.read_text().replace(WHEEL, "shardwise-0.0.1-py3-none-any.whl"))
    stamp(copy)
    assert stamped_files(copy) == stamped_files(ROOT)
