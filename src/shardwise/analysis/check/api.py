"""`check`: runs a function under many shardings, and compares it with one device."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from shardwise.analysis.check.cases import Case, ShapesOnMesh, a_few, choose, unsplit
from shardwise.analysis.check.comparison import Expected
from shardwise.analysis.check.function_under_test import (
    PADDING_VALUES,
    FunctionUnderTest,
    GradientUnderTest,
    Run,
)
from shardwise.analysis.check.inspection import halo_advice, may_not_end, tile_warnings
from shardwise.analysis.check.meshes import Meshes, choose_meshes
from shardwise.analysis.check.precision import eps, is_narrow
from shardwise.analysis.check.probes import Probe, Verdict, may_drop_nan, probes
from shardwise.shardings.specs import to_partition_spec

Outcome = str | Exception | None  # what is wrong, why it failed to run, or None if it is right
Reference = Callable[..., Any] | None
T = TypeVar("T")

# JAX raises these refusals of a sharding on Explicit axes as plain built-in exceptions.
_REFUSALS = (
    "in_specs passed to shard_map",
    "inputs passed to vmap should be sharded the same",
    "trailing dims of extended dtypes should be replicated",  # the integers of a raw random key
)


def check(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mesh | None = None,
    reference: Callable[..., Any] | None = None,
    grad: bool = False,
) -> None:
    """Runs `fn(*args)` under many shardings, and raises if any disagrees with one device.

    It is to partitioning what `jax.test_util.check_grads` is to derivatives. Use it on any op with
    a rule or a `partition` callback, since JAX trusts both and an eager call exercises neither.

    It compiles at most 64 shardings, six on each further mesh, and a few more to simplify one that
    fails. They are the same on every run. They split each dimension alone, dimensions that may
    belong together, operands in ways that disagree, and two dimensions at once. They also split
    different dimensions of two operands over one mesh axis, as a ring does. On Auto axes they also
    ask for split results, and split operands unevenly, with NaN and then other numbers in the
    padding. On Explicit axes it skips a sharding that JAX's types refuse. A pass is evidence, not
    proof: give it small arrays of random values, whose sizes all differ and mostly divide by the
    mesh's.

    It then runs those shardings with the float operands scaled up, as zeros, and with one NaN. That
    finds a threshold, a constant that each device adds, and a guard against NaN. There it compares
    only finite floats and booleans, away from any tie or jump, and no gradient. A function with a
    `while_loop` gets only your values, since on others it might never end.

    It compiles with `jax.jit`. It uses `sw.jit` if `fn` calls a function under `sw.jit`, or has an
    op that needs it: any with a host callback, or a Shardwise op on a TPU. Your program needs
    `sw.jit` then too. For a hand-written op on a TPU, pass `sw.jit(op)` as `fn`.

    Integers must match exactly. A float may be off by about 7e-5 of its size in float32, 5e-2 in
    bfloat16 and 4e-10 in float64, and by more where terms cancel. A mask's large fill value does
    not loosen this for the other values. Since rounding in 16 or 8 bits can hide a fault, it tries
    the shardings a second time with such operands widened to float32, if `fn` takes them. A cast
    at the end is allowed one unit in the last place, unless devices communicate.

    Args:
        fn: Any function that can be jitted. It may return a pytree.
        *args: Its arguments. Arrays, also inside pytrees and of random keys, are split; their own
            shardings do not matter. Everything else is passed as it is.
        mesh: The mesh to split over. By default it is the one set with `jax.set_mesh`, or else an
            argument's. Failing both, `check` makes Auto meshes with axes "x" and "y": one of up to
            eight devices, one of all, and one of three, which splits most sizes unevenly. On a mesh
            of yours, padding is tested only in dimensions that the mesh does not divide. Unless
            you pass `mesh`, it adds meshes so that each dimension is split evenly at least three
            ways, where its size allows. Two devices cannot show a ring that turns the wrong way.
        reference: Computes the right results from `args`. By default, `fn` on one device.
        grad: Once the values pass, also compare the gradient of each float array in `args`, for
            random cotangents, and the results as `jax.vjp` computes them. A backward kernel that
            is wrong on one device too is found only against a `reference` in plain JAX. Avoid
            ties in a maximum or a minimum, where several gradients are right.

    Raises:
        AssertionError: With the simplest sharding found that gives a wrong value, or, if none
            does, the simplest under which `fn` fails to run. With `grad`, it says whether the
            value or a gradient is wrong, and which. It names any halo, which may be too narrow.
        ValueError: If nothing could be tested, as on one device.

    Warns:
        UserWarning: If an op's factor has too few tiles of its `multiple_of` to be split.

    Example:
        >>> @sw.partitioned("i j -> i j")  # false: a softmax needs whole rows
        ... def softmax(x):
        ...     return jax.nn.softmax(x, axis=1)
        >>> sw.check(softmax, np.random.default_rng(0).normal(size=(8, 16)))
        Traceback (most recent call last):
        AssertionError: softmax is wrong on a mesh of x=2, y=4 with
          x  float32[8, 16]  P(None, 'x')
        ...
    """
    function = FunctionUnderTest(fn, args)
    meshes = choose_meshes(mesh, args, [size for x in function.types for size in x.shape])
    if grad:
        gradient = GradientUnderTest(fn, args)
        function.name = f"The value of {gradient.function_name}"
    comparison, cases = _check(function, reference, meshes)
    # These two trace `fn` on unsplit operands, which a `shard_map` in `fn` may refuse.
    main = comparison.meshes[cases[0].setup]
    if _result_or_error(may_not_end, function, main) is False:
        comparison.raise_for_probes(cases)
    if grad:
        _check(gradient, reference, meshes)
    texts = _result_or_error(tile_warnings, function, [main, *meshes.uneven])
    if not isinstance(texts, Exception):
        for text in texts:
            warnings.warn(text, stacklevel=2)


def _check(
    function: FunctionUnderTest, reference: Reference, meshes: Meshes
) -> tuple["_Comparison", list[Case]]:
    """Returns the most precise comparison that could be made, and the cases that ran."""
    comparison = _Comparison(function, reference, meshes)

    # A function that is tied to one mesh cannot run on another, and is not wrong for that.
    def usable(meshes: Sequence[Mesh]) -> list[ShapesOnMesh]:
        return [s for s in map(comparison.setup, meshes) if not comparison.fails(unsplit(s))]

    main, *larger = usable(meshes.main) or [comparison.setup(meshes.main[0])]
    cases = choose([main, *usable(meshes.uneven)])
    further = [case for setup in usable(meshes.fitted) + larger for case in a_few(setup)]
    comparison.raise_for_simplest(cases + further, comparison.is_wrong)
    comparison.raise_for_simplest(cases, comparison.fails)

    ran = [case for case in cases + further if comparison.outcome(case) is None]
    if not any(array < main.n_operands for case in ran for array, _ in case.splits):
        refusals = (e for e in map(comparison.outcome, cases) if isinstance(e, Exception))
        raise ValueError(
            f"check tested nothing: it could not split any array of shapes "
            f"{[x.shape for x in function.types]} over a mesh of {_mesh_text(main)}. Pass arrays "
            "whose sizes the mesh divides; or, if JAX's types refuse every split, an Auto mesh."
        ) from next(refusals, None)

    for variant in _more_precise_variants(comparison, reference):
        precise = _result_or_error(_Comparison, *variant, meshes, "highest")
        if isinstance(precise, _Comparison) and precise.outcome(unsplit(main)) is None:
            precise.raise_for_simplest(ran, precise.is_wrong)
            return precise, [case for case in ran if precise.outcome(case) is None]
    return comparison, ran


class _Comparison:
    """Compiles cases, each at most once, and compares their results with the expected ones.

    `precision` is that of matmuls, which accelerators compute in fewer bits by default.
    """

    def __init__(
        self,
        function: FunctionUnderTest,
        reference: Reference,
        meshes: Meshes,
        precision: str | None = None,
    ):
        self.function, self._has_reference = function, reference is not None
        self._precision = precision or jax.default_matmul_precision.value
        self.expected = _expected(function, reference, meshes.main[0], self._precision)
        self.meshes = {self.setup(mesh): mesh for mesh in itertools.chain(*meshes)}
        self._compiled = functools.cache(self._compile)
        self.outcome = functools.cache(functools.partial(_result_or_error, self._difference))

    def setup(self, mesh: Mesh) -> ShapesOnMesh:
        is_auto = not mesh.explicit_axes
        shapes = tuple(x.shape for x in self.function.types)
        shapes += tuple(x.shape for x in self.expected.results if is_auto)
        return ShapesOnMesh(shapes, len(self.function.types), tuple(mesh.shape.items()), is_auto)

    def is_wrong(self, case: Case) -> bool:
        return isinstance(self.outcome(case), str)

    def fails(self, case: Case) -> bool:
        error = self.outcome(case)
        return isinstance(error, Exception) and not _is_refusal(error, self.meshes[case.setup])

    def raise_for_simplest(self, cases: Sequence[Case], is_bad: Callable[[Case], bool]) -> None:
        if bad := _simplest(cases, is_bad):
            self._raise(bad, self.outcome(bad))

    @np.errstate(all="ignore")
    def raise_for_probes(self, cases: Sequence[Case]) -> None:
        for probe in probes(self.function.operands):
            verdict = _result_or_error(self._verdict, probe)
            if isinstance(verdict, Exception):  # the probe is outside the function's domain
                continue
            difference = functools.partial(_result_or_error, self._on_probe, probe, verdict)
            if self._has_reference and difference(cases[0]):  # they part ways before any split
                continue
            if bad := _simplest(cases, lambda case: isinstance(difference(case), str)):  # noqa: B023
                which = "The float operands were"
                if probe.nan_in is not None:
                    which = f"{self.function.operand_names[probe.nan_in]} was"
                self._raise(bad, f"{difference(bad)}\n{which} {probe.description} to show this.")

    def _compile(self, case: Case) -> tuple[Run, str]:
        with jax.default_matmul_precision(self._precision):
            return self.function.compile(case, self.meshes[case.setup])

    def _difference(self, case: Case) -> str | None:
        run, hlo = self._compiled(case)
        paddings = PADDING_VALUES if case.is_uneven else PADDING_VALUES[:1]
        runs = (run(self.function.operands, values) for values in paddings)
        return next(filter(None, (self.expected.difference(each, hlo) for each in runs)), None)

    def _verdict(self, probe: Probe) -> Verdict:
        dtypes = [x.dtype for x in self.function.types] + [y.dtype for y in self.expected.results]
        relative = max(map(eps, dtypes)) ** 0.6
        return Verdict(probe, self.function.operands, self.expected.results_for, relative)

    def _on_probe(self, probe: Probe, verdict: Verdict, case: Case) -> str | None:
        run, hlo = self._compiled(case)
        found = verdict.difference(self.expected.names, run(probe.operands, PADDING_VALUES[0]))
        return None if found and probe.nan_in is not None and may_drop_nan(hlo) else found

    def _raise(self, bad: Case, outcome: Outcome) -> NoReturn:
        message = _message(self.function, self.expected, bad, outcome)
        if isinstance(outcome, str):
            advice = _result_or_error(halo_advice, self.function, self.meshes[bad.setup])
            message += advice if isinstance(advice, str) else ""
        raise AssertionError(message) from (outcome if isinstance(outcome, Exception) else None)


def _simplest(cases: Sequence[Case], is_bad: Callable[[Case], bool]) -> Case | None:
    bad = next(filter(is_bad, cases), None)
    while bad and (simpler := next(filter(is_bad, bad.simpler()), None)):
        bad = simpler
    return bad


def _result_or_error(fn: Callable[..., T], *args: object) -> T | Exception:
    try:
        return fn(*args)
    except Exception as error:  # `fn` runs the user's code, which may raise anything
        return error


def _more_precise_variants(
    comparison: _Comparison, reference: Reference
) -> Iterator[tuple[FunctionUnderTest, Reference]]:
    """Ways to run the cases again with a tighter tolerance, the best first.

    Float32 operands round less. A reference's program cannot be read, so against a reference every
    narrow dtype is taken to round, and against the function itself only those that do.
    """
    function, results = comparison.function, comparison.expected.results
    if function.has_narrow_operand:
        yield function.widened(), None
        if reference:
            yield function.widened(), reference
    if reference and (function.has_narrow_operand or any(is_narrow(x.dtype) for x in results)):
        yield function, None


def _expected(
    function: FunctionUnderTest, reference: Reference, mesh: Mesh, precision: str | None
) -> Expected:
    device = mesh.devices[(slice(1),) * mesh.devices.ndim]
    one_device = None if reference else Mesh(device, mesh.axis_names, axis_types=mesh.axis_types)
    call = functools.partial(function.call, reference or function.fn)
    jitted = jax.jit(call)

    def on_one_device(fn: Callable[..., T], operands: Sequence[np.ndarray]) -> T:
        with jax.set_mesh(one_device), jax.default_matmul_precision(precision):
            return fn(jax.device_put(operands, None))

    def run() -> Expected:
        program = None if reference else on_one_device(jitted.lower, function.operands).as_text()
        compute = functools.partial(on_one_device, call if reference else jitted)
        dtypes = [x.dtype for x in function.types]
        return Expected(compute, function.operands, program, dtypes, function.result_name)

    expected = _result_or_error(run)
    if isinstance(expected, Exception):
        expected.add_note(
            "This came from the run on one device, with which check compares the others. If the "
            "function cannot run on one device, pass reference=..., a function that can."
        )
        raise expected
    if not expected.is_informative:
        raise ValueError(
            "check has nothing to compare: on one device, no result holds a finite value. Pass "
            "arguments for which the function returns numbers."
        )
    return expected


def _is_refusal(error: Exception, mesh: Mesh) -> bool:
    """On Explicit axes JAX rejects many shardings while tracing. That is no fault of the op."""
    by_type = type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError")
    return bool(mesh.explicit_axes) and (by_type or any(text in str(error) for text in _REFUSALS))


def _mesh_text(setup: ShapesOnMesh) -> str:
    return ", ".join(f"{name}={size}" for name, size in setup.mesh)


def _message(function: FunctionUnderTest, expected: Expected, case: Case, outcome: Outcome) -> str:
    names = function.operand_names + expected.names
    arrays = function.types + [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in expected.results]
    rows = [
        (name, f"{array.dtype}{list(array.shape)}", to_partition_spec(spec))
        for index, (name, array, spec) in enumerate(zip(names, arrays, case.specs, strict=False))
        if index < len(function.operands) or any(spec)
    ]
    widths = [max((len(str(row[column])) for row in rows), default=0) for column in (0, 1)]
    verb = "is wrong" if isinstance(outcome, str) else "fails"
    lines = [f"{function.subject(outcome)} {verb} on a mesh of {_mesh_text(case.setup)} with"]
    lines += [f"  {name:<{widths[0]}}  {type_:<{widths[1]}}  {spec}" for name, type_, spec in rows]
    lines.append(outcome if isinstance(outcome, str) else _error_summary(outcome))
    if case.is_uneven:
        lines.append("The split is uneven, so blocks are padded. Padding may hold anything.")
    if function.is_widened:
        lines.append("The operands were widened to float32, since rounding had hidden this.")
    return "\n".join(lines)


def _error_summary(error: Exception | None) -> str:
    """The error in one line. XLA wraps one from a callback in the callback's whole traceback."""
    lines = str(error).strip().splitlines() or [""]
    if "Traceback" not in lines[0]:
        return f"{type(error).__name__}: {lines[0]}"
    return next((line for line in lines[1:] if not line.startswith(" ")), lines[-1])
