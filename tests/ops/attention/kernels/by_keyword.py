"""The local kernels' entry points, with the keywords that `reference.py` takes."""

from shardwise.ops.attention.kernels import dispatch
from shardwise.ops.attention.kernels.base import BackwardInputs
from shardwise.ops.attention.kernels.operands import Operands, Options


def _grouped(*arrays, **options):
    named = {name: options.pop(name) for name in Operands._fields if name in options}
    return Operands(*arrays, **named), Options(**options)


def forward(*arrays, **options):
    return dispatch.forward(*_grouped(*arrays, **options))


def backward(*arrays, lse, delta, dout, with_dbias=False, **options):
    block, options = _grouped(*arrays, **options)
    if with_dbias and block.bias is not None:
        options = options._replace(dbias_shape=block.bias.shape)
    return dispatch.backward(block, options, BackwardInputs(lse, delta, dout))


def bypass_jit_cache(monkeypatch):
    monkeypatch.setattr(dispatch, "_run", dispatch._run.__wrapped__)
