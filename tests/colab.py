"""A stand-in for `google.colab`, as far as the set-up cell and JAX use it."""

import shutil
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace


def module(*dialogs):
    """Each of `dialogs` lists the paths that the reader chooses in one upload. None may follow."""
    dialogs = list(dialogs)

    def upload():
        assert dialogs, "The reader was asked for a file without need."
        return dict(map(save, map(Path, dialogs.pop(0))))

    colab = ModuleType("google.colab")
    colab.files, colab.output = SimpleNamespace(upload=upload), None
    return colab


def save(path):
    """Copies a file into the working directory, with a number if its name is taken."""
    name, number = path.name, 0
    while Path(name).exists():
        number += 1
        name = f"{path.stem} ({number}){path.suffix}"
    shutil.copy(path, name)
    return name, path.read_bytes()


def start(*dialogs):
    """Leaves a kernel as Colab does before the first cell."""
    import matplotlib.pyplot  # noqa: F401
    import numpy  # noqa: F401

    sys.modules["google.colab"] = module(*dialogs)
