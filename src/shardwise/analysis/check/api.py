"""`check`: runs a function under many shardings, and compares it with one device."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from shardwise.analysis.check.cases import Case, ShapesOnMesh, choose, unsplit
from shardwise.analysis.check.comparison import Expected
from shardwise.analysis.check.function_under_test import FunctionUnderTest, GradientUnderTest
from shardwise.analysis.check.precision import is_narrow
from shardwise.analysis.check.rule_advice import halo_advice, tile_warnings
from shardwise.shardings.specs import prime_factors, to_partition_spec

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

    It compiles at most 64 shardings, the same ones on every run, and a few more to simplify one
    that fails. They split each dimension alone, dimensions that may belong together, operands in
    ways that disagree, and two dimensions at once. They also split different dimensions of two
    operands over one mesh axis: a ring must then pass on blocks of an operand, since partial sums
    belong to other rows on the next device. On Auto axes they also ask for split results, and
    split operands unevenly, with NaN and then other numbers in the padding. On Explicit axes it
    skips a sharding that JAX's types refuse. A pass is evidence, not proof: give it small arrays
    of random values, whose sizes all differ and mostly divide by the mesh's.

    It compiles with `jax.jit`. It uses `sw.jit` if `fn` calls a function under `sw.jit`, or has a
    Shardwise op that `jax.jit` cannot partition over Auto axes, as on a TPU or with a host
    callback. For a hand-written op on a TPU or with a host callback, pass `sw.jit(op)` as `fn`.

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
            argument's. Failing both, `check` makes Auto meshes with axes "x" and "y": one of all
            the devices, and one of three, which splits most sizes unevenly. On a mesh of yours,
            padding is tested only in dimensions that the mesh does not divide.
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
    meshes = _meshes(mesh, args)
    if grad:
        gradient = GradientUnderTest(fn, args)
        function.name = f"The value of {gradient.function_name}"
    _check(function, reference, meshes)
    if grad:
        _check(gradient, reference, meshes)
    # `tile_warnings` traces `fn` on unsplit operands, which a `shard_map` in `fn` may refuse.
    texts = _result_or_error(tile_warnings, function, meshes)
    if not isinstance(texts, Exception):
        for text in texts:
            warnings.warn(text, stacklevel=2)


def _check(function: FunctionUnderTest, reference: Reference, meshes: Sequence[Mesh]) -> None:
    comparison = _Comparison(function, reference, meshes)
    main, *others = comparison.meshes
    # A function that is tied to one mesh cannot run on another, and is not wrong for that.
    cases = choose([main, *(setup for setup in others if not comparison.fails(unsplit(setup)))])
    comparison.raise_for_simplest(cases, comparison.is_wrong)
    comparison.raise_for_simplest(cases, comparison.fails)

    ran = [case for case in cases if comparison.outcome(case) is None]
    if not any(array < main.n_operands for case in ran for array, _ in case.splits):
        refusals = (e for e in map(comparison.outcome, cases) if isinstance(e, Exception))
        raise ValueError(
            f"check tested nothing: it could not split any array of shapes "
            f"{[x.shape for x in function.types]} over a mesh of {_mesh_text(main)}. Pass arrays "
            "whose sizes the mesh divides; or, if JAX's types refuse every split, an Auto mesh."
        ) from next(refusals, None)

    with jax.default_matmul_precision("highest"):  # or accelerators multiply in fewer bits
        for variant in _more_precise_variants(comparison, reference):
            precise = _result_or_error(_Comparison, *variant, meshes)
            if isinstance(precise, _Comparison) and precise.outcome(unsplit(main)) is None:
                precise.raise_for_simplest(ran, precise.is_wrong)
                return


class _Comparison:
    """Runs cases, each at most once, and compares their results with the expected ones."""

    def __init__(self, function: FunctionUnderTest, reference: Reference, meshes: Sequence[Mesh]):
        self.function = function
        self.expected = _expected(function, reference, meshes[0])
        self.meshes = {_shapes_on_mesh(function, self.expected, mesh): mesh for mesh in meshes}
        self.outcome = functools.cache(functools.partial(_result_or_error, self._difference))

    def _difference(self, case: Case) -> str | None:
        runs = self.function.run(case, self.meshes[case.setup])
        return next(filter(None, itertools.starmap(self.expected.difference, runs)), None)

    def is_wrong(self, case: Case) -> bool:
        return isinstance(self.outcome(case), str)

    def fails(self, case: Case) -> bool:
        error = self.outcome(case)
        return isinstance(error, Exception) and not _is_refusal(error, self.meshes[case.setup])

    def raise_for_simplest(self, cases: Sequence[Case], is_bad: Callable[[Case], bool]) -> None:
        if bad := next(filter(is_bad, cases), None):
            while simpler := next(filter(is_bad, bad.simpler()), None):
                bad = simpler
            outcome = self.outcome(bad)
            message = _message(self.function, self.expected, bad, outcome)
            if isinstance(outcome, str):
                advice = _result_or_error(halo_advice, self.function, self.meshes[bad.setup])
                message += advice if isinstance(advice, str) else ""
            raise AssertionError(message) from (outcome if isinstance(outcome, Exception) else None)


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


def _meshes(mesh: Mesh | None, args: Sequence[object]) -> list[Mesh]:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"check runs on devices, so it needs a jax.sharding.Mesh, but got {mesh}.")
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args))
    named: list[Mesh | AbstractMesh | None] = [mesh, jax.sharding.get_mesh()]
    named += [s.mesh for s in shardings if isinstance(s, NamedSharding)]
    chosen = next((m for m in named if isinstance(m, Mesh) and not m.empty), None)
    devices = jax.local_devices()
    if (len(devices) if chosen is None else chosen.size) == 1:
        raise ValueError(
            "check needs a mesh of several devices: on one, nothing is split and every op passes. "
            "To simulate them, call jax.config.update('jax_num_cpu_devices', 8) before JAX's "
            "first computation, and pass a mesh of jax.devices('cpu')."
        )
    if chosen is not None:
        return [chosen]
    factors = prime_factors(len(devices))
    shapes = [(factors[0] if len(factors) > 1 else 1, len(devices))]
    shapes += [(1, 3)] if len(devices) > 3 else []
    return [
        Mesh(np.reshape(devices[:n], (rows, -1)), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
        for rows, n in shapes
    ]


def _expected(function: FunctionUnderTest, reference: Reference, mesh: Mesh) -> Expected:
    device = mesh.devices[(slice(1),) * mesh.devices.ndim]
    one_device = Mesh(device, mesh.axis_names, axis_types=mesh.axis_types)
    call = functools.partial(function.call, reference or function.fn)
    jitted = jax.jit(call)

    def compute(operands: Sequence[np.ndarray]) -> object:
        return (call if reference else jitted)(jax.device_put(operands, None))

    def run() -> Expected:
        with jax.set_mesh(None if reference else one_device):
            program = None if reference else jitted.lower(function.operands).as_text()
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


def _shapes_on_mesh(function: FunctionUnderTest, expected: Expected, mesh: Mesh) -> ShapesOnMesh:
    is_auto = not mesh.explicit_axes
    shapes = tuple(x.shape for x in function.types)
    shapes += tuple(x.shape for x in expected.results if is_auto)
    return ShapesOnMesh(
        shapes, len(function.operands), tuple(mesh.shape.items()), allows_uneven=is_auto
    )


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
