"""The local kernels' entry points, with the keywords that `reference.py` takes."""

from shardwise.ops.attention import kernels
from shardwise.ops.attention.kernels.base import BackwardInputs


def _grouped(*arrays, query_offset=0, key_offset=0, **options):
    named = {name: options.pop(name) for name in kernels.Operands._fields if name in options}
    offsets = query_offset, key_offset
    return kernels.Operands(*arrays, **named), offsets, kernels.Options(**options)


def forward(*arrays, **options):
    return kernels.forward(*_grouped(*arrays, **options))


def backward(*arrays, lse, delta, dout, with_dbias=False, **options):
    inputs = BackwardInputs(lse, delta, dout)
    return kernels.backward(*_grouped(*arrays, **options), inputs, with_dbias)


def bypass_jit_cache(monkeypatch):
    for name in ("forward", "backward"):
        monkeypatch.setattr(kernels.dispatch, name, getattr(kernels.dispatch, name).__wrapped__)
