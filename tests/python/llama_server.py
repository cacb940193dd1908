"""llama.cpp's server, on a Unix socket."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

# By default llama.cpp rounds its key-value cache to f16.
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"]


def ask(address: str, path: str, request: Any = None) -> Any:
    """The JSON answer, or None while the server is not ready."""
    with socket.socket(socket.AF_UNIX) as channel:
        if channel.connect_ex(address) != 0:
            return None
        connection = http.client.HTTPConnection("localhost")
        connection.sock = channel
        connection.request("POST" if request else "GET", path, request and json.dumps(request))
        response = connection.getresponse()
        if request and response.status != 200:
            raise RuntimeError(response.read().decode())
        return json.load(response) if response.status == 200 else None


@contextmanager
def llama_server(programs: Path, *flags: str | Path) -> Iterator[Callable[[str, Any], Any]]:
    """Gives a function that posts a request to a route."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/llama.sock"
        command = [programs / "llama-server", *flags, *EXACT, "--parallel", "1", "--host", address]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                deadline = time.monotonic() + 120
                while ask(address, "/health") is None:
                    if server.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"{' '.join(map(str, command))} did not start")
                    time.sleep(0.05)
                yield partial(ask, address)
            finally:
                server.kill()
