"""Lets `check` learn, while `jax.jit` traces and lowers a function, that it needs `sw.jit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_requests: ContextVar[list[None] | None] = ContextVar("sw_jit_requests", default=None)


@contextmanager
def collecting_requests() -> Iterator[list[None]]:
    """Yields a list that gains an item for each call of `request_sw_jit`."""
    requests: list[None] = []
    before = _requests.set(requests)
    try:
        yield requests
    finally:
        _requests.reset(before)


def request_sw_jit() -> bool:
    """Returns whether the request was collected, in which case this lowering will not be used."""
    requests = _requests.get()
    if requests is not None:
        requests.append(None)
    return requests is not None
