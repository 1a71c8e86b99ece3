"""Reads from a program whether it rounds in a float of fewer than 32 bits, or only stores one."""

import re

import jax.numpy as jnp
import numpy as np

_EXACT_OPS = (
    *("broadcast_in_dim", "concatenate", "constant", "dynamic_slice", "gather", "pad"),
    *("reshape", "return", "select", "slice", "transpose"),
)


def eps(dtype: np.dtype) -> float:
    """The dtype's relative spacing, or 0 for integers and booleans."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def is_narrow(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def computes_in(dtype: np.dtype, stablehlo: str) -> bool:
    """False if the program only widens values of this dtype, or only casts its results to it."""
    has_dtype = re.compile(rf"[<x]{_xla_name(dtype)}>", re.IGNORECASE).search
    uses = {
        (op, has_dtype(rest.rpartition("->")[2]) is not None)
        for op, rest in re.findall(r"(?:stable|c)hlo\.(\w+)(.*)", stablehlo)
        if op not in _EXACT_OPS and has_dtype(rest)
    }
    return len(uses) > 1 or any(op != "convert" for op, _ in uses)


def rounds_between_devices(dtype: np.dtype, hlo: str) -> bool:
    """Whether a compiled program may round partial results to `dtype` and then combine them."""
    communicates = re.search("(replica_groups|source_target_pairs)=", hlo)
    return bool(communicates and re.search(rf"= {_xla_name(dtype)}\[\S* convert\(", hlo))


def _xla_name(dtype: np.dtype) -> str:
    return dtype.name.replace("float", "f").replace("_", "")
