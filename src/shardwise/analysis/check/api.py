"""`check`: runs a function under many shardings, and compares it with one device."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jax.sharding import Mesh

from shardwise.analysis.check.case_runner import CaseRunner, mesh_text
from shardwise.analysis.check.cases import Case, Setup, a_few, choose
from shardwise.analysis.check.dtypes import is_narrow
from shardwise.analysis.check.function_under_test import FunctionUnderTest, bind
from shardwise.analysis.check.inspection import (
    may_not_end,
    sizes_that_share_axes,
    tile_warnings,
    trace,
)
from shardwise.analysis.check.meshes import Meshes, choose_meshes
from shardwise.partitioning.tracing.op import attempt


def check(
    fn: Callable[..., object],
    *args: object,
    mesh: Mesh | None = None,
    reference: Callable[..., object] | None = None,
    grad: bool = False,
) -> None:
    """Runs `fn(*args)` under many shardings, and raises if any disagrees with one device.

    It is to partitioning what `jax.test_util.check_grads` is to derivatives. Use it on any op with
    a rule or a `partition` callback, since JAX trusts both and an eager call exercises neither.

    It compiles at most 64 shardings, six on each further mesh, and a few more to simplify one that
    fails. They are the same on every run. They split each dimension alone, dimensions that may
    belong together, operands in ways that disagree, and two dimensions at once. They also split
    different dimensions of two operands over one mesh axis, as a ring or `share_axes` does. On Auto
    axes they also ask for split results, and split operands unevenly, with NaN and then other
    numbers in the padding. On Explicit axes it skips a sharding that JAX's types refuse. A pass is
    evidence, not proof: give it small arrays of random values, whose sizes all differ and mostly
    divide by the mesh's.

    It then runs those shardings with the float operands scaled up, as zeros, and with one NaN. That
    finds a threshold, a constant that each device adds, and a guard against NaN. There it compares
    only finite floats and booleans, away from any tie or jump, and no gradient. A function with a
    `while_loop` gets only your values, since on others it might never end. Native code might turn a
    NaN into an index, so it gets one only in operands in which the results are affine.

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
            value or a gradient is wrong, and which. It names any halo, which may be too narrow,
            or else points to `suggest_rule`.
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
    function = bind(fn, args, reference)
    meshes = choose_meshes(mesh, args, [size for x in function.types for size in x.shape])
    if grad:
        gradient = function.with_gradients()
        function = replace(function, name=f"The value of {gradient.name}")
    runner, cases = _check(function, meshes)
    jaxpr = trace(function, cases[0])
    if not may_not_end(jaxpr):
        runner.raise_for_probes(cases)
    if grad:
        _check(gradient, meshes)
    for text in sorted(set(tile_warnings(jaxpr, [cases[0].setup.mesh, *meshes.uneven]))):
        warnings.warn(text, stacklevel=2)


def _check(function: FunctionUnderTest, meshes: Meshes) -> tuple[CaseRunner, list[Case]]:
    """Returns the runner with the tightest tolerance, and the cases that ran."""
    runner = CaseRunner(function, meshes.main[0])

    # A function that is tied to one mesh cannot run on another, and is not wrong for that.
    def usable(meshes: Sequence[Mesh]) -> list[Setup]:
        return [setup for setup in map(runner.setup, meshes) if not runner.failure(setup.case({}))]

    main, *larger = usable(meshes.main) or [runner.setup(meshes.main[0])]
    jaxpr = attempt(trace, function, main.case({}))  # the cases below report a failure
    shared = () if isinstance(jaxpr, Exception) else sizes_that_share_axes(jaxpr)
    cases = choose(main, *usable(meshes.uneven), shared=shared)
    further = [case for setup in usable(meshes.fitted) + larger for case in a_few(setup)]
    runner.raise_for_simplest(cases + further, runner.wrong_value)
    runner.raise_for_simplest(cases, runner.failure)

    ran = [case for case in cases + further if runner.outcome(case) is None]
    if not any(array < main.n_operands for case in ran for (array, _), _ in case.splits):
        refusals = (e for e in map(runner.outcome, cases) if isinstance(e, Exception))
        raise ValueError(
            f"check tested nothing: it could not split any array of shapes "
            f"{[x.shape for x in function.types]} over a mesh of {mesh_text(main)}. Pass arrays "
            "whose sizes the mesh divides; or, if JAX's types refuse every split, an Auto mesh."
        ) from next(refusals, None)

    for variant in _more_precise_variants(runner):
        precise = attempt(CaseRunner, variant, meshes.main[0], "highest")
        if isinstance(precise, CaseRunner) and precise.outcome(main.case({})) is None:
            precise.raise_for_simplest(ran, precise.wrong_value)
            return precise, [case for case in ran if precise.outcome(case) is None]
    return runner, ran


def _more_precise_variants(runner: CaseRunner) -> Iterator[FunctionUnderTest]:
    """Ways to run the cases again with a tighter tolerance, the best first.

    Float32 operands round less. A reference's program cannot be read, so against a reference every
    narrow dtype is taken to round, and against the function itself only those that do.
    """
    function, alone = runner.function, replace(runner.function, reference=None)
    if any(is_narrow(x.dtype) for x in function.operands):
        yield alone.widened()
        if function.reference:
            yield function.widened()
    arrays = function.operands + runner.expected.results
    if function.reference and any(is_narrow(x.dtype) for x in arrays):
        yield alone
