"""How an op's results are sharded when nothing else says so."""

from collections.abc import Sequence

from shardwise.partitioning.planning.plan import useful_cuts
from shardwise.partitioning.rule.signature import Array, Signature
from shardwise.shardings.parts import cut, in_parts, on_whole_axes
from shardwise.shardings.specs import Axes, AxisSizes, OpenSpec, Spec, block_count, dividing_prefix


def result_specs(
    signature: Signature,
    axis_sizes: AxisSizes,
    in_specs: Sequence[Spec],
    requested: Sequence[OpenSpec | None],
) -> tuple[Spec, ...]:
    """Each result's spec: the `requested` one, completed from the operands where it is open.

    Operands are read from left to right. A factor gets the axes of the first operand that splits
    it, up to any axis that the result already uses. The factors of one dimension may get the parts
    of an axis.
    """
    sizes, parts = cut(axis_sizes, useful_cuts(signature, axis_sizes, in_specs))
    whole = _inherited(signature, axis_sizes, in_specs, requested)
    if len(sizes) == len(parts):
        return whole
    in_specs = [in_parts(spec, parts) for spec in in_specs]
    requested = [spec and in_parts(spec, parts) for spec in requested]
    joined = (on_whole_axes(s, parts) for s in _inherited(signature, sizes, in_specs, requested))
    pairs = zip(whole, joined, strict=True)
    return tuple(max(pair, key=lambda s: block_count(sum(s, ()), axis_sizes)) for pair in pairs)


def _inherited(
    signature: Signature,
    axis_sizes: AxisSizes,
    in_specs: Sequence[Spec],
    requested: Sequence[OpenSpec | None],
) -> tuple[Spec, ...]:
    offers = [
        offer
        for operand, spec in zip(signature.operands, in_specs, strict=True)
        for offer in operand.assignment(spec, axis_sizes).items()
    ]

    def complete(result: Array, request: OpenSpec) -> Spec:
        sizes = {
            name: size
            for dim, axes in zip(result.dims, request, strict=True)
            for name, size in dim
            if axes is None and 0 not in result.shape  # JAX 0.10 cannot read a split, empty array
        }
        taken = {axis for axes in request for axis in axes or ()}
        assignment: dict[str, Axes] = {}
        for name, axes in offers:
            if name in sizes and not assignment.get(name):
                free = axes[: next((i for i, axis in enumerate(axes) if axis in taken), None)]
                extended = assignment | {name: dividing_prefix(free, sizes[name], axis_sizes)}
                if result.has_contiguous_blocks(extended, axis_sizes):
                    assignment = extended
                    taken.update(assignment[name])
        return tuple(
            inherited if asked is None else asked
            for inherited, asked in zip(result.spec(assignment), request, strict=True)
        )

    return tuple(
        complete(result, (None,) * len(result.dims) if request is None else request)
        for result, request in zip(signature.results, requested, strict=True)
    )
