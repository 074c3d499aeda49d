"""Changes to MLX as a whole, which last while any thread needs them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import mlx.core as mx


class Switch:
    """Calls ``turn_on`` for its first user, and after its last runs what that has pushed on the stack."""

    def __init__(self, turn_on: Callable[[ExitStack], None]) -> None:
        self._turn_on, self._undo, self._lock, self._users = turn_on, ExitStack(), threading.Lock(), 0

    @contextmanager
    def on(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._turn_on(self._undo)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


def is_compiler_on() -> bool:
    """Return whether ``mx.compile`` compiles. MLX does not tell, but a traced function gets other arrays."""
    given, seen = mx.array(0), []

    def probe(x: mx.array) -> mx.array:
        seen.append(x is given)
        return x

    mx.compile(probe)(given)
    return seen != [True]


def _disable_compiler(undo: ExitStack) -> None:
    if is_compiler_on():
        undo.callback(mx.enable_compile)
        mx.disable_compile()


NO_COMPILER = Switch(_disable_compiler)
