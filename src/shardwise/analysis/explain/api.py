"""`explain`: compiles a function and reports its collectives."""

from collections.abc import Callable

from shardwise.analysis.explain.collectives import collectives_in, measure
from shardwise.analysis.explain.compilation import Compilation
from shardwise.analysis.explain.hlo import Occurrence
from shardwise.analysis.explain.reasons import Reasons
from shardwise.analysis.report import Collective, Report


def explain(fn: Callable[..., object], *args: object) -> Report:
    """Lists the collectives that `fn(*args)` compiles to: their bytes, their lines and why.

    It is `jax.jit(fn).lower(*args).compile().as_text()`, read for you. It compiles `fn` and never
    runs it, so it also works at sizes that you have no memory for, and on simulated devices.

    A reason says whether the code wrote the collective or XLA inserted it. At a custom-partitioned
    op it says which operand or result went from which sharding to which. A custom call that runs
    at global shape behind an all-gather is pointed out. What cannot be told is marked as unknown,
    and no collective is left out for being unreadable.

    Bytes are those that one device sends, by the ring model: for g devices and a local buffer of
    n bytes, an all-gather sends n(g-1), a reduce-scatter or an all-to-all n(g-1)/g, an all-reduce
    2n(g-1)/g, and a permute, a send or a broadcast n. A ragged all-to-all, whose sizes are data,
    counts as an all-to-all of its whole buffer. They are a model of traffic, not of time. They
    count the program's own dtypes, although the CPU's compiler widens bfloat16 and 8-bit floats.
    Communication inside a kernel, such as a Pallas remote copy, is not seen.

    A function with such floats on a CPU, or with custom-partitioned ops on Auto axes, is compiled
    anew on each call, as is any function while the persistent cache is on. Several threads may
    call it, and they compile one at a time.

    Args:
        fn: Any JAX function, plain or under `jax.jit` or `sw.jit`. Jit it yourself to give it
            static arguments or `out_shardings`.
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
    for kind, occurrence in collectives_in(compilation.module):
        instruction, meshes = occurrence.instruction, compilation.meshes
        payload_bytes = compilation.payloads.get(instruction)
        axes, size = measure(kind, instruction, compilation.n_devices, meshes, payload_bytes)
        reason, source = reasons.of(kind, occurrence)
        reason = "; ".join([reason, *_caveats(occurrence, size)])
        count = None if occurrence.in_unknown_loop else occurrence.count
        collectives.append(Collective(kind, axes, size, count, source, reason, occurrence.count))
    return Report(collectives)


def _caveats(occurrence: Occurrence, size: int | None) -> list[str]:
    arrays = len(occurrence.instruction.operands)
    is_combined = arrays > 1 and occurrence.instruction.opcode.startswith(
        ("all-reduce", "all-gather", "reduce-scatter")
    )
    caveats = {
        f"combined with {arrays - 1} more, which may come from other lines": is_combined,
        "in a loop whose length is known only at run time": occurrence.in_unknown_loop,
        "sent only if its branch is taken": any(
            c.opcode == "conditional" for c in occurrence.callers
        ),
        "cannot tell its size": size is None,
    }
    return [caveat for caveat, applies in caveats.items() if applies]
