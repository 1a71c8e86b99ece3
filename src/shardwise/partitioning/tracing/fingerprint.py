"""`Trace`: a jaxpr, with a fingerprint that tells whether another one computes the same."""

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, Literal, Primitive, Var
from jax.extend.linear_util import WrappedFun
from jax.tree_util import PyTreeDef

from shardwise import _compat
from shardwise.partitioning.tracing.jaxprs import edited

# The functions among these primitives' parameters run only when the jaxpr is transformed.
_HAVE_RULES = (
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_lin",
    "custom_vmap_call",
    "linear_call",
    "remat2",
)
_COMPARED_AS_THEY_ARE = (type(None), str, bytes, type, enum.Enum, np.dtype, Primitive)


@dataclass
class Fingerprint:
    """Two jaxprs with equal fingerprints compile to the same program.

    Attributes:
        structure: The equations and the constants. Two traces of one unchanged kernel agree here.
        objects: What a trace may create anew, such as a host callback.
        has_rules: Whether the jaxpr has a custom derivative or batching rule. Those are Python
            functions that neither list covers, so the jaxprs' transformations may still differ.
    """

    structure: list[object] = field(default_factory=list)
    objects: list[object] = field(default_factory=list)
    has_rules: bool = False

    def add(self, value: Any) -> None:
        if isinstance(value, _COMPARED_AS_THEY_ARE):
            self.structure.append(value)
        elif isinstance(value, int | float | complex):
            self.structure.append(repr(value))  # tells 1 from True, and 0.0 from -0.0
        elif isinstance(value, Jaxpr | ClosedJaxpr):
            self._add_jaxpr(getattr(value, "jaxpr", value))
            self.add(getattr(value, "consts", ()))
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            self.structure.append(_Constant(value))
        elif type(value) is DebugInfo:
            pass
        elif isinstance(value, tuple | list | Mapping):
            self.structure.append(len(value))
            for item in value.items() if isinstance(value, Mapping) else value:
                self.add(item)
        elif hasattr(type(value), "add_to"):  # an `Op`, which holds jaxprs of its own
            value.add_to(self)
        elif dataclasses.is_dataclass(value) and not callable(value):
            self.add([getattr(value, field.name) for field in dataclasses.fields(value)])
        elif (
            _is_function(value)
            or isinstance(value, PyTreeDef)
            or type(value).__eq__ is object.__eq__
        ):
            self.objects.append(value)
        else:
            self.structure.append(value)

    def _add_jaxpr(self, jaxpr: Jaxpr) -> None:
        numbers: dict[Var, int] = {}

        def define(variables: list[Var]) -> None:
            for variable in variables:
                numbers[variable] = len(numbers)
                self.structure.append(variable.aval)

        def read(atoms: list[Var | Literal]) -> None:
            for atom in atoms:
                self.structure.append(
                    _Constant(atom.val) if isinstance(atom, Literal) else numbers[atom]
                )

        define([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            self.structure.append(equation.primitive)
            read(equation.invars)
            define(equation.outvars)
            for name, param in equation.params.items():
                if equation.primitive.name in _HAVE_RULES and _is_function(param):
                    self.has_rules = True
                else:
                    self.add((name, param))
        read(jaxpr.outvars)


class _Constant:
    """An array that compares by its bits. It is read from its device only if that is needed."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constant):
            return False
        return self._array is other._array or self._contents() == other._contents()

    def _contents(self) -> object:
        array = self._array
        if isinstance(array, jax.core.Tracer) or (
            isinstance(array, jax.Array) and array.is_deleted()
        ):
            return id(array)
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        array = np.asarray(array)
        return array.dtype, array.shape, array.tobytes()


class Trace:
    """A jaxpr that no later change to a NumPy array can reach, and its fingerprint."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self.closed = edited(_compat.without_internal_refs(closed), edit_constant=_private_copy)
        self.fingerprint = Fingerprint()
        self.fingerprint.add(self.closed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.fingerprint == other.fingerprint

    @property
    def closes_over_tracer(self) -> bool:
        return any(isinstance(constant, jax.core.Tracer) for constant in self.closed.consts)


def _is_function(value: object) -> bool:
    return callable(value) or isinstance(value, WrappedFun)


def _private_copy(constant: Any) -> Any:
    return constant.copy() if isinstance(constant, np.ndarray) else constant
