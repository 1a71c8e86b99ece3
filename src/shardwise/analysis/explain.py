"""`explain`: compiles a function and reports its collectives."""

from collections.abc import Callable
from typing import Any

from shardwise.analysis.collectives import collectives_in, measure
from shardwise.analysis.compilation import Compilation
from shardwise.analysis.hlo import Run
from shardwise.analysis.reasons import Reasons
from shardwise.analysis.report import Collective, Report


def explain(fn: Callable[..., Any], *args: Any) -> Report:
    """Lists the collectives that `fn(*args)` compiles to: their bytes, their lines and why.

    It is `jax.jit(fn).lower(*args).compile().as_text()`, read for you. It compiles `fn` and never
    runs it, so it also works at sizes that you have no memory for, and on simulated devices.

    A reason says whether the code wrote the collective or XLA inserted it. At a custom-partitioned
    op it says which operand or result went from which sharding to which. A custom call that runs
    at global shape behind an all-gather is pointed out. What cannot be told is marked as unknown,
    and no collective is left out for being unreadable.

    Bytes are those that one device sends, by the ring model: for g devices and a local buffer of
    n bytes, an all-gather sends n(g-1), a reduce-scatter or an all-to-all n(g-1)/g, an all-reduce
    2n(g-1)/g and a permute n. They are a model of traffic, not of time. Communication inside a
    kernel, such as a Pallas remote copy, is not seen. A function with custom-partitioned ops on
    Auto axes is compiled anew on each call, as is any function while the persistent cache is on.

    Args:
        fn: Any JAX function, plain or jitted. Jit it yourself to give it static arguments or
            `out_shardings`.
        *args: Its arguments: pytrees of arrays, or of `jax.ShapeDtypeStruct` with shardings.

    Returns:
        A `Report`, which prints as a table.

    Example:
        >>> mesh = jax.make_mesh((8,), ("x",))
        >>> x = jax.ShapeDtypeStruct((64, 32), "float32", sharding=NamedSharding(mesh, P("x")))
        >>> report = sw.explain(lambda x: x.sum(axis=0), x)
        >>> report.kinds, report.bytes
        (['all-reduce'], 224)
    """
    compilation = Compilation(fn, args)
    reasons = Reasons(compilation)
    collectives = []
    for kind, run in collectives_in(compilation.module):
        axes, size = measure(kind, run.instruction, compilation.n_devices, compilation.meshes)
        reason, source = reasons.of(kind, run)
        reason = "; ".join([reason, *_caveats(run, size)])
        count = None if run.in_open_loop else run.count
        collectives.append(Collective(kind, axes, size, count, source, reason, run.count))
    return Report(collectives)


def _caveats(run: Run, size: int | None) -> list[str]:
    arrays = len(run.instruction.operands)
    is_combined = arrays > 1 and run.instruction.opcode.startswith(
        ("all-reduce", "all-gather", "reduce-scatter")
    )
    caveats = {
        f"combined with {arrays - 1} more, which may come from other lines": is_combined,
        "in a loop whose length is known only at run time": run.in_open_loop,
        "sent only if its branch is taken": run.in_branch,
        "cannot tell its size": size is None,
    }
    return [caveat for caveat, applies in caveats.items() if applies]
