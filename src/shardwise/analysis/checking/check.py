"""`check`: runs a function under many shardings, and compares it with one device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from shardwise.analysis.checking.cases import Case, Space, choose, unsplit
from shardwise.analysis.checking.comparison import Expected
from shardwise.analysis.checking.subject import Subject
from shardwise.shardings.specs import prime_factors, to_partition_spec

Outcome = str | Exception | None  # a wrong value, a failure to run, or all is well


def check(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mesh | None = None,
    reference: Callable[..., Any] | None = None,
) -> None:
    """Runs `fn(*args)` under many shardings, and raises if any disagrees with one device.

    It is to partitioning what `jax.test_util.check_grads` is to derivatives. Use it on any op with
    a rule or a `partition` callback, since JAX trusts both and an eager call exercises neither.
    To check a gradient, pass `jax.grad(...)`.

    It compiles at most 64 shardings, the same ones on every run, and a few more to simplify one
    that fails. They split each dimension alone, dimensions that may belong together, operands in
    ways that disagree, and two dimensions at once. On Auto axes they also ask for split results,
    and split operands unevenly, with NaN and then other numbers in the padding. On Explicit axes
    it skips a sharding that JAX's types refuse. A pass is evidence, not proof: give it small
    arrays of random values, whose sizes all differ and mostly divide by the mesh's.

    Integers must match exactly. A float may be off by about 7e-5 of its size in float32, 5e-2 in
    bfloat16 and 4e-10 in float64, and by more where terms cancel.

    Args:
        fn: Any function that can be jitted. It may return a pytree.
        *args: Its arguments. Arrays, also inside pytrees, are split; their own shardings do not
            matter. Everything else is passed as it is.
        mesh: The mesh to split over. By default it is the one set with `jax.set_mesh`, or else an
            argument's. Failing both, `check` makes Auto meshes with axes "x" and "y": one of all
            the devices, and one of three, which splits most sizes unevenly. On a mesh of yours,
            padding is tested only in dimensions that the mesh does not divide.
        reference: Computes the right results from `args`. By default, `fn` on one device.

    Raises:
        AssertionError: With the simplest sharding found that gives a wrong value, or, if none
            does, the simplest under which `fn` fails to run.
        ValueError: If nothing could be tested, as on one device.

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
    subject = Subject(fn, args)
    meshes = _meshes(mesh, args)
    expected = _expected(subject, reference, meshes[0])
    spaces = {_space(subject, expected, mesh): mesh for mesh in meshes}
    main, *odd = spaces

    @functools.cache
    def outcome(case: Case) -> Outcome:
        try:
            runs = subject.run(case, spaces[case.space])
            return next(filter(None, map(expected.difference, runs)), None)
        except Exception as error:
            return error

    def is_wrong(case: Case) -> bool:
        return isinstance(outcome(case), str)

    def fails(case: Case) -> bool:
        error = outcome(case)
        return isinstance(error, Exception) and not _is_refusal(error, spaces[case.space])

    # A function that is tied to one mesh cannot run on the odd one, and is not wrong for that.
    cases = choose([main, *(space for space in odd if not fails(unsplit(space)))])
    for is_bad in (is_wrong, fails):
        if bad := next(filter(is_bad, cases), None):
            while simpler := next(filter(is_bad, bad.simpler()), None):
                bad = simpler
            found = outcome(bad)
            message = _message(subject, expected, bad, found)
            raise AssertionError(message) from (found if isinstance(found, Exception) else None)

    ran = [case for case in cases if outcome(case) is None]
    if not any(array < main.n_operands for case in ran for array, _ in case.splits):
        refusals = (error for error in map(outcome, cases) if isinstance(error, Exception))
        raise ValueError(
            f"check tested nothing: it could not split any array of shapes "
            f"{[x.shape for x in subject.operands]} over a mesh of {_sizes(main)}. Pass arrays "
            "whose sizes the mesh divides; or, if JAX's types refuse every split, an Auto mesh."
        ) from next(refusals, None)


def _meshes(mesh: Mesh | None, args: Sequence[Any]) -> list[Mesh]:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"check runs on devices, so it needs a jax.sharding.Mesh, but got {mesh}.")
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args))
    named: list[Any] = [mesh, jax.sharding.get_mesh()]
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


def _expected(subject: Subject, reference: Callable[..., Any] | None, mesh: Mesh) -> Expected:
    device = mesh.devices[(slice(1),) * mesh.devices.ndim]
    alone = Mesh(device, mesh.axis_names, axis_types=mesh.axis_types)
    compute: Any = functools.partial(subject.call, reference or subject.fn)
    compute = compute if reference else jax.jit(compute)
    try:
        with jax.set_mesh(None if reference else alone):
            program = None if reference else compute.lower(subject.operands).as_text()
            expected = Expected(
                lambda operands: compute(jax.device_put(operands, None)), subject.operands, program
            )
    except Exception as error:
        error.add_note(
            "This came from the run on one device, with which check compares the others. If the "
            "function cannot run on one device, pass reference=..., a function that can."
        )
        raise
    if not expected.is_informative:
        raise ValueError(
            "check has nothing to compare: on one device, no result holds a finite value. Pass "
            "arguments for which the function returns numbers."
        )
    return expected


def _space(subject: Subject, expected: Expected, mesh: Mesh) -> Space:
    is_auto = not mesh.explicit_axes
    arrays = subject.operands + (expected.results if is_auto else [])
    shapes = tuple(array.shape for array in arrays)
    return Space(shapes, len(subject.operands), tuple(mesh.shape.items()), allows_uneven=is_auto)


def _is_refusal(error: Exception, mesh: Mesh) -> bool:
    """On Explicit axes JAX rejects many shardings while tracing, which misleads nobody."""
    by_type = type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError")
    return bool(mesh.explicit_axes) and (by_type or "in_specs passed to shard_map" in str(error))


def _sizes(space: Space) -> str:
    return ", ".join(f"{name}={size}" for name, size in space.mesh)


def _message(subject: Subject, expected: Expected, case: Case, outcome: Outcome) -> str:
    names = subject.operand_names + expected.names
    arrays = subject.operands + expected.results
    rows = [
        (name, f"{array.dtype}{list(array.shape)}", to_partition_spec(spec))
        for index, (name, array, spec) in enumerate(zip(names, arrays, case.specs, strict=False))
        if index < len(subject.operands) or any(spec)
    ]
    widths = [max((len(str(row[column])) for row in rows), default=0) for column in (0, 1)]
    verb = "is wrong" if isinstance(outcome, str) else "fails"
    lines = [f"{subject.name} {verb} on a mesh of {_sizes(case.space)} with"]
    lines += [f"  {name:<{widths[0]}}  {type_:<{widths[1]}}  {spec}" for name, type_, spec in rows]
    lines.append(outcome if isinstance(outcome, str) else _last_words(outcome))
    if case.is_uneven:
        lines.append("The split is uneven, so blocks are padded. Padding may hold anything.")
    return "\n".join(lines)


def _last_words(error: Exception | None) -> str:
    """The error in one line. XLA wraps one from a callback in the callback's whole traceback."""
    lines = str(error).strip().splitlines() or [""]
    if "Traceback" not in lines[0]:
        return f"{type(error).__name__}: {lines[0]}"
    return next((line for line in lines[1:] if not line.startswith(" ")), lines[-1])
