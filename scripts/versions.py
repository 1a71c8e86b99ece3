"""The versions of JAX that the chapters run on, and the package's own."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_JAX, BOOK_JAX = re.findall(r"^jax==([\d.]+)", (ROOT / "jax-versions.txt").read_text(), re.M)
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
WHEEL = f"shardwise-{VERSION}-py3-none-any.whl"
