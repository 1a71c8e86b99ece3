"""Draws rules, kernels, meshes and shardings, and compares values and gradients with one device.

The quick mode runs with the other tests. For a long one: SHARDWISE_CASES=5000 pytest <this file>
"""

import contextlib
import functools
import itertools
import math
import os
import string
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.shardings.specs import to_spec
from tests.helpers import assert_close, has_sharding, make_mesh, put, random, traffic
from tests.partitioning.halo_reference import BOUNDARIES, fold, pad, spread, stencil
from tests.partitioning.state import COPIED, IN_PLACE, NOT_COPIED, RULES, WRAPPERS

MESH_SHAPES = [(2, 4), (4, 2), (2, 2, 2), (8,), (3,), (2, 3), (6,), (2, 2), (1, 4)]
UNMAPPED = object()
SIZES = [8, 12, 4, 24, 6, 2, 3, 1, 5]
SCALE = 1.5
SEED = int(os.environ.get("SHARDWISE_SEED", "0"))
CASE_COUNT = int(os.environ.get("SHARDWISE_CASES", "40"))
REDUCTIONS = ["sum"] * 3 + ["max", "min", "logsumexp"]


@dataclass
class Case:
    """A generalised einsum, times a scale that the kernel closes over.

    Each operand is reversed within tiles and weighted by position along some factors. It gets a
    running sum along whole factors, and a roll along some permutation factors. The kernel sums over
    a permutation factor with a collective of its own, and reduces over the reduction factors last.
    A stencil uses up each operand's halo first, and its transpose fills each result's margin.
    """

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
    sums: dict  # for each permutation factor: "psum", "all_gather" or "ring"
    rolled: list
    holder: object  # of the scale
    scale_is_array: bool  # and so traced, under jit
    around_scale: object  # a wrapper that is made outside the kernel
    around_kernel: object  # one that is made inside, and so closes over `mesh_axes`
    tiles: dict
    weighted: list  # the factors along which the kernel uses the global position
    reductions: list  # one for each result
    saved: object  # for `defvjp`, what to multiply an operand by to make its residual; or None
    halos: list  # for each operand, the widths of some factors
    result_halos: list
    boundaries: dict
    moves_by: str  # the collective that takes a block to the next device in a ring
    share_axes: list
    owed: object  # an Explicit axis over which operands are reduced and results unreduced, or None
    flattened: bool  # on Auto axes: operands come from a reshape, which may split an axis in parts

    def widths(self, array, halo):
        return [halo.get(dim[0], (0, 0)) for dim in array]

    def with_halos(self, function, values, arrays, halos):
        """NumPy's `pad` or `fold` of whole arrays."""
        return [
            function(x, self.widths(array, halo), [self.boundaries[dim[0]] for dim in array])
            for x, array, halo in zip(values, arrays, halos, strict=True)
        ]

    def shape(self, array):
        return tuple(math.prod(self.sizes[f] for f in dim) for dim in array)

    def of_kind(self, kind, lacked_by=()):
        return [f for f in self.kinds if self.kinds[f] == kind and f not in sum(lacked_by, ())]

    def op(self, read_scale):
        def text(arrays):
            return ", ".join(" ".join(f"({' '.join(dim)})" for dim in array) for array in arrays)

        rule = sw.Rule(
            f"{text(self.operands)} -> {text(self.results)}",
            reduction_factors=dict.fromkeys(self.of_kind("reduction"), self.reductions),
            need_replication_factors=self.of_kind("need_replication"),
            permutation_factors=self.of_kind("permutation"),
            share_axes=self.share_axes,
            sizes=self.sizes,
            multiple_of=self.tiles,
            halo=self.halos,
            result_halo=self.result_halos,
            boundary=self.boundaries,
        )
        saved = [1 if halo else self.saved for halo in self.halos]  # only a copy may have a halo
        scaled = self.around_scale(lambda x: x * read_scale())

        def kernel(*blocks, mesh_axes):
            compute = self.around_kernel(lambda blocks: self.compute(blocks, mesh_axes))
            return compute([scaled(blocks[0]), *blocks[1:]])

        def forward(*blocks, mesh_axes):
            results = kernel(*blocks, mesh_axes=mesh_axes)
            pairs = zip(blocks, saved, strict=True)
            return results, ([x if times == 1 else x * times for x, times in pairs], results)

        def backward(residuals, cotangents, mesh_axes):
            blocks = [x / times for x, times in zip(residuals[0], saved, strict=True)]
            partials, pull_back = jax.vjp(functools.partial(kernel, mesh_axes=mesh_axes), *blocks)
            shares = self.shares(partials, residuals[1], mesh_axes)
            return pull_back([dy * share for dy, share in zip(cotangents, shares, strict=True)])

        op = sw.partitioned(rule)(kernel)
        if self.saved:
            op.defvjp(forward, backward, residuals=text(self.operands + self.results))
        return op

    def shares(self, partials, results, mesh_axes):
        """The derivative of each finished result by this device's."""
        for array, how, partial, result in zip(
            self.results, self.reductions, partials, results, strict=True
        ):
            lacked = sum(map(mesh_axes.get, self.of_kind("permutation", array)), ())
            shared = sum(map(mesh_axes.get, [*sum(array, ()), *self.of_kind("reduction")]), ())
            copies = lax.axis_size(tuple(set(lacked) - set(shared)))
            if how == "sum" or not self.of_kind("reduction", array):
                yield 1 / copies
            elif how == "logsumexp":
                yield jnp.exp(partial - result) / copies
            else:
                yield jnp.isclose(partial, result, rtol=1e-12, atol=0) / copies

    def compute(self, blocks, mesh_axes, xp=jnp):
        axes = {factor: mesh_axes.get(factor, ()) for factor in self.sizes}
        local = {f: n // lax.axis_size(axes[f]) for f, n in self.sizes.items()}
        names = ["".join(sum(array, ())) for array in self.operands]
        terms = []
        for block, factors, array, halo in zip(
            blocks, names, self.operands, self.halos, strict=True
        ):
            term = stencil(block * (block + 1), self.widths(array, halo))
            term = term.reshape([local[f] for f in factors])
            for dim, factor in enumerate(factors):
                if tile := self.tiles.get(factor):
                    term = xp.take(term, np.arange(local[factor]).reshape(-1, tile)[:, ::-1], dim)
                    term = term.reshape([local[f] for f in factors])
                if factor in self.weighted:
                    start = mesh_axes.offset(factor) if mesh_axes else 0
                    size = mesh_axes.size(factor) if mesh_axes else self.sizes[factor]
                    weights = 1 + (start + xp.arange(local[factor])) / size
                    term = term * weights.reshape(-1, *[1] * (len(factors) - dim - 1))
                if self.kinds[factor] == "need_replication":
                    term = xp.cumsum(term, dim)
                elif factor in self.rolled:
                    rest, last = xp.split(term, [local[factor] - 1], dim)
                    term = xp.concatenate([to_next_device(last, axes[factor]), rest], dim)
            terms.append(term)

        results = []
        for array, reduction, halo in zip(
            self.results, self.reductions, self.result_halos, strict=True
        ):
            reduced = self.of_kind("reduction", array) if reduction != "sum" else []
            kept = "".join([*reduced, *sum(array, ())])
            product = functools.partial(xp.einsum, f"{','.join(names)}->{kept}")
            missing = {f: how for f, how in self.sums.items() if f not in kept and axes[f]}
            result, moved = product(*terms), terms
            for ring in (f for f in missing if missing[f] == "ring"):
                for _ in range(lax.axis_size(axes[ring]) - 1):
                    pairs = zip(moved, names, strict=True)
                    move = functools.partial(to_next_device, axes=axes[ring], by=self.moves_by)
                    moved = [move(x) if ring in factors else x for x, factors in pairs]
                    result += product(*moved)
            for factor, how in missing.items():
                if how == "psum":
                    result = lax.psum(result, axes[factor])
                elif how == "all_gather":
                    result = lax.all_gather(result, axes[factor]).sum(0)
            shape = [math.prod(local[f] for f in dim) for dim in array]
            if reduced:
                result = reduce_first(result.reshape(-1, *shape), reduction, xp)
            results.append(spread(result.reshape(shape), self.widths(array, halo), xp))
        return results

    @property
    def may_be_refused(self):
        """The copy misses this holder, and the kernel may be traced after the scale has changed."""
        if self.holder in IN_PLACE and {self.around_scale, self.around_kernel} & set(RULES):
            return True
        is_late = bool(self.mesh.auto_axes) and not self.eager
        return self.holder in NOT_COPIED and (is_late or self.batch_axis is not UNMAPPED)


def reduce_first(x, reduction, xp):
    """Compares real parts only, so that the complex step works here too."""
    # The gradient of jnp.max tests x for equality with its maximum. Under jit, XLA may compute x
    # twice and round it differently, even on one device. So no extreme is differentiated.
    real = x.real if xp is np else lax.stop_gradient(x)
    if reduction == "logsumexp":
        largest = real.max(0)
        return largest + xp.log(xp.exp(x - largest).sum(0))
    is_extreme = xp.isclose(real, getattr(xp, reduction)(real, 0), rtol=1e-12, atol=0)
    return xp.where(is_extreme | xp.isnan(real), x, 0).sum(0)


def to_next_device(x, axes, by="ppermute"):
    if not axes:
        return x
    count = lax.axis_size(axes)
    if by == "ppermute":
        return lax.ppermute(x, axes, [(i, (i + 1) % count) for i in range(count)])
    if by == "all_gather":
        return lax.all_gather(x, axes)[lax.axis_index(axes) - 1]
    return lax.all_to_all(jnp.stack([x] * count), axes, 0, 0)[lax.axis_index(axes) - 1]


def pairs_that_may_share(case):
    """A ring's factor with any other that the rule allows, if the kernel never sums over that."""
    rings = [factor for factor, how in case.sums.items() if how == "ring"]
    summed = {f for array in case.results for f in case.of_kind("permutation", array)}
    for pair in itertools.product(rings, sorted(case.kinds.keys() - summed)):
        with contextlib.suppress(ValueError):
            replace(case, share_axes=[pair]).op(lambda: SCALE)
            yield pair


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
def halos(draw, array):
    widths = st.tuples(*[st.sampled_from([1, 0, 2, 5])] * 2).filter(any)
    alone = [dim[0] for dim in array if len(dim) == 1]
    return {factor: draw(widths) for factor in alone if draw(st.integers(0, 3)) == 3}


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
    options = ["reduction", "undeclared", "permutation", "need_replication"]
    kinds = {factor: draw(st.sampled_from(options)) for factor in factors}
    permuted = [factor for factor in factors if kinds[factor] == "permutation"]
    sums = {}
    for factor in permuted:
        may_ring = "ring" not in sums.values()  # nested rings take too long to compile
        sums[factor] = draw(st.sampled_from(["ring"] * may_ring + ["psum", "all_gather"]))
    in_all = [f for f in permuted if all(f in sum(array, ()) for array in results)]
    holder = draw(st.sampled_from(COPIED + NOT_COPIED))
    sizes = {factor: draw(st.sampled_from(SIZES)) for factor in factors}
    tiles = {factor: draw(st.sampled_from([None, None, 2, 3, 4])) for factor in factors}
    reductions = [draw(st.sampled_from(REDUCTIONS)) for _ in results]
    case = Case(
        mesh,
        sizes,
        kinds,
        operands,
        results,
        [],
        [],
        draw(st.sampled_from([UNMAPPED] * 4 + [None, "x"])),
        draw(st.booleans()),
        draw(st.integers(0, 9)) == 9,
        draw(st.booleans()),
        sums,
        [factor for factor in permuted if factor in in_all or draw(st.booleans())],
        holder,
        holder in COPIED and draw(st.booleans()),
        draw(st.sampled_from(WRAPPERS)),
        draw(st.sampled_from(WRAPPERS)),
        {factor: tile for factor, tile in tiles.items() if tile and sizes[factor] % tile == 0},
        draw(subsets(factors)),
        reductions,
        draw(st.sampled_from([None] * 4 + [1, 2])),
        [draw(halos(array)) for array in operands],
        [
            draw(halos(y)) if how == "sum" else {}
            for y, how in zip(results, reductions, strict=True)
        ],
        {factor: draw(st.sampled_from(BOUNDARIES)) for factor in factors},
        draw(st.sampled_from(["ppermute", "all_to_all", "all_gather"])),
        [],
        None if mesh.auto_axes else draw(st.sampled_from([None, mesh.axis_names[-1]])),
        # XLA aborts on some of its own reshards over axes of 2 and 3, with no custom op in sight.
        not mesh.explicit_axes and mesh_shape != (2, 3) and draw(st.booleans()),
    )
    case.share_axes = draw(subsets(list(pairs_that_may_share(case))))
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

    def compute(values):
        padded = case.with_halos(pad, [SCALE * values[0], *values[1:]], case.operands, case.halos)
        return case.with_halos(fold, case.compute(padded, {}, np), case.results, case.result_halos)

    slopes = []
    for index, direction in enumerate(directions):
        stepped = [*values[:index], values[index] + 1e-30j * direction, *values[index + 1 :]]
        slopes.append([result.imag * 1e30 for result in compute(stepped)])
    return compute(values), slopes


def results_and_gradients(case):
    read_scale, assign_scale = case.holder()
    plain = case.op(read_scale)

    def marked(spec, kind):
        used = (*sum(to_spec(spec, 0), ()), None, case.batch_axis)
        return spec if case.owed in used else P(*spec, **{kind: {case.owed}})

    def typed(x, spec):
        return jax.sharding.reshard(x, NamedSharding(case.mesh, spec))

    def prepared(x, spec):
        if case.flattened and x.size % case.mesh.size == 0 and not case.eager:
            flat = NamedSharding(case.mesh, P(case.mesh.axis_names))
            return lax.with_sharding_constraint(x.reshape(-1), flat).reshape(x.shape)
        return typed(x, marked(spec, "reduced")) if case.owed else x

    def op(*operands):
        owed = [None if spec is None else marked(spec, "unreduced") for spec in case.out_specs]
        results = plain(*map(prepared, operands, case.operand_specs), out_sharding=owed)
        pairs = zip(results, case.out_specs, strict=True)
        return [typed(y, spec) if case.owed and spec is not None else y for y, spec in pairs]

    def pulled_back(function):
        def run(operands, cotangents):
            assign_scale(jnp.sqrt(SCALE**2) if case.scale_is_array else SCALE)
            results, pull_back = jax.vjp(function, *operands)
            assign_scale(-1.0)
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


def examples(count):
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return lambda test: seed(SEED)(settings(max_examples=count, **options)(test))


def arrays_of(case, side, first_seed):
    batch = () if case.batch_axis is UNMAPPED else (case.mesh.shape.get(case.batch_axis, 2),)
    return [
        random(*batch, *case.shape(array), dtype=np.float64, seed=first_seed + index)
        for index, array in enumerate(side)
    ]


@contextlib.contextmanager
def placed(case):
    """The case's operands and cotangents, in its context. It swallows an allowed refusal."""
    batch = () if case.batch_axis is UNMAPPED else (case.batch_axis,)
    with jax.enable_x64(), jax.set_mesh(case.mesh) if case.in_context else contextlib.nullcontext():
        pairs = zip(arrays_of(case, case.operands, 0), case.operand_specs, strict=True)
        operands = [put(value, case.mesh, P(*batch, *spec)) for value, spec in pairs]
        cotangents = [put(c, case.mesh, P(*batch)) for c in arrays_of(case, case.results, 20)]
        try:
            yield operands, cotangents
        except ValueError as error:
            if not (case.may_be_refused and "has changed since the call" in str(error)):
                raise


def assert_matches_one_device(case, results, gradients):
    directions, cotangents = arrays_of(case, case.operands, 10), arrays_of(case, case.results, 20)
    expected, slopes = on_one_device(case, arrays_of(case, case.operands, 0), directions)
    assert_close(results, [e if case.eager else e[..., None] for e in expected], tolerance=1e-11)
    for gradient, direction, slope in zip(gradients, directions, slopes, strict=True):
        along = sum(np.vdot(s, c) for s, c in zip(slope, cotangents, strict=True))
        assert_close(np.vdot(np.asarray(gradient), direction), along, tolerance=1e-9)
    for result, spec in zip(results, case.out_specs, strict=True):
        if case.batch_axis is UNMAPPED and spec is not None:
            assert has_sharding(result, case.mesh, spec)


@examples(CASE_COUNT)
@given(cases())
def test_values_and_gradients_match_one_device(case):
    outcome = None
    with placed(case) as arguments:
        run = results_and_gradients(case)
        outcome = (run if case.eager else jax.jit(run))(*arguments)
    if outcome:
        assert_matches_one_device(case, *outcome)


@examples(CASE_COUNT // 3)
@given(cases().filter(lambda case: case.mesh.auto_axes))
def test_sw_jit_gives_the_values_of_the_callbacks_and_sends_no_more(case):
    case, outcome = replace(case, eager=False), None
    with placed(case) as arguments:
        ours, theirs = (jit(results_and_gradients(case)) for jit in (sw.jit, jax.jit))
        assert "CustomSPMDPartitioning" not in ours.lower(*arguments).as_text()
        outcome = ours(*arguments)
        assert_close(outcome, theirs(*arguments), tolerance=1e-11)
        assert traffic(ours, *arguments).bytes <= traffic(theirs, *arguments).bytes
    if outcome:
        assert_matches_one_device(case, *outcome)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:check never split the factor")
@examples(max(2, CASE_COUNT // 100))  # each compiles dozens of programs
@given(cases(), st.data())
def test_check_passes_a_right_gradient_and_names_a_wrong_one(case, data):
    assume(any(size % 2 == 0 for array in case.operands for size in case.shape(array)))
    op, mesh = case.op(lambda: SCALE), make_mesh(case.mesh.axis_types[0], x=2)
    values = [
        random(*case.shape(array), dtype=np.float64, seed=index)
        for index, array in enumerate(case.operands)
    ]
    wrong = data.draw(st.integers(0, len(values) - 1))

    def with_a_wrong_gradient(operands):
        doubled = 2 * operands[wrong] - lax.stop_gradient(operands[wrong])
        return op(*operands[:wrong], doubled, *operands[wrong + 1 :])

    with jax.enable_x64():
        sw.check(op, *values, mesh=mesh, grad=True)
        with pytest.raises(AssertionError, match=rf"with respect to operands\[{wrong}\] is wrong"):
            sw.check(
                with_a_wrong_gradient, values, mesh=mesh, grad=True, reference=lambda xs: op(*xs)
            )
