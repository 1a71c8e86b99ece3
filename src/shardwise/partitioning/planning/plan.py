"""The planner: a pure function that gives each factor its mesh axes."""

import heapq
import math
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, islice

from shardwise.partitioning.planning import resharding
from shardwise.partitioning.planning.halos import Exchange, exchanges
from shardwise.partitioning.rule.signature import Array, Assignment, Signature
from shardwise.shardings.parts import cut_for, joined
from shardwise.shardings.specs import Axes, AxisSizes, Spec, block_count, only, to_partition_spec

# The search costs up to _MOST_SEEDS assignments, and improves the best _SEEDS_IMPROVED of them. It
# stops early after _MANY_PLANS plans: going on would save about 1% of the bytes in thrice the time.
_MOST_SEEDS = 24
_SEEDS_IMPROVED = 3
_MANY_PLANS = 16

_Move = tuple[Array, Spec, Spec, Axes]  # an array, its source, its target and the axes reduced over

# XLA can scatter only a sum. A log-sum-exp takes a maximum and then a sum.
_ALL_REDUCES = {"max": 1, "min": 1, "logsumexp": 2}


@dataclass(frozen=True)
class Transfer:
    """An operand's reshard and halo, or a result's halo, reduction and reshard."""

    name: str
    source: Spec
    target: Spec
    reduced: Axes
    reduction: str
    local_shape: tuple[int, ...]  # as the kernel sees it
    steps: tuple[resharding.ReshardStep, ...]
    bytes: int
    cause: str = ""
    exchanges: tuple[Exchange, ...] = ()
    mesh_axes: Axes = ()

    @property
    def collectives(self) -> list[str]:
        hops = ["permute" for exchange in self.exchanges for hop in exchange.hops if hop.is_sent]
        return [step.kind for step in self.steps if step.kind != "slice"] + hops

    def __str__(self) -> str:
        source, target, (reduced,) = (
            tuple(joined(axes, self.mesh_axes) for axes in spec)
            for spec in (self.source, self.target, (self.reduced,))
        )
        verb = "summed" if self.reduction == "sum" else f"reduced by {self.reduction}"
        parts = [f"is {verb} over {', '.join(map(str, reduced))}"] if reduced else []
        before, after = to_partition_spec(source), to_partition_spec(target)
        if source != target:
            parts.append(f"goes from {before} to {after}")
        return f"{self.name} {' and '.join(parts) or f'stays {before}'}{self.cause}"


@dataclass(frozen=True, repr=False)
class Plan:
    """How an op will run. The bytes leave out what a kernel sends with its own collectives."""

    factor_axes: dict[str, Axes]
    operands: tuple[Transfer, ...]
    results: tuple[Transfer, ...]
    backward: "Plan | None" = None  # from `op.plan`, for an op with `defvjp`

    @property
    def bytes(self) -> int:
        return sum(transfer.bytes for transfer in self.operands + self.results)

    def __repr__(self) -> str:
        factors = (f"{f}: {' '.join(map(str, a)) or 'whole'}" for f, a in self.factor_axes.items())
        lines = [f"factors  {', '.join(factors)}"]
        for transfer in self.operands + self.results:
            lines.append(textwrap.fill(str(transfer), 76, subsequent_indent="  "))
            if transfer.exchanges:
                lines.append(f"  halo of {', '.join(str(e.halo) for e in transfer.exchanges)}")
            lines.append(f"  local shape {transfer.local_shape}")
            if transfer.collectives:
                runs = [(kind, len(list(run))) for kind, run in groupby(transfer.collectives)]
                kinds = (f"{count} {kind}s" if count > 1 else kind for kind, count in runs)
                lines[-1] += f", {' + '.join(kinds)}, {transfer.bytes:,} bytes"
        lines.append(f"{self.bytes:,} bytes a device")
        if self.backward:
            lines += ["backward pass", textwrap.indent(repr(self.backward), "  ")]
        return "\n".join(lines)


def make_plan(
    signature: Signature,
    axis_sizes: AxisSizes,
    in_specs: Sequence[Spec],
    out_specs: Sequence[Spec],
    unread: Collection[int] = (),
    fixed: Assignment | None = None,
) -> Plan:
    """The best plan from the operands' shardings to the results', which divide them evenly.

    Operands that agree stay where they are, if sums alone then give the results. Failing that,
    the work is split at least as many ways as any one array is (leaving out reduced factors), and
    among such plans the one that sends the fewest bytes, halos included, wins. Operands in `unread`
    cost nothing to move, since the compiler drops the move. The factors in `fixed` get the axes
    that it gives them.
    """
    search = _Search(signature, axis_sizes, in_specs, out_specs, unread)
    if fixed is not None:
        return search.plan(next(search.by_cost(islice(search.seeds(fixed), _MOST_SEEDS))))
    improved = []
    for seed in islice(search.by_cost(islice(search.seeds(), _MOST_SEEDS)), _SEEDS_IMPROVED):
        improved.append(search.improve(seed))
        if len(search.costs) > _MANY_PLANS:
            break
    return search.plan(min(improved, key=search.cost))


def useful_cuts(
    signature: Signature, axis_sizes: AxisSizes, specs: Sequence[Spec]
) -> Iterator[int]:
    """Where a factor, or its count of tiles, can take only a part of one of its array's axes."""
    most_blocks = dict(signature.splittable)
    for array, spec in zip(signature.operands + signature.results, specs, strict=False):
        for dim, axes in zip(array.dims, spec, strict=True):
            before = 1
            for name, size in dim:
                yield from cut_for(before * most_blocks.get(name, 1), axes, axis_sizes)
                before *= size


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
        in_specs: Sequence[Spec],
        out_specs: Sequence[Spec],
        unread: Collection[int],
    ) -> None:
        self.signature, self.unread, self.tiles = signature, unread, dict(signature.tiles)
        self.axis_sizes = {axis: size for axis, size in axis_sizes.items() if size > 1}
        self.in_specs = [only(spec, self.axis_sizes) for spec in in_specs]
        self.out_specs = [only(spec, self.axis_sizes) for spec in out_specs]
        placed = [
            (operand, self.in_specs[index])
            for index, operand in enumerate(signature.operands)
            if index not in unread
        ] + list(zip(signature.results, self.out_specs, strict=True))
        self.offers = [array.assignment(spec, self.axis_sizes) for array, spec in placed]
        used = {axis for _, spec in placed for axes in spec for axis in axes}
        self.axes_in_play = [axis for axis in self.axis_sizes if axis in used]
        reduced = {
            name
            for result in signature.results
            for name in result.reduced - signature.permuted - {f.name for f in result.factors}
        }
        independent = {factor.name for factor in signature.splittable} - reduced
        self.least_split = max(
            block_count({axis for f in independent for axis in offer.get(f, ())}, self.axis_sizes)
            for offer in [{}, *self.offers]
        )
        self.costs: dict[tuple[Axes, ...], tuple[float, ...]] = {}

    def seeds(self, assignment: Assignment | None = None) -> Iterator[Assignment]:
        """Assignments that extend `assignment` with offered axes, the most split first."""
        assignment = assignment or {}
        name = next((f for f, _ in self.signature.splittable if f not in assignment), None)
        if name is None:
            yield assignment
            return
        offered = [offer.get(name, ()) for offer in self.offers]
        options = [axes[:n] for axes in offered for n in range(len(axes) + 1)]
        if name in self.tiles:  # the leading axes may not be those that leave the most blocks
            options += [
                c for axes in offered for n in range(len(axes)) for c in combinations(axes, n)
            ]
        for axes in sorted(dict.fromkeys(options), key=len, reverse=True):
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
            kinds = {step.kind for transfer in transfers for step in transfer.steps}
            reduced = {axis for transfer in plan.results for axis in transfer.reduced}
            sliced = {d.axis for t in operands for step in t.steps for d in step.digits}
            in_place = kinds <= {"slice", "all-reduce", "reduce-scatter"} and not reduced & sliced
            split = self._split(assignment)
            self.costs[key] = (
                not in_place,
                -min(split, self.least_split),
                sum(transfer.bytes for transfer in transfers),
                -split,
                sum(len(transfer.collectives) for transfer in transfers),
                sum(math.prod(transfer.local_shape) for transfer in transfers),
            )
        return self.costs[key]

    def plan(self, assignment: Assignment) -> Plan:
        def transfer(
            name: str, array: Array, source: Spec, target: Spec, reduced: Axes
        ) -> Transfer:
            shape, sizes, reduction = array.shape, self.axis_sizes, array.reduction
            if reduced and reduction != "sum":
                steps = resharding.steps(shape, source, source, sizes, reduced)
                steps *= _ALL_REDUCES[reduction]
                steps += resharding.steps(shape, source, target, sizes)
            else:
                steps = resharding.steps(shape, source, target, sizes, reduced)
            local_shape = array.kernel_shape(assignment, sizes)
            halos = exchanges(array, assignment, sizes)
            elements = [step.elements_sent for step in steps] + [e.elements_sent for e in halos]
            sent, name = round(array.dtype.itemsize * sum(elements)), array.name or name
            cause = self._tile_too_large(array, source, target) if self.tiles else ""
            route = name, source, target, reduced, reduction
            return Transfer(*route, local_shape, steps, sent, cause, halos, tuple(sizes))

        arrays = self.signature.operands + self.signature.results
        names = (factor.name for array in arrays for factor in array.factors)
        operands, results = self._moves(assignment)
        return Plan(
            {name: () for name in names if name} | dict(assignment),
            tuple(transfer(f"operand {i}", *move) for i, move in enumerate(operands)),
            tuple(transfer(f"result {i}", *move) for i, move in enumerate(results)),
        )

    def _tile_too_large(self, array: Array, *specs: Spec) -> str:
        """The words for a spec whose blocks of `array` would not hold whole tiles, if any."""
        most_blocks = dict(self.signature.splittable)
        for spec in specs:
            for name, axes in array.assignment(spec, self.axis_sizes).items():
                if name in self.tiles and most_blocks[name] % block_count(axes, self.axis_sizes):
                    return f", since a block of {name} must be a multiple of {self.tiles[name]}"
        return ""

    def _moves(self, assignment: Assignment) -> tuple[list[_Move], list[_Move]]:
        operands = zip(self.signature.operands, self.in_specs, strict=True)
        results = zip(self.signature.results, self.out_specs, strict=True)
        return (
            [(x, spec, x.spec(assignment), ()) for x, spec in operands],
            [(y, y.spec(assignment), spec, y.reduced_axes(assignment)) for y, spec in results],
        )

    def _split(self, assignment: Assignment) -> int:
        return block_count({axis for axes in assignment.values() for axis in axes}, self.axis_sizes)

    def _bound(self, assignment: Assignment) -> tuple[float, ...]:
        """At most `cost`, and much quicker to find."""

        def fewest_bytes(array: Array, source: Spec, target: Spec, reduced: Axes) -> int:
            sent = resharding.fewest_sent(array.shape, source, target, self.axis_sizes, reduced)
            return array.dtype.itemsize * sent

        operands, results = self._moves(assignment)
        before = sum(fewest_bytes(*x) for i, x in enumerate(operands) if i not in self.unread)
        after = sum(fewest_bytes(*y) for y in results)
        return before > 0, -min(self._split(assignment), self.least_split), before + after

    def _neighbours(self, assignment: Assignment) -> Iterator[Assignment]:
        for axis in self.axes_in_play:
            without = {f: tuple(a for a in axes if a != axis) for f, axes in assignment.items()}
            # The kernel's own bytes are unknown, so a permutation factor gains no axis here.
            moves = [
                without | {name: (*axes, axis)}
                for name, axes in without.items()
                if name not in self.signature.permuted
            ]
            for move in [without, *moves]:
                if move != assignment and is_allowed(self.signature, move, self.axis_sizes):
                    yield move
