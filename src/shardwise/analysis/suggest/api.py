"""`suggest_rule`: finds a kernel's rule by experiment, on one device."""

import math
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np

from shardwise._compat import callback_errors_silenced
from shardwise._messages import shorten
from shardwise.analysis.check.dtypes import as_double, magnitudes
from shardwise.analysis.check.function_under_test import FunctionUnderTest, bind
from shardwise.analysis.suggest.experiment import Experiment
from shardwise.analysis.suggest.factor import Dimension, Factor, by_index, dimensions
from shardwise.analysis.suggest.kernel import Kernel
from shardwise.analysis.suggest.naming import Naming
from shardwise.analysis.suggest.samples import draw_samples
from shardwise.analysis.suggest.search import Search, jointly_true
from shardwise.partitioning.rule.rule import Rule

_MOST_ELEMENTS = 2**22
_JITTER_MARGIN = 8


def suggest_rule(kernel: Callable[..., object], *args: object) -> Rule:
    """Finds a rule for `partitioned` by experiment, from one example, on one device.

    It cuts the operands, runs the kernel on the blocks, and sees how their results join. So the
    kernel may be an FFI call, a Pallas kernel or a callback. It finds dimensions that pass through,
    reductions, tiles, and compound factors such as grouped heads. A dimension that it cannot show
    to split stays whole. The rule's `repr` can be pasted, with `Rule` imported from `shardwise`.

    **The rule is evidence, not proof.** Read it against your kernel, and then run `check` on the
    op. Each split has held on unequal blocks, for the example and for random values. Those were
    also scaled up and down, and given repeats, zeros, NaN, infinity, negative integers and the
    constants in the kernel's trace. It has also held with the dimension some 2,000 to 32,000 long,
    or less if the kernel refuses that, or it would take over 16 million elements.

    It has not tried anything longer, other sizes of the whole dimensions, other static arguments,
    or gradients. Nor has it tried a branch that only some other value takes, such as a sentinel
    inside a callback. It does not look for halos or permutation factors, and leaves such
    dimensions whole.

    The kernel runs hundreds of times or more, with each `while_loop` cut off after 40,000 steps. It
    never runs on shapes that its tracing refuses. Native code might turn a NaN into an index, so it
    gets one only in operands in which the results are affine. It must itself refuse any other
    shapes and values that it cannot handle, such as an index of -100, or it may crash the process.

    Args:
        kernel: Any function for one device that can be jitted. It may return a pytree.
        *args: An example, as for `check`. Arrays, also inside pytrees and of random keys, are the
            operands. Everything else, Python's and NumPy's scalars included, is passed as it is,
            so make that static in `partitioned`. For a scalar operand, pass `jnp.array(value)`.
            Use small sizes that all differ, with two tiles or more in each dimension, and integers
            that span their range. Operands and results may have 4,194,304 elements in all.

    Raises:
        ValueError: If the kernel is not deterministic, if one of its results is never finite, or if
            the example is too large, or too small for any split.

    Warns:
        UserWarning: If some dimensions split, but another has size 1 or is shorter than its tile.

    Example:
        >>> def mlp(x, up, down):
        ...     return jax.nn.gelu(x @ up) @ down
        >>> sw.suggest_rule(mlp, jnp.ones((8, 6)), jnp.ones((6, 12)), jnp.ones((12, 10)))
        Rule('a b, b c, c d -> a d', reduction_factors=('c',), need_replication_factors=('b',))
    """
    function = bind(kernel, args, caller="suggest_rule")
    with (
        jax.set_mesh(None),
        jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"),
        # The samples leave the kernel's domain on purpose.
        callback_errors_silenced(),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        experiment = _set_up(function)
        search = Search(experiment, _jitter(experiment))
        sizes = dimensions(by_index([x.shape for x in function.types]))
        factors = jointly_true(search.factors(list(sizes)), experiment)
        naming = Naming(experiment, factors, search.ties)

    units = naming.unit_dimensions if factors else [d for d in sizes if sizes[d] == 1]
    if text := " ".join(_too_small(function, units, search.large_tiles)):
        if not factors:
            raise ValueError(f"The example is too small to cut. {text}")
        warnings.warn(f"The rule keeps whole what is too small to cut. {text}", stacklevel=2)
    return naming.rule()


def _set_up(function: FunctionUnderTest) -> Experiment:
    shapes = [x.shape for x in function.types]
    if any(0 in shape for shape in shapes) or all(x.size == 1 for x in function.types):
        raise ValueError(
            f"The example is too small to cut: its arrays have the shapes {shorten(shapes)}. Pass "
            "NumPy or JAX arrays, with a size of 4 or more in each dimension that may be split."
        )
    try:
        kernel = Kernel(function)
        arrays = kernel.traced(by_index([x.shape for x in function.operands])).values()
        if (count := sum(map(math.prod, arrays))) <= _MOST_ELEMENTS:
            kernel(function.operands)
    except Exception as error:
        error.add_note(
            "This came from running the kernel on the whole example, under jit and with no "
            "mesh_axes. Code that JAX cannot trace needs jax.pure_callback around it."
        )
        raise
    if count > _MOST_ELEMENTS:
        raise ValueError(
            f"The example is too large: its operands and results have {count:,} elements, and the "
            f"limit is {_MOST_ELEMENTS:,}. Two tiles in each dimension are enough to find a rule."
        )
    rng = np.random.default_rng(0)
    return Experiment(kernel, draw_samples(kernel, rng), rng)


def _jitter(experiment: Experiment) -> list[float]:
    """How far each result may move from run to run, as a sum does when threads race."""
    base, again = experiment.base, Kernel(experiment.kernel.function)
    runs = [again(base.operands) for _ in range(4)]
    if not all(experiment.agrees(base, run) for run in runs):
        raise ValueError(
            f"{again.function.name} is not deterministic: two runs on the same operands gave "
            "different results. Pass any random key or state as an argument. If the kernel has "
            "tiles, check that it writes every element of its results for these shapes."
        )
    return [
        _JITTER_MARGIN * magnitudes(as_double(np.stack(others)) - as_double(first)).max(initial=0)
        for first, *others in zip(base.results, *runs, strict=True)
    ]


def _too_small(
    function: FunctionUnderTest, units: list[Dimension], large_tiles: list[Factor]
) -> Iterator[str]:
    cures = dict.fromkeys(units, "Make it 4 or more.")
    for factor in large_tiles:
        index, axis = min(d for d in factor.axes.items() if d[0] >= 0)
        tile = factor.tile * function.types[index].shape[axis] // factor.size
        cures[index, axis] = f"When it is longer, it splits in tiles of {tile}. Make it {2 * tile}."
    for (index, axis), cure in cures.items():
        size = function.types[index].shape[axis]
        yield f"Dimension {axis} of {function.operand_names[index]} has size {size}. {cure}"
