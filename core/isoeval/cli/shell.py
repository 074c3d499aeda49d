"""What every command shares: where output goes, how errors look, and the exit codes."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from isoeval.errors import IsoevalError, IsoevalWarning
from isoeval.text import printable, summary_of

DIFFERENT, FAILED, INTERRUPTED = 1, 2, 130

_CORE = Path(__file__).parent.parent


@contextmanager
def guarded(debug: bool) -> Iterator[None]:
    """Run a command's work. Whatever it prints goes to standard error, and any failure is exit 2."""
    try:
        with warnings.catch_warnings(), _stdout_to_stderr():
            _show_warnings_briefly()
            yield
    except KeyboardInterrupt:
        _say("Interrupted.")
        raise SystemExit(INTERRUPTED) from None
    except (
        Exception,
        SystemExit,
    ) as error:  # The user's sys.exit(0) or sys.exit(1) must not pass for a verdict.
        if debug:
            traceback.print_exception(error)
        elif foreign := _foreign_error(error):
            _print_foreign_frames(foreign)
        _say(f"Error: {error if isinstance(error, IsoevalError) else summary_of(error)}")
        raise SystemExit(FAILED) from None


def print_result(text: object) -> None:
    """Print to standard output, whatever its encoding, and stop quietly if the reader has gone."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(str(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def as_json(value: Any) -> str:
    """Return valid JSON, with NaN and the infinities as the strings that JavaScript's Number() reads."""
    return json.dumps(_plain(value), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    # At the level of the file descriptor too: frameworks print from C++, and loaders from their workers.
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _show_warnings_briefly() -> None:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, IsoevalWarning):
            _say(f"Warning: {message}")
        else:
            usual(message, category, *rest, **named)

    warnings.showwarning = show
    warnings.filterwarnings("default", category=IsoevalWarning)


def _say(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def _foreign_error(error: BaseException) -> BaseException | None:
    """Return the error that the user's code or a framework raised, if this is or wraps one."""
    cause = error.__cause__ if isinstance(error, IsoevalError) else error
    if isinstance(cause, IsoevalError):
        return _foreign_error(cause)
    return None if cause is not error and isinstance(cause, OSError) and not _passes_user_code(cause) else cause


def _passes_user_code(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(module.partition(".")[0] not in ("isoeval", *sys.stdlib_module_names) for module in modules)


def _print_foreign_frames(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    foreign = [
        f for f in shown.stack if not (Path(f.filename).is_relative_to(_CORE) or f.filename.endswith("contextlib.py"))
    ]
    if foreign or isinstance(error, SyntaxError):
        shown.stack[:] = foreign
    _say("".join(shown.format()).rstrip())
