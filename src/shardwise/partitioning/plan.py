"""The planner: a pure function that gives each factor its mesh axes."""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from shardwise.partitioning import resharding
from shardwise.partitioning.signature import Array, Assignment, Signature
from shardwise.shardings.specs import (
    Axes,
    AxisSizes,
    OpenSpec,
    Spec,
    block_count,
    block_shape,
    dividing_prefix,
    only,
    to_partition_spec,
)

# The search starts from this many assignments at most, and improves on the best few of them. Where
# the first has already taken many plans to improve, the others would gain about 1% and triple that.
_MOST_SEEDS = 24
_SEEDS_IMPROVED = 3
_MANY_PLANS = 16

_Move = tuple[Array, Spec, Spec, Axes]  # an array, its source, its target and the axes summed over


@dataclass(frozen=True)
class Transfer:
    """One array's way to the kernel, or from it."""

    name: str
    source: Spec
    target: Spec
    summed: Axes
    local_shape: tuple[int, ...]  # as the kernel sees it
    steps: tuple[resharding.Step, ...]
    bytes: int

    @property
    def collectives(self) -> list[str]:
        return [step.kind for step in self.steps if step.kind != "slice"]

    def __str__(self) -> str:
        source, target = to_partition_spec(self.source), to_partition_spec(self.target)
        parts = [f"is summed over {', '.join(map(str, self.summed))}"] if self.summed else []
        if self.source != self.target:
            parts.append(f"goes from {source} to {target}")
        return f"{self.name} {' and '.join(parts) or f'stays {source}'}"


@dataclass(frozen=True, repr=False)
class Plan:
    """How an op will run. The bytes leave out what a kernel sends with its own collectives."""

    factor_axes: dict[str, Axes]
    operands: tuple[Transfer, ...]
    results: tuple[Transfer, ...]

    @property
    def bytes(self) -> int:
        return sum(transfer.bytes for transfer in self.operands + self.results)

    def __repr__(self) -> str:
        factors = (f"{f}: {' '.join(map(str, a)) or 'whole'}" for f, a in self.factor_axes.items())
        lines = [f"factors  {', '.join(factors)}"]
        for transfer in self.operands + self.results:
            lines.append(f"{transfer}\n  local shape {transfer.local_shape}")
            if transfer.collectives:
                lines[-1] += f", {' + '.join(transfer.collectives)}, {transfer.bytes:,} bytes"
        return "\n".join([*lines, f"{self.bytes:,} bytes a device"])


def result_specs(
    signature: Signature,
    axis_sizes: AxisSizes,
    arriving: Sequence[Spec],
    wishes: Sequence[OpenSpec | None],
) -> tuple[Spec, ...]:
    """Each result's sharding: the wish, and where that is open, the documented precedence.

    Operands are read from left to right. A factor gets the axes of the first operand that splits
    it, up to any axis that the result already uses.
    """
    offers = [
        offer
        for operand, spec in zip(signature.operands, arriving, strict=True)
        for offer in operand.assignment(spec, axis_sizes).items()
    ]

    def complete(result: Array, wish: OpenSpec) -> Spec:
        sizes = {
            name: size
            for dim, axes in zip(result.dims, wish, strict=True)
            for name, size in dim
            if axes is None and 0 not in result.shape  # JAX 0.10 cannot read a split, empty array
        }
        taken = {axis for axes in wish for axis in axes or ()}
        assignment: dict[str, Axes] = {}
        for name, axes in offers:
            if name in sizes and not assignment.get(name):
                free = axes[: next((i for i, axis in enumerate(axes) if axis in taken), None)]
                extended = assignment | {name: dividing_prefix(free, sizes[name], axis_sizes)}
                if result.has_contiguous_blocks(extended, axis_sizes):
                    assignment = extended
                    taken.update(assignment[name])
        return tuple(
            inherited if wished is None else wished
            for inherited, wished in zip(result.spec(assignment), wish, strict=True)
        )

    return tuple(
        complete(result, (None,) * len(result.dims) if wish is None else wish)
        for result, wish in zip(signature.results, wishes, strict=True)
    )


def make_plan(
    signature: Signature,
    axis_sizes: AxisSizes,
    arriving: Sequence[Spec],
    wanted: Sequence[Spec],
    unread: Collection[int] = (),
) -> Plan:
    """The best plan from the operands' shardings to the results', which divide them evenly.

    Operands that agree stay where they are, if sums alone then give the results. Failing that,
    the work is split at least as many ways as any one array is (leaving out summed factors), and
    among such plans the one that sends the fewest bytes wins. Operands in `unread` cost nothing to
    move, since the compiler drops the move.
    """
    search = _Search(signature, axis_sizes, arriving, wanted, unread)
    improved = []
    for seed in islice(search.by_cost(islice(search.seeds(), _MOST_SEEDS)), _SEEDS_IMPROVED):
        improved.append(search.improve(seed))
        if len(search.costs) > _MANY_PLANS:
            break
    return search.plan(min(improved, key=search.cost))


def is_allowed(signature: Signature, assignment: Assignment, axis_sizes: AxisSizes) -> bool:
    split = [(name, set(axes)) for name, axes in assignment.items() if axes]
    return (
        all(
            size % block_count(assignment[name], axis_sizes) == 0
            for name, size in signature.splittable
            if name in assignment
        )
        and all(
            axes.isdisjoint(other_axes) or {name, other} in signature.may_share_axes
            for (name, axes), (other, other_axes) in combinations(split, 2)
        )
        and all(
            array.has_contiguous_blocks(assignment, axis_sizes)
            for array in signature.operands + signature.results
        )
    )


class _Search:
    """Tries the axes that each factor already has in some array, then moves one axis at a time."""

    def __init__(
        self,
        signature: Signature,
        axis_sizes: AxisSizes,
        arriving: Sequence[Spec],
        wanted: Sequence[Spec],
        unread: Collection[int],
    ) -> None:
        self.signature, self.unread = signature, unread
        self.axis_sizes = {axis: size for axis, size in axis_sizes.items() if size > 1}
        self.arriving = [only(spec, self.axis_sizes) for spec in arriving]
        self.wanted = [only(spec, self.axis_sizes) for spec in wanted]
        placed = [
            (operand, self.arriving[index])
            for index, operand in enumerate(signature.operands)
            if index not in unread
        ] + list(zip(signature.results, self.wanted, strict=True))
        self.offers = [array.assignment(spec, self.axis_sizes) for array, spec in placed]
        used = {axis for _, spec in placed for axes in spec for axis in axes}
        self.axes_in_play = [axis for axis in self.axis_sizes if axis in used]
        summed = {
            name
            for result in signature.results
            for name in result.summed - signature.permuted - {f.name for f in result.factors}
        }
        independent = {factor.name for factor in signature.splittable} - summed
        self.least_split = max(
            block_count({axis for f in independent for axis in offer.get(f, ())}, self.axis_sizes)
            for offer in [{}, *self.offers]
        )
        self.costs: dict[tuple[Axes, ...], tuple[float, ...]] = {}

    def seeds(self, assignment: Assignment | None = None) -> Iterator[Assignment]:
        """Assignments that extend `assignment` with offered axes, the most split first."""
        assignment = assignment or {}
        if len(assignment) == len(self.signature.splittable):
            yield assignment
            return
        name = self.signature.splittable[len(assignment)].name
        offered = [offer.get(name, ()) for offer in self.offers]
        prefixes = dict.fromkeys(axes[:n] for axes in offered for n in range(len(axes) + 1))
        for axes in sorted(prefixes, key=len, reverse=True):
            extended = {**assignment, name: axes}
            if not axes or is_allowed(self.signature, extended, self.axis_sizes):
                yield from self.seeds(extended)

    def improve(self, assignment: Assignment) -> Assignment:
        while self.cost(assignment)[0]:
            best = next(self.by_cost([assignment, *self._neighbours(assignment)]))
            if best is assignment:
                break
            assignment = best
        return assignment

    def by_cost(self, candidates: Iterable[Assignment]) -> Iterator[Assignment]:
        """`sorted(candidates, key=self.cost)`, costing each only once it might come next."""
        queue = sorted((self._bound(c), index, False, c) for index, c in enumerate(candidates))
        while queue:
            _, index, is_costed, candidate = heapq.heappop(queue)
            if is_costed:
                yield candidate
            else:
                heapq.heappush(queue, (self.cost(candidate), index, True, candidate))

    def cost(self, assignment: Assignment) -> tuple[float, ...]:
        key = tuple(assignment.values())
        if key not in self.costs:
            plan = self.plan(assignment)
            operands = [t for i, t in enumerate(plan.operands) if i not in self.unread]
            transfers = [*operands, *plan.results]
            collectives = [kind for transfer in transfers for kind in transfer.collectives]
            summed = {axis for transfer in plan.results for axis in transfer.summed}
            sliced = {d.axis for t in operands for step in t.steps for d in step.digits}
            in_place = set(collectives) <= {"all-reduce", "reduce-scatter"} and not summed & sliced
            split = self._split(assignment)
            self.costs[key] = (
                not in_place,
                -min(split, self.least_split),
                sum(transfer.bytes for transfer in transfers),
                -split,
                len(collectives),
                sum(math.prod(transfer.local_shape) for transfer in transfers),
            )
        return self.costs[key]

    def plan(self, assignment: Assignment) -> Plan:
        def transfer(name: str, array: Array, source: Spec, target: Spec, summed: Axes) -> Transfer:
            steps = resharding.steps(array.shape, source, target, self.axis_sizes, summed)
            local_shape = block_shape(array.shape, array.spec(assignment), self.axis_sizes)
            sent = round(array.itemsize * sum(step.elements_sent for step in steps))
            return Transfer(name, source, target, summed, local_shape, steps, sent)

        arrays = self.signature.operands + self.signature.results
        names = (factor.name for array in arrays for factor in array.factors)
        operands, results = self._moves(assignment)
        return Plan(
            {name: () for name in names if name} | dict(assignment),
            tuple(transfer(f"operand {i}", *move) for i, move in enumerate(operands)),
            tuple(transfer(f"result {i}", *move) for i, move in enumerate(results)),
        )

    def _moves(self, assignment: Assignment) -> tuple[list[_Move], list[_Move]]:
        operands = zip(self.signature.operands, self.arriving, strict=True)
        results = zip(self.signature.results, self.wanted, strict=True)
        return (
            [(x, arriving, x.spec(assignment), ()) for x, arriving in operands],
            [(y, y.spec(assignment), wanted, y.summed_axes(assignment)) for y, wanted in results],
        )

    def _split(self, assignment: Assignment) -> int:
        return block_count({axis for axes in assignment.values() for axis in axes}, self.axis_sizes)

    def _bound(self, assignment: Assignment) -> tuple[float, ...]:
        """At most `cost`, and much quicker to find."""

        def fewest_bytes(array: Array, source: Spec, target: Spec, summed: Axes) -> int:
            sent = resharding.fewest_sent(array.shape, source, target, self.axis_sizes, summed)
            return array.itemsize * sent

        operands, results = self._moves(assignment)
        before = sum(fewest_bytes(*x) for i, x in enumerate(operands) if i not in self.unread)
        after = sum(fewest_bytes(*y) for y in results)
        return before > 0, -min(self._split(assignment), self.least_split), before + after

    def _neighbours(self, assignment: Assignment) -> Iterator[Assignment]:
        for axis in self.axes_in_play:
            without = {f: tuple(a for a in axes if a != axis) for f, axes in assignment.items()}
            # What a kernel sends is unknown, so a permuted factor gets no axis unasked.
            moves = [
                without | {name: (*axes, axis)}
                for name, axes in without.items()
                if name not in self.signature.permuted
            ]
            for move in [without, *moves]:
                if move != assignment and is_allowed(self.signature, move, self.axis_sizes):
                    yield move
