"""Which devices a collective joins, and which mesh axes that means.

Devices are numbered by their place in the mesh, as XLA numbers them, and not by their ids.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

Groups = list[list[int]]

_LISTED = re.compile(r"\{((?:\{[\d,]*\},?)*)\}")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_RESHAPED_IOTA = re.compile(r"\[(\d+),(\d+)\]<=" + _IOTA)
_MESH_AXES = re.compile(r"mesh\[([^\]]*)\](?:, device_ids=\((.*?)\))? \{([^}]*)\}")


def parse_groups(text: str, n_devices: int) -> Groups:
    """Reads the replica groups or source-target pairs that `text` starts with, in any format."""
    if match := _LISTED.match(text):
        groups = [_integers(group) for group in re.findall(r"\{([\d,]*)\}", match[1])]
        return groups or [list(range(n_devices))]
    if match := _RESHAPED_IOTA.match(text):
        return _iota(match[3], match[4]).reshape(int(match[1]), int(match[2])).tolist()
    if match := _MESH_AXES.match(text):
        return _groups_along(*match.groups())
    raise ValueError(f"unknown format of replica groups: {text}")


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(shape: str, order: str | None) -> np.ndarray:
    sizes = _integers(shape)
    devices = np.arange(math.prod(sizes)).reshape(sizes)
    return devices.transpose(_integers(order)) if order else devices


def _groups_along(mesh: str, device_ids: str | None, axes: str) -> Groups:
    """The groups of `mesh['a'=2,'b'=4] {'b':(2)2}`, where `(p)s` is s devices after a major p."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    places = np.arange(math.prod(sizes.values()))
    if device_ids is None:
        devices = places
    elif iota := re.fullmatch(_IOTA, device_ids):
        devices = _iota(*iota.groups()).ravel()
    else:
        devices = np.array(_integers(device_ids))

    offsets, is_first = np.zeros(1, int), np.ones(len(places), bool)
    for name, major, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", axes):
        size = int(part or sizes[name])
        before = math.prod(list(sizes.values())[: list(sizes).index(name)]) * int(major or 1)
        stride = len(places) // (before * size)
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
        is_first &= places // stride % size == 0
    return devices[np.add.outer(places[is_first], offsets)].tolist()


def axes_of(groups: Groups, meshes: Sequence[Mapping[str, int]], pairs: bool) -> tuple[str, ...]:
    """The axes that the groups run along, in whichever of the meshes describes them best."""
    candidates = [_axes_in(mesh, groups, pairs) for mesh in meshes]
    best = min(candidates, key=lambda axes: list(axes.values()).count(False))
    return tuple(name if is_whole else f"part of {name}" for name, is_whole in best.items())


def _axes_in(mesh: Mapping[str, int], groups: Groups, pairs: bool) -> dict[str, bool]:
    """Each axis that the groups run along, and whether they span the whole of it."""
    coordinates = [np.array(np.unravel_index(group, tuple(mesh.values()))) for group in groups]
    axes = {}
    for index, (name, size) in enumerate(mesh.items()):
        if all(np.ptp(group[index]) == 0 for group in coordinates):
            continue
        axes[str(name)] = pairs or all(
            group.shape[1] == size * len(set(zip(*np.delete(group, index, 0), strict=True)) or {()})
            for group in coordinates
        )
    return axes
