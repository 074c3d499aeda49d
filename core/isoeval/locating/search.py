"""The search for the cause of a verdict, on the batch where the two models differ most."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from isoeval.base.closeness import default_tolerance, is_low
from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.comparison.batches import error_of
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import ROLES
from isoeval.comparison.verdict import blind_spot
from isoeval.evaluation.rerunning import quietly
from isoeval.locating.compiled import smallest_miscompiled
from isoeval.locating.effects import Case, Findings
from isoeval.locating.layers import LayerSearch
from isoeval.locating.operations import Side, search_graphs
from isoeval.locating.overflow import overflowing_layer
from isoeval.locating.sharded import search_sharded
from isoeval.locating.verdict import Verdict
from isoeval.models.compression import compressed_alike
from isoeval.models.deployed import FileCallee
from isoeval.models.live import LiveCallee
from isoeval.models.precision import in_float32
from isoeval.recording.errors import layer_tolerance
from isoeval.recording.sides import Running
from isoeval.recording.watching import Taking, arguments_for
from isoeval.reports.comparison import field_lines
from isoeval.weights.names import Names, outer_paths

_NOT_EAGER = "it is right when it runs layer by layer, so the fault is in its compiled code or in a fast path"
_NOT_FOUND = "no layer is beyond the tolerance, so the errors add up, or the fault is in what the model returns"
_OVERFLOW = "float16 ends at 65,504. Keep it in float32, or use bfloat16"
_NOT_IN_FILE = (
    "no operation is beyond the tolerance, so the errors add up, or an engine's optimisations change the result. "
    "Where it has levels, load_model(file, optimization=0) would show that"
)


class Search(NamedTuple):
    """Two sides, the one whose inputs the batches are made for, the user's ``pairs=``, and the verdict to explain."""

    sides: Sequence[Side]
    source: Taking
    names: Names
    verdict: Verdict

    @property
    def modules(self) -> list[LiveCallee]:
        return [side.module for side in self.sides if side.module is not None]

    def run(self, case: Case) -> Findings:
        """Return the findings on a batch. If the verdict is a failure, there is at least one."""
        result = self.verdict.comparison
        try:
            found = self._look(case)
        except ModelError as error:  # A file that fails on this batch says at which node.
            if result.passed:
                raise
            return Findings([]).with_cause("", str(error), *_failing_outputs(result))
        if found.passed and not result.passed and case.rule.mask is not None:  # The fault may be behind the mask.
            unmasked = self._look(dataclasses.replace(case, rule=case.rule._replace(mask=None)))
            found = found if unmasked.passed else unmasked
        if result.problems and not (self.verdict.has_raised and not found.passed):
            return found.with_cause("", *result.problems)
        if found.passed and not result.passed:
            return found.with_cause(
                "", *_failing_outputs(result), _NOT_FOUND if len(self.modules) == 2 else _NOT_IN_FILE
            )
        return found

    def _look(self, case: Case) -> Findings:
        result, precision = self.verdict.comparison, case.criteria.precision or "float32"
        if self.sides[1].module is not None and (lockstep := self.sides[1].module.lockstep) is not None:
            return search_sharded(self.sides, self.names, case, result, lockstep)
        if len(self.modules) < 2:
            return self._look_in_graphs(case, precision)
        note = blind_spot(precision)
        if result.float32 is not None:
            exact = _in_float32(case, result.float32)
            found = LayerSearch(in_float32(self.modules), self.names, exact).findings()
            if found.passed and not result.float32.passed:
                found = self._miscompiled(found, exact, widened=True) or found
            if not found.passed or result.passed or not result.float32.passed:
                return found.with_note(
                    f"the layers were compared in float32, since {precision} would hide small faults"
                )
            note = f"the two are the same function in float32, so the fault is in a path for {precision}"
            if (overflow := self._overflow(found, case)) is not None:
                return overflow.with_note(note)
        if not is_low(precision):
            return self._look_as_run(case)
        # A fault that the outputs show stands well above one layer's rounding.
        least = layer_tolerance(precision) * (1 if result.float32 is None else 2)
        found = self._look_as_run(case.allowing(least))
        return found if found.is_compiled else found.with_note(note)

    def _look_in_graphs(self, case: Case, precision: str) -> Findings:
        result = self.verdict.comparison
        if result.float32 is not None and (alike := self._compressed_alike()) is not None:
            found = search_graphs((alike, self.sides[1]), alike, _in_float32(case, result.float32))
            if not found.passed or result.passed:
                return found
        callees = [side.callee for side in self.sides if isinstance(side, Running)]
        if not result.passed and any(isinstance(own, FileCallee) and own.compressed for own in callees):
            # Where terms cancel, rounded weights alone take a layer beyond its tolerance. So larger faults come first.
            found = search_graphs(self.sides, self.source, case.allowing(default_tolerance(precision)))
            if not (found.passed or found.ranked):
                return found
        least = layer_tolerance(precision) if is_low(precision) else 0.0
        return search_graphs(self.sides, self.source, case.allowing(least))

    def _compressed_alike(self) -> Running | None:
        """Return the reference with its weights rounded as the candidate's file has them, if that can be done."""
        module, file = (side.callee if isinstance(side, Running) else None for side in self.sides)
        if not (isinstance(module, LiveCallee) and isinstance(file, FileCallee) and file.compressed):
            return None
        side = copy.copy(self.sides[0])
        vars(side)["callee"] = alike = compressed_alike(module, file.compressed)
        return side if alike is not None and isinstance(side, Running) else None

    def _look_as_run(self, case: Case) -> Findings:
        search = LayerSearch(self.modules, self.names, case)
        found = search.findings()
        if case.agree or not search.outputs or not found.passed or self.verdict.comparison.problems:
            return found
        arguments = [arguments_for(side, self.source, case.step) for side in self.sides]
        if case.compare(*(side.result(*own) for side, own in zip(self.sides, arguments, strict=True))):
            return found
        # The two differ on this batch only as they really run.
        return self._miscompiled(found, case) or found.with_cause("", _NOT_EAGER, error=case.error)

    def _miscompiled(self, found: Findings, case: Case, widened: bool = False) -> Findings | None:
        """Return the finding of a module that is wrong when it is compiled alone, if there is one."""
        for place, side in reversed(list(enumerate(self.sides))):
            assert isinstance(side, Running)
            with ExitStack() as stack, suppress(UnsupportedError):
                if widened:
                    stack.enter_context(side.callee.backend.precision.float32_weights(side.callee.module))
                    stack.enter_context(quietly())
                if part := smallest_miscompiled(side, *arguments_for(side, self.source, case.step), case):
                    layer, where = _nearest_pair(found, place, part.path)
                    cause = f"the {ROLES[place]} is right {where} when it runs eagerly, and wrong when compiled alone"
                    return dataclasses.replace(found.with_cause(layer, cause, error=part.error), is_compiled=True)
        return None

    def _overflow(self, found: Findings, case: Case) -> Findings | None:
        """Return the finding that a side's float16 overflows, if it does."""
        modules, precisions = self.modules, self.verdict.comparison.precisions
        for side, (callee, widened) in enumerate(zip(modules, in_float32(modules), strict=True)):
            if precisions.get(ROLES[side], case.criteria.precision) == "float16":
                path = overflowing_layer(callee, widened, *arguments_for(callee, self.source, case.step))
                if path is not None:
                    layer, where = _nearest_pair(found, side, path)
                    cause = f"the {ROLES[side]} overflows {where}: {_OVERFLOW}"
                    return found.with_cause(layer, cause, error=math.inf)
        return None


def _in_float32(case: Case, result: Comparison) -> Case:
    return dataclasses.replace(case, criteria=case.criteria.in_float32(), agree=result.passed, error=error_of(result))


def _nearest_pair(found: Findings, side: int, path: str) -> tuple[str, str]:
    """Return the reference's path of the innermost pair around one side's module, and words for that module."""
    pairs = {(layer.layer, layer.candidate_layer)[side]: layer.layer for layer in found.layers}
    nearest = next((own for own in (path, *outer_paths(path)) if own in pairs), "")
    return pairs.get(nearest, ""), "here" if nearest == path else f"in {path!r}"


def _failing_outputs(result: Comparison) -> Iterator[str]:
    """Yield a line on the first output that fails, in the comparison or in one of its further checks."""
    for title, own in (
        ("", result),
        ("in float32, ", result.float32),
        *((f"on {k}, ", v) for k, v in result.shapes.items()),
    ):
        if own is not None and not own.passed:
            yield from (f"{title}{problem}" for problem in own.problems)
            for field in [field for field in own.fields.values() if not field.passed][:1]:
                name = field.name.removeprefix("outputs/")
                yield f"{title}its output {name!r} is not the same: {next(field_lines(field))}"
