import subprocess
import sys

import pytest

from scripts.versions import ROOT

SAMPLE = """
import pytest

@pytest.mark.matrix
@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 1), (1, 0), (1, 1), (2, 2)])
def test_matrix(axis_type, maybe_jit, a, b): ...

@pytest.mark.parametrize("a", [0, 1, pytest.param(2, marks=pytest.mark.full)])
def test_plain(axis_type, a): ...
"""


@pytest.fixture
def collected(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    (tmp_path / "test_sample.py").write_text(SAMPLE)

    def collect(*options):
        command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "tests.conftest"]
        command += ["-o", "addopts=", "--collect-only", "-q", tmp_path, *options]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
        ids = [line.split("::")[1].rstrip("]") for line in done.stdout.split() if "::" in line]
        return [
            [name.split("[")[1].split("-") for name in ids if name.startswith(test)]
            for test in ("test_matrix", "test_plain")
        ]

    return collect


def test_a_quick_run_has_each_route_and_each_row_of_a_matrix(collected):
    matrix, plain = collected()
    assert len(matrix) == len({tuple(case[2:]) for case in matrix}) == 5
    assert len({tuple(case[:2]) for case in matrix}) == 4
    assert len(plain) == 4


def test_a_full_run_has_everything(collected):
    assert list(map(len, collected("--full"))) == [20, 6]
