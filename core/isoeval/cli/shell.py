"""What every command shares: where output goes, how errors look, and the exit codes."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, TextIO

from isoeval.base.errors import IsoevalError, IsoevalWarning, RankError, RunError
from isoeval.base.signals import was_terminated
from isoeval.base.text import printable, summary_of

DIFFERENT, FAILED, INTERRUPTED, TERMINATED = 1, 2, 130, 143

_CORE = Path(__file__).parent.parent


# Takes an error's text, whether it only passes on another rank's error, and the exit code.
Reporter = Callable[[str, bool, int], None]

_reporters: list[Reporter] = [lambda text, secondhand, code: say(text)]


def divert_errors(reporter: Reporter) -> None:
    """Replace the callback that reports this command's fatal error."""
    _reporters.append(reporter)


@contextmanager
def guarded(debug: bool, after_interrupt: Callable[[], str] = str) -> Iterator[None]:
    """Run a command's work. Whatever it prints goes to standard error, and any failure is exit 2."""
    try:
        with warnings.catch_warnings(), _stdout_to_stderr():
            _show_warnings_briefly()
            yield
    except BaseException as error:  # The user's sys.exit(0) or sys.exit(1) must not pass for a verdict.
        # A signal to the whole job also ends a loader's workers, and its error may then take the signal's place.
        if was_terminated() or isinstance(error, KeyboardInterrupt):
            code = TERMINATED if was_terminated() else INTERRUPTED
            _reporters[-1](f"Interrupted. {after_interrupt()}".strip(), False, code)
            raise SystemExit(code) from None
        fail(error, debug)


def fail(error: BaseException, debug: bool) -> NoReturn:
    """Report an error, and exit with 2."""
    trace = "".join(traceback.format_exception(error)) if debug else _foreign_frames(error)
    message = f"Error: {error if isinstance(error, IsoevalError) else summary_of(error)}"
    _reporters[-1](trace + message, isinstance(error, RankError), FAILED)
    raise SystemExit(FAILED) from None


def print_result(text: object) -> None:
    """Print to standard output, whatever its encoding, and ignore a broken pipe."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(str(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as cause:
        discard(sys.stdout)
        if not isinstance(cause, BrokenPipeError):
            raise RunError(
                f"Cannot write the result to standard output: {cause.strerror}. Check the free space."
            ) from None


def discard(stream: TextIO) -> None:
    """Redirect a failed stream to the null device. Else Python retries at exit, and changes the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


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
            say(f"Warning: {message}")
        else:
            usual(message, category, *rest, **named)

    warnings.showwarning = show
    warnings.filterwarnings("default", category=IsoevalWarning)


def say(message: str) -> None:
    """Print to standard error, if it can be written to."""
    try:
        print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def _foreign_error(error: BaseException) -> BaseException | None:
    """Return the error that the user's code or a framework raised, if this is or wraps one."""
    cause = error.__cause__ if isinstance(error, IsoevalError) else error
    if isinstance(cause, IsoevalError):
        return _foreign_error(cause)
    if isinstance(cause, OSError):
        return cause if _passes_user_code(cause) and not isinstance(error, RunError) else None
    return cause


def _passes_user_code(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        module.partition(".")[0] not in ("isoeval", "typer", "click", *sys.stdlib_module_names) for module in modules
    )


def _foreign_frames(outer: BaseException) -> str:
    error = None if isinstance(outer, RankError) else _foreign_error(outer)
    if error is None:
        return ""
    shown = traceback.TracebackException.from_exception(error)
    foreign = [
        f for f in shown.stack if not (Path(f.filename).is_relative_to(_CORE) or f.filename.endswith("contextlib.py"))
    ]
    if foreign or isinstance(error, SyntaxError):
        shown.stack[:] = foreign
    return "".join(shown.format())
