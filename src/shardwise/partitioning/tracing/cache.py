"""The cache of an op's traces, plans and executables."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 256


class Cache:
    """Keeps one value for each key, and makes it anew when its version changes.

    The version is a fingerprint, so a kernel whose state keeps changing piles up no executables.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[object, Any]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Cache"], tuple[()]]:
        """A copied or pickled op starts with an empty cache, since executables allow neither."""
        return Cache, ()

    def get(self, key: Hashable, make: Callable[[], T], version: object = None) -> T:
        entry = self._entries.get(key)
        if entry is None or (entry[0] is not version and entry[0] != version):
            entry = version, make()
            with self._lock:
                self._entries[key] = entry
                if len(self._entries) > _MOST_ENTRIES:
                    del self._entries[next(iter(self._entries))]
        return entry[1]
