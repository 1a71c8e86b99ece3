"""`%%python_older_jax`: runs a cell under a JAX that still has GSPMD, in a process of its own."""

import atexit
import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardwise import _compat

OLDER_JAX = "jax==0.11.2"
WORKER = Path(__file__).with_name("_worker.py")


class OlderJaxError(RuntimeError):
    """A cell failed in the second process, or that process could not start."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of our own frames, which would only hide the cell's.
        return [f"{type(self).__name__}: {self}"]


class OlderJax:
    """Runs cells one after another in `_worker.py`, in a namespace that outlives an abort."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._history: list[str] = []

    def magic(self, line: str, cell: str) -> None:
        """Runs the cell under a JAX that still has GSPMD.

        The cells of this magic share their variables with each other, and none with the notebook.
        `%%python_older_jax --aborts` marks a cell that must kill its process, and prints why it
        did. The next cell then gets a new process, in which the earlier ones are silently rerun.
        """
        from IPython.display import display

        if line.strip() not in ("", "--aborts"):
            raise OlderJaxError(f"The only option is --aborts, not {line.strip()!r}.")
        must_abort = bool(line.strip())
        if self._process is None or self._process.poll() is not None:
            self._start()
        reply = self._run(cell)
        if reply is None:
            message = abort_message(self.stop())
            if not must_abort:
                raise OlderJaxError(message)
            print(message)
            return
        for output in reply["outputs"]:
            if "data" in output:
                display(output["data"], raw=True)
            else:
                getattr(sys, output["stream"]).write(output["text"])
        if reply["error"] is not None:
            raise OlderJaxError(f"The cell failed.\n{reply['error']}")
        self._history.append(cell)
        if must_abort:
            raise OlderJaxError("The cell is marked --aborts, but it ran to its end.")

    def stop(self) -> str:
        """Ends the process, if there is one, and returns its log."""
        process, self._process = self._process, None
        if process is None:
            return ""
        with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, and waits
            process.terminate()
        with self._log:
            self._log.seek(0)
            return self._log.read()

    def _run(self, cell: str) -> dict[str, Any] | None:
        """The cell's `outputs`, and its traceback as `error`. None if the process died."""
        assert self._process and self._process.stdin and self._process.stdout
        try:
            print(json.dumps(cell), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline() or "null")
        except BrokenPipeError:
            return None
        except KeyboardInterrupt:
            self.stop()  # its late answer would be taken for the next cell's
            raise

    def _start(self) -> None:
        self.stop()
        # On a CPU, because the notebook's own process may hold the accelerator.
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        if _compat.HAS_GSPMD:
            commands = [[sys.executable]]
        else:
            environment.pop("PYTHONPATH", None)  # it may lead back to the newer JAX
            # uv's cache first: that is quicker, and needs no network after the first time.
            commands = [uv_command("--offline"), uv_command()]
        for command in commands:
            # XLA logs timestamps and addresses, so its log is read only when the process has died.
            self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
            self._process = subprocess.Popen(
                [*command, "-P", str(WORKER)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                text=True,
            )
            if self._run(""):  # an answer shows that it has started
                for earlier in self._history:
                    self._run(earlier)
                return
            log = self.stop()
        if _compat.HAS_GSPMD:
            raise OlderJaxError(f"A second Python process could not start:\n{log}")
        raise OlderJaxError(
            f"This cell needs {OLDER_JAX}, and uv could not provide it. The first run downloads "
            f"it, so check your network, or run the notebook where {OLDER_JAX} is installed. "
            f"uv said:\n{log}"
        )


def uv_command(*options: str) -> list[str]:
    if importlib.util.find_spec("uv") is not None:
        uv = [sys.executable, "-m", "uv"]
    elif path := shutil.which("uv"):
        uv = [path]
    else:
        raise OlderJaxError(
            f"This cell needs {OLDER_JAX}, which uv fetches into an environment of its own, but uv "
            "is not installed. Run `%pip install uv`, and then this cell again."
        )
    isolated = ["--no-project", "--isolated", "--python", sys.executable]
    return [*uv, "run", *options, *isolated, "--with", OLDER_JAX, "python"]


def abort_message(log: str) -> str:
    """The Python exception that XLA's failed check quotes. The rest of the log varies by run."""
    _, _, check = log.rpartition("Check failed: ")
    quoted = re.search(r"Traceback .*\n(?: .*\n)*(\S.*?)(?:\) )?$", check, re.MULTILINE)
    if "Check failed: " in log and quoted:
        return f"XLA aborted the process, after this exception:\n{quoted[1]}"
    return "\n".join(["The process died. Its log ends:", *log.splitlines()[-20:]])


def load_ipython_extension(shell: Any) -> None:
    """Makes `%load_ext shardwise.notebook` define the `%%python_older_jax` cell magic."""
    older_jax = OlderJax()
    atexit.register(older_jax.stop)
    # Highlighters treat a cell as Python only if its magic starts with "python".
    shell.register_magic_function(older_jax.magic, "cell", "python_older_jax")
