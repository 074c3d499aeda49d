"""Running rules in a worker process, which is replaced when it crashes or hangs."""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from typing import IO, Any

from isoeval_conformance.results import FAILED, Result
from isoeval_conformance.rule import Rule

_START = (
    "import importlib, json, sys; path, module, *arguments = json.loads(sys.argv[1]); sys.path[:] = path; "
    "importlib.import_module(module).serve(*arguments)"
)


def command_for(module: str, *arguments: Any) -> list[str]:
    """Return the command that calls a module's ``serve`` in a new interpreter, with the current module search path."""
    return [sys.executable, "-c", _START, json.dumps([list(map(str, sys.path)), module, *arguments])]


class Isolated:
    """Runs one backend's rules, one at a time, each within ``timeout`` seconds."""

    def __init__(self, backend: str, device: str, nproc: int, timeout: float) -> None:
        self._arguments = [backend, device, nproc]
        self._timeout = timeout
        self._worker: _Worker | None = None

    def run(self, rule: Rule, parameter: str | None) -> Result:
        if rule.fresh:
            self.close()
        worker = self._worker = self._worker or _Worker(self._arguments)
        given, deadline = "starting the process", time.monotonic() + self._timeout + 60 * rule.by_name
        try:
            worker.send([rule.id, parameter])
            while message := worker.messages.get(timeout=max(deadline - time.monotonic(), 0)):
                if "result" in message:
                    return Result(**message["result"])
                given = message["input"]
            value = worker.describe_end()
        except queue.Empty:
            value = f"it hung: there was no answer in {self._timeout:g} s"
        except BaseException:
            self.close()
            raise
        self.close()
        expected = "the rule runs to its end"
        return Result(rule.id_for(parameter), rule.statement, FAILED, None, given, value, expected, rule.call)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None


class _Worker:
    def __init__(self, arguments: list[Any]) -> None:
        self.messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._scratch = tempfile.TemporaryDirectory(prefix="isoeval-conformance-", ignore_cleanup_errors=True)
        self._log = os.path.join(self._scratch.name, "log")
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                command_for("isoeval_conformance.worker", *arguments),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "TMPDIR": self._scratch.name},
                start_new_session=True,
            )
        threading.Thread(target=_relay, args=(self._process.stdout, self.messages), daemon=True).start()
        self.stop = weakref.finalize(self, _stop, self._process, self._scratch)

    def send(self, request: Any) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # The end of its answers reports it.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def describe_end(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code = self._process.returncode or 0
        how = f"signal {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"exit code {code}"
        with open(self._log, errors="replace") as log:
            text = log.read()
        fatal = text[text.rfind("Fatal Python error") :].splitlines()[:6] if "Fatal Python error" in text else None
        lines = [line[:200] for line in fatal or text.splitlines()[-6:] if line.strip()]
        return "\n".join([f"it crashed the interpreter, with {how}", *lines])


def _relay(answers: IO[bytes], messages: queue.SimpleQueue[dict[str, Any] | None]) -> None:
    with answers:
        for line in answers:
            with suppress(ValueError):  # Printed before the worker took its standard output over.
                if isinstance(message := json.loads(line), dict) and message.keys() & {"input", "result"}:
                    messages.put(message)
    messages.put(None)


def _stop(process: subprocess.Popen[bytes], scratch: tempfile.TemporaryDirectory[str]) -> None:
    # The whole group, since a rule may have started loader workers. Ranks end when they see that it is gone.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
    process.wait()
    with suppress(BrokenPipeError):
        assert process.stdin is not None
        process.stdin.close()
    scratch.cleanup()
