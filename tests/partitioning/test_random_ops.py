"""Draws rules, shapes, meshes and shardings, and compares values and gradients with one device.

The quick mode runs with the other tests. For a long one: SHARDWISE_CASES=5000 pytest <this file>
"""

import contextlib
import functools
import math
import os
import string
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, put, random

MESH_SHAPES = [(2, 4), (4, 2), (2, 2, 2), (8,), (3,), (2, 3), (6,), (2, 2), (1, 4)]
UNMAPPED = object()
SIZES = [8, 12, 4, 24, 6, 2, 3, 1, 5]


@dataclass
class Case:
    """A generalised einsum: a running sum along whole factors, then a sum over missing ones."""

    mesh: Mesh
    sizes: dict
    kinds: dict
    operands: list  # for each array, its dimensions; for each dimension, its factors
    results: list
    operand_specs: list
    out_specs: list
    batch_axis: object  # the mesh axis of a mapped dimension, None if it is whole, or UNMAPPED
    vmap_outside: bool  # of the derivative
    eager: bool
    in_context: bool

    def shape(self, array):
        return tuple(math.prod(self.sizes[f] for f in dim) for dim in array)

    def op(self):
        def text(arrays):
            return ", ".join(" ".join(f"({' '.join(dim)})" for dim in array) for array in arrays)

        rule = sw.Rule(
            f"{text(self.operands)} -> {text(self.results)}",
            **{
                f"{kind}_factors": [f for f in self.kinds if self.kinds[f] == kind]
                for kind in ("reduction", "need_replication", "permutation")
            },
            sizes=self.sizes,
        )
        return sw.partitioned(rule)(lambda *blocks, mesh_axes: self.compute(blocks, mesh_axes))

    def compute(self, blocks, mesh_axes, xp=jnp):
        local = {f: n // jax.lax.axis_size(mesh_axes.get(f, ())) for f, n in self.sizes.items()}
        names = ["".join(sum(array, ())) for array in self.operands]
        terms = []
        for block, factors in zip(blocks, names, strict=True):
            term = (block * (block + 1)).reshape([local[f] for f in factors])
            for dim, factor in enumerate(factors):
                if self.kinds[factor] == "need_replication":
                    term = xp.cumsum(term, dim)
            terms.append(term)
        results = []
        for array in self.results:
            kept = "".join(sum(array, ()))
            result = xp.einsum(f"{','.join(names)}->{kept}", *terms)
            for factor, kind in self.kinds.items():
                if kind == "permutation" and factor not in kept and mesh_axes:
                    result = jax.lax.psum(result, mesh_axes[factor])
            results.append(result.reshape([math.prod(local[f] for f in dim) for dim in array]))
        return results


@st.composite
def arrays(draw, factors):
    dims = []
    for factor in draw(st.permutations(factors)):
        if dims and draw(st.integers(0, 5)) == 5:
            dims[-1] += (factor,)
        else:
            dims.append((factor,))
    return dims


@st.composite
def specs(draw, case, array, typed=False):
    mesh, shape = case.mesh, case.shape(array)
    entries = [() for _ in shape]
    for axis in draw(st.permutations([a for a in mesh.axis_names if a != case.batch_axis])):
        fitting = [
            dim
            for dim, size in enumerate(shape)
            if size % math.prod(mesh.shape[a] for a in (*entries[dim], axis)) == 0
        ]
        if (dim := draw(st.sampled_from([*fitting, None]))) is not None:
            entries[dim] += (axis,)
    if typed:  # a traced result can have a dimension's Explicit axes only first
        entries = [tuple(sorted(entry, key=mesh.auto_axes.__contains__)) for entry in entries]
    return P(*(entry or None for entry in entries))


@st.composite
def cases(draw):
    mesh_shape = draw(st.sampled_from(MESH_SHAPES))
    devices = draw(st.permutations(jax.devices("cpu")[: math.prod(mesh_shape)]))
    axis_types = tuple(
        draw(st.sampled_from([AxisType.Auto, AxisType.Explicit])) for _ in mesh_shape
    )
    mesh = Mesh(np.reshape(devices, mesh_shape), tuple("xyz"[: len(mesh_shape)]), axis_types)

    letters = string.ascii_lowercase[: draw(st.integers(2, 4))]

    def subsets(factors):
        return st.lists(st.booleans(), min_size=len(factors), max_size=len(factors)).map(
            lambda dropped: [f for f, drop in zip(factors, dropped, strict=True) if not drop]
        )

    operands = [draw(arrays(draw(subsets(letters)))) for _ in range(draw(st.integers(1, 3)))]
    factors = sorted({factor for array in operands for dim in array for factor in dim})
    results = [draw(arrays(draw(subsets(factors)))) for _ in range(draw(st.integers(1, 2)))]
    kinds = ["reduction", "undeclared", "permutation", "need_replication"]
    case = Case(
        mesh,
        {factor: draw(st.sampled_from(SIZES)) for factor in factors},
        {factor: draw(st.sampled_from(kinds)) for factor in factors},
        operands,
        results,
        [],
        [],
        draw(st.sampled_from([UNMAPPED] * 4 + [None, "x"])),
        draw(st.booleans()),
        draw(st.integers(0, 9)) == 9,
        draw(st.booleans()),
    )
    case.operand_specs = [draw(specs(case, array)) for array in operands]
    case.out_specs = [draw(st.none() | specs(case, array, typed=True)) for array in results]
    return case


def on_one_device(case, values, directions):
    """NumPy's results, and their derivatives along each operand's direction by a complex step."""
    if case.batch_axis is not UNMAPPED:
        single = replace(case, batch_axis=UNMAPPED)
        examples = [
            on_one_device(single, [x[i] for x in values], [x[i] for x in directions])
            for i in range(len(values[0]))
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)
    slopes = []
    for index, direction in enumerate(directions):
        stepped = [*values[:index], values[index] + 1e-30j * direction, *values[index + 1 :]]
        slopes.append([result.imag * 1e30 for result in case.compute(stepped, {}, np)])
    return case.compute(values, {}, np), slopes


def results_and_gradients(case):
    op = functools.partial(case.op(), out_sharding=case.out_specs)

    def pulled_back(function):
        def run(operands, cotangents):
            results, pull_back = jax.vjp(function, *operands)
            gradients = pull_back(list(map(typed_like, cotangents, results)))
            # jit drops the Auto axes of an output whose every dimension has an Explicit one.
            return [result if case.eager else result[..., None] for result in results], gradients

        return run

    if case.batch_axis is UNMAPPED:
        return pulled_back(op)
    return jax.vmap(pulled_back(op)) if case.vmap_outside else pulled_back(jax.vmap(op))


def typed_like(array, result):
    sharding = jax.typeof(result).sharding
    return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes else array


@seed(int(os.environ.get("SHARDWISE_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("SHARDWISE_CASES", "40")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(cases())
def test_values_and_gradients_match_one_device(case):
    batch_spec = () if case.batch_axis is UNMAPPED else (case.batch_axis,)
    batch = tuple(case.mesh.shape.get(axis, 2) for axis in batch_spec)
    values, directions, cotangents = (
        [
            random(*batch, *case.shape(array), dtype=np.float64, seed=first_seed + index)
            for index, array in enumerate(side)
        ]
        for first_seed, side in [(0, case.operands), (10, case.operands), (20, case.results)]
    )
    run = results_and_gradients(case)
    with jax.enable_x64(), jax.set_mesh(case.mesh) if case.in_context else contextlib.nullcontext():
        operands = [
            put(value, case.mesh, P(*batch_spec, *spec))
            for value, spec in zip(values, case.operand_specs, strict=True)
        ]
        placed = [put(cotangent, case.mesh, P(*batch_spec)) for cotangent in cotangents]
        results, gradients = (run if case.eager else jax.jit(run))(operands, placed)

    expected, slopes = on_one_device(case, values, directions)
    assert_close(results, [e if case.eager else e[..., None] for e in expected], tolerance=1e-11)
    for gradient, direction, slope in zip(gradients, directions, slopes, strict=True):
        along = sum(np.vdot(s, c) for s, c in zip(slope, cotangents, strict=True))
        assert_close(np.vdot(np.asarray(gradient), direction), along, tolerance=1e-9)
    for result, spec in zip(results, case.out_specs, strict=True):
        assert batch or spec is None or has_sharding(result, case.mesh, spec)
