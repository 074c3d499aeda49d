"""The conformance kit of the backend for servers. It needs the extra ``gguf``, and ``llama-server`` on the path."""

from __future__ import annotations

import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path

import httpx

from isoeval.plugin_api import Array

_STARTING_SECONDS = 60


class ServerKit:
    @contextmanager
    def language_model(self, weights: Mapping[str, Array], folder: Path) -> Iterator[str]:
        files = entry_points(group="isoeval.conformance")["llama_cpp"].load()()
        with files.language_model(weights, folder) as file, llama_server(file) as url:
            yield url


@contextmanager
def llama_server(file: str, *options: str, port: int = 0) -> Iterator[str]:
    """Serve a GGUF file on loopback, and yield its URL."""
    if not port:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(port), "--offline", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + _STARTING_SECONDS
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{' '.join(command)} did not start.")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False
