"""Runs cases against one device, and reports the simplest that is wrong."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from shardwise.analysis.check.cases import Case, ShapesOnMesh
from shardwise.analysis.check.comparison import Expected
from shardwise.analysis.check.function_under_test import (
    PADDING_VALUES,
    FunctionUnderTest,
    Run,
)
from shardwise.analysis.check.inspection import halo_advice
from shardwise.analysis.check.meshes import Meshes
from shardwise.analysis.check.precision import eps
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


class CaseRunner:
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
        self.outcome = functools.cache(functools.partial(result_or_error, self._difference))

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
            verdict = result_or_error(self._verdict, probe)
            if isinstance(verdict, Exception):  # the probe is outside the function's domain
                continue
            difference = functools.partial(result_or_error, self._on_probe, probe, verdict)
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
            advice = result_or_error(halo_advice, self.function, self.meshes[bad.setup])
            message += advice if isinstance(advice, str) else ""
        raise AssertionError(message) from (outcome if isinstance(outcome, Exception) else None)


def _simplest(cases: Sequence[Case], is_bad: Callable[[Case], bool]) -> Case | None:
    bad = next(filter(is_bad, cases), None)
    while bad and (simpler := next(filter(is_bad, bad.simpler()), None)):
        bad = simpler
    return bad


def result_or_error(fn: Callable[..., T], *args: object) -> T | Exception:
    try:
        return fn(*args)
    except Exception as error:  # `fn` runs the user's code, which may raise anything
        return error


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

    expected = result_or_error(run)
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


def mesh_text(setup: ShapesOnMesh) -> str:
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
    lines = [f"{function.subject(outcome)} {verb} on a mesh of {mesh_text(case.setup)} with"]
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
