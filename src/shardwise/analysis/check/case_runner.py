"""Runs cases against one device, and reports the simplest that is wrong."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from shardwise.analysis.check.cases import Case, Setup
from shardwise.analysis.check.comparison import Arrays, Expected
from shardwise.analysis.check.compilation import CompiledCase
from shardwise.analysis.check.dtypes import as_double
from shardwise.analysis.check.function_under_test import FunctionUnderTest
from shardwise.analysis.check.inspection import advice, trace
from shardwise.analysis.check.probes import Probe, probes
from shardwise.partitioning.tracing.op import attempt
from shardwise.shardings.specs import to_partition_spec

Outcome = str | Exception | None  # what is wrong, why it failed to run, or None if it is right
T = TypeVar("T")

# JAX raises these refusals of a sharding on Explicit axes as plain built-in exceptions.
_REFUSALS = (
    "in_specs passed to shard_map",
    "inputs passed to vmap should be sharded the same",
    "trailing dims of extended dtypes should be replicated",  # the integers of a raw random key
)


class CaseRunner:
    """Compiles cases, each at most once, and compares their results with the expected ones.

    Args:
        mesh: Its first device computes the expected results.
        precision: That of matmuls, which accelerators compute in fewer bits by default.
    """

    def __init__(self, function: FunctionUnderTest, mesh: Mesh, precision: str | None = None):
        self.function = function
        self._precision = precision or jax.default_matmul_precision.value
        self.expected = self._on_one_device(mesh)
        self._compiled: dict[Case, CompiledCase] = {}
        self.outcome = functools.cache(functools.partial(attempt, self._difference))

    def setup(self, mesh: Mesh) -> Setup:
        shapes = [x.shape for x in self.function.types]
        results = [] if mesh.explicit_axes else [y.shape for y in self.expected.results]
        return Setup((*shapes, *results), len(shapes), mesh)

    def wrong_value(self, case: Case, probe: Probe | None = None) -> str | None:
        outcome = self.outcome(case, probe) if probe else self.outcome(case)
        return outcome if isinstance(outcome, str) else None

    def failure(self, case: Case) -> Exception | None:
        """The case's error, unless JAX's types refused the sharding. That is no fault of the op."""
        error = self.outcome(case)
        is_refusal = type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError")
        is_refusal |= any(text in str(error) for text in _REFUSALS)
        if isinstance(error, Exception) and not (is_refusal and case.setup.mesh.explicit_axes):
            return error
        return None

    def raise_for_simplest(self, cases: Sequence[Case], fault: Callable[[Case], Outcome]) -> None:
        if bad := next(filter(fault, cases), None):
            while simpler := next(filter(fault, bad.simpler()), None):
                bad = simpler
            outcome = fault(bad)
            cause = outcome if isinstance(outcome, Exception) else None
            raise AssertionError(self._message(bad, outcome)) from cause

    @np.errstate(all="ignore")
    def raise_for_probes(self, cases: Sequence[Case]) -> None:
        hlo = self._compiled[cases[0]].hlo
        for probe in probes(self.expected, self.function.operand_names, hlo):
            # A reference may part ways with the function before any split.
            if not (self.function.reference and self.outcome(cases[0], probe)):
                self.raise_for_simplest(cases, functools.partial(self.wrong_value, probe=probe))

    def _difference(self, case: Case, probe: Probe | None = None) -> str | None:
        if case not in self._compiled:
            with jax.default_matmul_precision(self._precision):
                self._compiled[case] = CompiledCase(self.function, case)
        compiled, expected = self._compiled[case], probe or self.expected
        differences = (
            expected.difference(y, compiled.hlo) for y in compiled.run(expected.operands)
        )
        return next(filter(None, differences), None)

    def _on_one_device(self, mesh: Mesh) -> Expected:
        function, reference = self.function, self.function.reference
        device = mesh.devices[(slice(1),) * mesh.devices.ndim]
        one_device = None if reference else Mesh(device, mesh.axis_names, mesh.axis_types)
        jitted = jax.jit(function.call)

        def run(fn: Callable[..., T], operands: Arrays) -> T:
            with jax.set_mesh(one_device), jax.default_matmul_precision(self._precision):
                return fn(jax.device_put(operands, None))

        try:
            program = None if reference else run(jitted.lower, function.operands).as_text()
            compute = functools.partial(run, reference or jitted)
            dtypes = [x.dtype for x in function.types]
            expected = Expected(compute, function.operands, program, dtypes)
        except Exception as error:
            error.add_note(
                "This came from the run on one device, with which check compares the others. If "
                "the function cannot run on one device, pass reference=..., a function that can."
            )
            raise
        if not any(np.isfinite(as_double(result)).any() for result in expected.results):
            raise ValueError(
                "check has nothing to compare: on one device, no result holds a finite value. Pass "
                "arguments for which the function returns numbers."
            )
        return expected

    def _message(self, case: Case, outcome: Outcome) -> str:
        function, is_wrong = self.function, isinstance(outcome, str)
        names = function.operand_names + self.expected.names
        results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in self.expected.results]
        arrays = zip(names, function.types + results, case.specs, strict=False)
        rows = [
            (name, f"{array.dtype}{list(array.shape)}", to_partition_spec(spec))
            for index, (name, array, spec) in enumerate(arrays)
            if index < len(function.operands) or any(spec)
        ]
        widths = [max((len(str(row[column])) for row in rows), default=0) for column in (0, 1)]
        verb = "is wrong" if is_wrong else "fails"
        lines = [f"{_subject(function, outcome)} {verb} on a mesh of {mesh_text(case.setup)} with"]
        lines += [f"  {name:<{widths[0]}}  {type_:<{widths[1]}}  {p}" for name, type_, p in rows]
        lines.append(str(outcome) if is_wrong else _error_summary(outcome))
        if case.padding:
            lines.append("The split is uneven, so blocks are padded. Padding may hold anything.")
        if function.is_widened:
            lines.append("The operands were widened to float32, since rounding had hidden this.")
        if is_wrong:
            lines += advice(trace(function, case), is_gradient=function.primal is not None)
        return "\n".join(lines)


def mesh_text(setup: Setup) -> str:
    return ", ".join(f"{name}={size}" for name, size in setup.mesh.shape.items())


def _subject(function: FunctionUnderTest, outcome: Outcome) -> str:
    """What a verdict says is wrong, given the difference found or the error raised."""
    if function.primal is None:
        return function.name
    if not isinstance(outcome, str):
        return f"The gradient of {function.name}"
    for name in function.operand_names:
        if outcome.startswith(f"grad({name})"):
            return f"The gradient of {function.name} with respect to {name}"
    return f"Under grad, the value of {function.name}"


def _error_summary(error: object) -> str:
    """The error in one line. XLA wraps one from a callback in the callback's whole traceback."""
    lines = str(error).strip().splitlines() or [""]
    if "Traceback" not in lines[0]:
        return f"{type(error).__name__}: {lines[0]}"
    return next((line for line in lines[1:] if not line.startswith(" ")), lines[-1])
