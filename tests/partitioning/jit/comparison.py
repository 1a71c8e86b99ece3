import jax

import shardwise as sw
from tests.helpers import assert_close, random, traffic

X, W = random(12, 24), random(24, 20)


def assert_like_the_callback_route(fn, *args, tolerance=1e-5, **options):
    """Returns the report of `sw.jit`, which needs no callback and sends no more than `jax.jit`."""
    ours, theirs = sw.jit(fn, **options), jax.jit(fn, **options)
    assert "CustomSPMDPartitioning" not in ours.lower(*args).as_text()
    assert_close(ours(*args), theirs(*args), tolerance)
    report = sw.explain(ours, *args)
    assert report.bytes <= traffic(theirs, *args).bytes
    return report
