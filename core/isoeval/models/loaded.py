"""``LoadedModel``, the internals of a ``Model``: its callee, callbacks, dump and choice of mode."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from isoeval.base.errors import ModelError
from isoeval.models.callees import Args, Callee, Kwargs
from isoeval.models.choosing import Chooser, Decision, warn_of_eager
from isoeval.models.dumping import Dump
from isoeval.models.modes import call_in_evaluation_mode
from isoeval.tensors.leaves import copy_tensors

Callback = Callable[[dict[str, Any]], object]


class LoadedModel:
    """The internals of a ``Model``. Call the methods that run the model within ``callee.session()``.

    Attributes:
        recipe: The source and the options, from which ``load_model`` can load it again with other options.
    """

    def __init__(
        self,
        name: str,
        callee: Callee,
        mode: str = "eager",
        on_start: Callback | None = None,
        on_finish: Callback | None = None,
    ) -> None:
        self.name = name
        self.mode = mode
        self.dump: Dump | None = None
        self.recipe: tuple[Any, dict[str, Any]] = None, {}
        self._callee: Callee | None = callee
        self._on_start = on_start
        self._on_finish = on_finish
        self._chooser = None if mode == "eager" else _chooser_for(callee, mode)

    @property
    def callee(self) -> Callee:
        if self._callee is None:
            raise ModelError(f"The model {self.name!r} is closed. Load it again.")
        return self._callee

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return () if self._chooser is None else self._chooser.decisions

    def run(self, args: Args, kwargs: Kwargs, calls_left: float | None = None) -> Any:
        """Make one call, with prepared arguments. ``calls_left`` is how many more there will be, if that is known."""
        callee = self.callee
        if self._on_start is not None:
            self._on_start(callee.name_inputs(args, kwargs))
        dumped = {} if self.dump is None else copy_tensors(callee.name_inputs(args, kwargs))
        if self._chooser is None:
            result = call_in_evaluation_mode(callee.function, *args, **kwargs)
        else:
            result = call_in_evaluation_mode(self._chooser.run, args, kwargs, calls_left)
        if self.dump is not None:
            self.dump.add(dumped, callee.name_outputs(result))
        if self._on_finish is not None:
            self._on_finish(callee.name_outputs(result))
        return result

    def provenance(self) -> dict[str, Any]:
        """Return the model's part of a run's provenance."""
        callee = self.callee
        own = {"model": self.name, "backend": callee.backend.name, "device": callee.device, "mode": self.mode}
        return {**own, **callee.provenance()}

    def with_callee(self, callee: Callee) -> LoadedModel:
        """Return a model with the same callbacks and dump, which runs another form of the callee."""
        twin = copy.copy(self)
        twin._callee = callee
        return twin

    def clone(self) -> LoadedModel:
        twin = LoadedModel(self.name, self.callee.clone(), self.mode, self._on_start, self._on_finish)
        twin.recipe = self.recipe
        return twin

    def close(self) -> None:
        callee, self._callee, self.recipe = self._callee, None, (None, {})
        if self._chooser is not None:
            self._chooser.release()
        if self.dump is not None:
            self.dump.close()
        if callee is not None:
            callee.close()


def _chooser_for(callee: Callee, mode: str) -> Chooser | None:
    def synchronize() -> None:
        if "devices" in callee.backend.capabilities:
            callee.backend.devices.synchronize(callee.device)

    try:
        with callee.session():
            return Chooser(mode, callee.function, callee.compile(), synchronize)
    except ModelError as error:
        if mode != "auto" or error.__cause__ is None:
            raise
        warn_of_eager(f"it cannot be compiled. {error}")
        return None
