import zipfile

import pytest

from scripts.versions import ROOT
from tests.helpers import python_blocks


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_example_runs_from_a_clean_install(environment, repository, source):
    package = f"git+{repository.as_uri()}"
    if source == "wheel":
        environment.python("-m", "pip", "wheel", "--no-deps", repository)
        (package,) = environment.path.glob("shardwise-*-py3-none-any.whl")
        with zipfile.ZipFile(package) as wheel:
            assert "shardwise/py.typed" in wheel.namelist()
    environment.install("--constraint", ROOT / "jax-versions.txt", package)

    # With warnings as errors, the example fails if it has to do without the C++ kernel.
    printed = environment.python("-W", "error", "-c", python_blocks(ROOT / "README.md")[0])
    assert "collective-permute" in printed
    assert len(list(environment.path.glob("cache/shardwise/*.so"))) == 1
