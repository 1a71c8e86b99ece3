"""`sw.paged_attention` beside copying each sequence's pages out and calling JAX's attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import shardwise as sw
from benchmarks.reporting import MIB, peak_bytes, save_table
from benchmarks.timing import interleaved

SEQUENCES, TOKENS, PAGE_SIZE = 16, 2048, 16


def gather_then_attend(q, k_pages, v_pages, lengths, page_indices):
    def gather(pages):
        return jnp.moveaxis(pages[:, page_indices], 0, 3).reshape(
            len(q), -1, len(pages), q.shape[2]
        )

    k, v = gather(k_pages), gather(v_pages)
    return jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=lengths)[:, 0]


def compare(heads, kv_heads, dim, ragged):
    rng = np.random.default_rng(0)
    pages = SEQUENCES * TOKENS // PAGE_SIZE
    q = rng.standard_normal((SEQUENCES, heads, dim), np.float32)
    k, v = rng.standard_normal((2, kv_heads, pages, PAGE_SIZE, dim), np.float32)
    lengths = rng.integers(1 if ragged else TOKENS, TOKENS + 1, SEQUENCES, np.int32)
    table = rng.permutation(pages).reshape(SEQUENCES, -1).astype(np.int32)
    step = jax.device_put((q, k, v, lengths, table))

    ours, theirs = (
        jax.jit(f).lower(*step).compile() for f in (sw.paged_attention, gather_then_attend)
    )
    np.testing.assert_allclose(ours(*step), theirs(*step), atol=1e-5)
    runs = {"ours": functools.partial(ours, *step), "theirs": functools.partial(theirs, *step)}
    seconds = interleaved(runs, 15)
    cache_read = 2 * 4 * kv_heads * dim * int(lengths.sum())
    return {
        "heads": heads,
        "key heads": kv_heads,
        "head size": dim,
        "lengths": "ragged" if ragged else "full",
        "time (ms)": round(1e3 * seconds["ours"], 1),
        "× JAX": round(seconds["theirs"] / seconds["ours"], 1),
        "cache read (GB/s)": round(cache_read / seconds["ours"] / 1e9, 1),
        "memory (MiB)": round(peak_bytes(ours) / MIB),
        "JAX's (MiB)": round(peak_bytes(theirs) / MIB),
    }


def main():
    jax.config.update("jax_platforms", "cpu")

    cases = [(8, 8, 64, False), (8, 2, 64, False), (32, 8, 128, False), (32, 8, 128, True)]
    cases.append((32, 1, 128, False))
    save_table("paged-attention", [compare(*case) for case in cases])


if __name__ == "__main__":
    main()
