"""The range of JAX versions that the project is tested on."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_JAX, NEWEST_JAX = re.findall(
    r"^jax==([\d.]+)", (ROOT / "jax-versions.txt").read_text(), re.M
)
