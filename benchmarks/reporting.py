"""Prints a benchmark's figures, and saves them for the book's Benchmarks page to include."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

FOLDER = Path(__file__).parent / "results"
MIB = 2**20


def peak_bytes(compiled):
    """What XLA allocates on one device: the operands, the results and the temporaries."""
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def save_table(name, rows, gpu=None, machine="machine"):
    """`rows` are dicts with the same keys. A key that starts with `_` is for plots only.

    `gpu` describes the GPU that they were measured on, whose machine is recorded apart. `machine`
    names the file that records any other machine.
    """
    headings = [key for key in rows[0] if not key.startswith("_")]
    lines = [headings, ["---"] * len(headings), *([row[key] for key in headings] for row in rows)]
    text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(name, text, sep="\n", flush=True)
    _write(f"{name}.md", text)
    if gpu:
        _write("machine-gpu.md", f"- **GPU:** {gpu}.\n{_machine()}")
    else:
        _write(f"{machine}.md", _machine())


def new_plot(panels, **options):
    """Panels one above another, so that their text can be read at a phone's width."""
    import matplotlib.pyplot as plt  # here, so that a benchmark with no plot needs only JAX

    from shardwise.notebook.plot_style import apply_plot_style

    apply_plot_style()
    size = (4.6, 0.4 + 2 * panels)
    return plt.subplots(panels, figsize=size, layout="constrained", **options)[1]


def save_plot(name):
    import matplotlib.pyplot as plt

    with plt.rc_context({"svg.hashsalt": name, "svg.fonttype": "none"}):
        plt.savefig(FOLDER / f"{name}.svg", metadata={"Date": None, "Creator": None})
    plt.close()


def _write(name, text):
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / name).write_text(text, encoding="utf-8")


def _machine():
    cpuinfo = Path("/proc/cpuinfo")
    described = cpuinfo.read_text() if cpuinfo.exists() else ""
    model = re.search(r"model name\s*: (.*)", described)
    vectors = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
    widest = next((name for flag, name in vectors.items() if flag in described), "unknown")
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    packages = {"jax": "JAX", "jaxdecomp": "jaxDecomp", "torch": "PyTorch"}
    versions = [f"{name} {installed[key]}" for key, name in packages.items() if key in installed]
    return (
        f"- **Hardware:** {model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"with {widest} as its widest vectors.\n"
        f"- **Software:** {platform.system()}, Python {platform.python_version()}, "
        f"{', '.join(versions)}.\n"
    )
