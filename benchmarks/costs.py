"""The bytes, arithmetic and memory of each job in `jobs.py`, over those of its `shard_map`."""

import jax

from benchmarks.jobs import AIM, JOBS
from benchmarks.reporting import MIB, save_table


def ratio(ours, peers):
    """In bold if it misses the aim. Where the peer needs nothing, it is our own figure."""
    if not peers:
        return f"**{in_mib(ours)} MiB**" if ours else "none"
    return f"**{ours / peers:.2f}**" if ours > AIM * peers else f"{ours / peers:.2f}"


def in_mib(size):
    return f"{size / MIB:,.0f}" if size >= 10 * MIB else f"{size / MIB:.2g}"


def compare(job, direction):
    ours, peer = job.costs(direction)
    return {
        "job": job.title,
        "pass": direction,
        "bytes": ratio(ours.bytes, peer.bytes),
        "arithmetic": ratio(ours.flops, peer.flops),
        "memory": ratio(ours.memory, peer.memory),
        "peer sends (MiB)": in_mib(peer.bytes),
        "peer's memory (MiB)": in_mib(peer.memory),
    }


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    rows = [compare(job, direction) for job in JOBS for direction in job.passes]
    save_table("costs", rows, machine="machine-costs")


if __name__ == "__main__":
    main()
