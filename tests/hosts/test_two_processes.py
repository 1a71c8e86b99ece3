import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.versions import ROOT


@pytest.mark.full
def test_the_primitives_and_their_gradients_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"

    def launch(rank):
        command = [sys.executable, "-m", "tests.hosts.worker", address, rank]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(2) as pool:
        workers = list(pool.map(launch, "01"))
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(w.stderr for w in workers)
    assert [worker.stdout.count("passed") for worker in workers] == [12, 12]
