"""Ways for a kernel to hold a value, and wrappers that hide the kernel's closure.

A holder returns a function that reads the value, and one that assigns it.
"""

import collections
import dataclasses
import functools
import types

import jax
import numpy as np


def in_a_variable():
    held = None

    def assign(value):
        nonlocal held
        held = value

    return lambda: held, assign


def in_a_dict():
    options = {"layer": {"scale": None}}
    return lambda: options["layer"]["scale"], lambda value: options["layer"].update(scale=value)


def at_the_end_of_a_list():
    values = []
    return lambda: values[-1], values.append


def in_a_deque():
    values = collections.deque(maxlen=1)
    return lambda: values[0], values.append


def attribute_of(holder):
    return lambda: holder.scale, functools.partial(setattr, holder, "scale")


def in_a_namespace():
    return attribute_of(types.SimpleNamespace())


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def in_a_slot():
    return attribute_of(Slotted())


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
    scale: float = 1.0


def in_a_pytree():
    return attribute_of(Tree())


@dataclasses.dataclass
class Config:
    scale: float = 1.0
    unread: object = None

    @property
    def gain(self):
        return self.scale

    def read(self):
        return self.gain


def behind_a_method():
    config = Config()
    return config.read, functools.partial(setattr, config, "scale")


def in_a_class_attribute():
    return attribute_of(type("Settings", (), {}))


def in_another_module():
    return attribute_of(types.ModuleType("settings"))


def in_a_numpy_array(shape=(1,)):
    array = np.zeros(shape, jax.numpy.result_type(float))  # JAX would cache a converted copy
    return lambda: jax.numpy.sum(array) if shape else array, array.fill


def in_a_numpy_scalar_array():
    """A jaxpr keeps this in an equation, and not among its constants."""
    return in_a_numpy_array(())


COPIED = [in_a_variable, in_a_dict, at_the_end_of_a_list, in_a_deque, in_a_namespace]
COPIED += [in_a_slot, in_a_pytree, behind_a_method]
IN_PLACE = [in_a_numpy_array, in_a_numpy_scalar_array]
NOT_COPIED = [in_a_class_attribute, in_another_module, *IN_PLACE]


def plain(function):
    return function


def behind_jit(function):
    return jax.jit(function)


def behind_remat(function):
    return jax.checkpoint(function)


def behind_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: jax.vjp(function, x), lambda pull_back, g: pull_back(g))
    return wrapped


def behind_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


@dataclasses.dataclass(eq=False)
class BehindAClass:
    function: object

    def __call__(self, x):
        return self.function(x)


RULES = [behind_custom_vjp, behind_custom_jvp]
WRAPPERS = [plain, behind_jit, behind_remat, *RULES, BehindAClass]
