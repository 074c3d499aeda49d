"""Resuming a run from an earlier attempt."""

from __future__ import annotations

import ast
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.data import digests, padding
from isoeval.data.schema import Columns, Step
from isoeval.data.sources import Batch, Indexed, Stream
from isoeval.errors import DataError, IsoevalWarning, RunError
from isoeval.evaluation.sharding import NEEDS_INDEX, RankShard
from isoeval.host import Array
from isoeval.metrics.definitions import Metric, is_built_in
from isoeval.metrics.fields import SHARES, short_name
from isoeval.metrics.shares import share_field
from isoeval.models.identity import check_same_model
from isoeval.models.live import LiveCallee
from isoeval.models.loaded import LoadedModel
from isoeval.models.loading import takes_tensors_of
from isoeval.ranks.group import Group
from isoeval.ranks.heartbeat import Heartbeat
from isoeval.ranks.link import mark_announced
from isoeval.runs.files import damaged
from isoeval.runs.manifest import NAME, Manifest, check_free, names_in
from isoeval.runs.occupancy import check_unoccupied
from isoeval.runs.reader import load_run, pinned_manifest
from isoeval.runs.run import sections_of
from isoeval.runs.sections import OWN_SECTION
from isoeval.tensors.columns import Field, Rows, same_row, widened
from isoeval.text import first_few, quoted
from isoeval.trees import is_unnamed


def find_resume_state(folder: Path, group: Group) -> ResumeState | None:
    """Return a folder's resume state as rank 0 sees it, or None if it is absent or empty. Every rank must call it."""

    def look() -> dict[str, Any] | None:
        if NAME not in (names := names_in(folder)):
            if any(name.startswith("record-a") for name in names):
                raise RunError(f"{str(folder / NAME)!r} is missing, and said what made the rows. Use a new folder.")
            check_free(folder)
            return None
        check_unoccupied(folder)
        return vars(pinned_manifest(folder))

    found = group.run_on_rank0("evaluate(): the earlier attempts", look)
    return None if found is None else ResumeState(Manifest(**found), folder, group)


class ResumeState:
    """The rows that earlier attempts stored. A failed check raises ``RunError``, saying what has changed."""

    def __init__(self, manifest: Manifest, folder: Path, group: Group) -> None:
        self.manifest = manifest
        self.run = run = load_run(folder, manifest)
        self._sections = sections_of(run)
        # A run that was interrupted between two sections of its first batch lacks the last, and has no whole sample.
        self.done: Array = run.index if OWN_SECTION in self._sections else run.index[:0]
        self.stored_outputs: Mapping[str, Field] = (
            self._sections["outputs"].fields if "outputs" in self._sections else {}
        )
        self._folder = folder
        self._group = group
        self._seen = np.zeros(len(self.done), bool)
        self._stage = run.provenance.get("input_stage")
        self.refused = False
        self.repeats_all = False
        self._exact = False
        self._unchecked = False

    def check_origin(self, provenance: Mapping[str, Any], model: LoadedModel, shard_format: str) -> None:
        """Check that the model and the kind of data are unchanged, and that the stored rows are intact."""
        old, rank = self.run.provenance, self._group.rank
        if self._stage is None:
            raise self._refusal("evaluate did not write it, so it does not say what made its rows")
        if not takes_tensors_of(model.callee.backend, str(old.get("backend"))):
            raise self._refusal(f"the backend has changed from {old.get('backend')} to {provenance['backend']}")
        function = model.callee.source if isinstance(model.callee, LiveCallee) else None
        if problem := check_same_model(old, provenance, function, rank=rank):
            raise self._refusal(problem)
        counts = old.get("samples"), provenance["samples"]
        if None not in counts and counts[0] != counts[1]:  # An iterable has no length.
            raise self._refusal("the data has changed from {} samples to {}".format(*counts))
        try:
            stored_schema = old.get("schema") or _first_schema(old, provenance["schema"])
        except (ValueError, SyntaxError, AttributeError) as cause:
            raise damaged(self._folder / NAME, f"its inputs or outputs are no dict ({cause})") from None
        if problem := _schema_change(stored_schema, provenance["schema"], list(self.stored_outputs)):
            raise self._refusal(problem)
        stages = {self._stage, provenance["input_stage"]}
        if digests.RAW in stages and len(stages) > 1:
            raise self._refusal("the data came through a collate function of its own one time, and not the other")
        self._exact = digests.BATCH not in stages
        states = [
            {**p["numeric_state"], "threads": 0, "device": p["device"].partition(":")[0]} for p in (old, provenance)
        ]
        changed = [key for key in states[1] if states[0].get(key) != states[1][key]]
        if changed and self._group.rank == 0 and not self.run.complete:
            message = f"The earlier rows were computed with other settings of {quoted(changed)}, so their bits differ."
            warnings.warn(message, IsoevalWarning, stacklevel=4)
        if shard_format not in ("npz", self.manifest.shard_format) and self._group.rank == 0:
            message = f"The run goes on in its own format, {self.manifest.shard_format}, and not in {shard_format}."
            warnings.warn(message, IsoevalWarning, stacklevel=3)
        self._sections.verify(self._group.rank, self._group.size)

    def remaining_batches(self, shard: RankShard, source: Indexed | Stream) -> Iterator[Batch]:
        """Return the batches that may have missing samples. For indexable data, the finished ones are checked first."""
        if isinstance(source, Stream) or shard.plan is None or self.repeats_all:
            if len(self.done) and not (shard.has_positions or shard.schema.has_index):
                raise DataError(NEEDS_INDEX)
            return shard.batches
        # With an index column, only loading a sample tells which one it is.
        begun = [shard.schema.has_index or self._is_done(np.asarray(span)).any() for span in shard.plan]
        spans = list(itertools.compress(shard.plan, begun))
        left = [span for span, has_begun in zip(shard.plan, begun, strict=True) if not has_begun]
        # In its own batch a sample gets the bits of an unbroken run. Another batch size has given that up.
        whole = source.batch_size == self.run.provenance.get("batch_size")
        heartbeat = Heartbeat(self._group)
        with heartbeat.running(lambda total: None):
            for span, batch in zip(spans, source.load(spans), strict=True):
                for step in shard.schema.split([batch]):
                    if (missing := self._check(step)).any():
                        is_whole = whole or len(missing) != len(span)
                        left += [span] if is_whole else _stretches(span, np.isin(span, step.positions[missing]))
                heartbeat.advance(len(span))
        self.check_all_seen()
        return source.load(sorted(left, key=min))

    def skip_done(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The stage that verifies finished samples, and yields only the batches that have unfinished ones."""
        for step in steps:
            missing = np.flatnonzero(self._check(step))
            if self.repeats_all or len(missing) == len(step.indices):
                yield step
            elif len(missing):
                yield step._replace(wanted=missing)

    def update(self, indices: Array, sections: Columns) -> None:
        """Check that a computed batch has the fields of the stored rows."""
        if len(self.done):
            self._check_fields(
                {name: sections[name] for name in self._sections if name in sections}, list(self._sections)
            )

    def _check(self, step: Step) -> Array:
        """Verify a batch's finished samples against the stored rows, and return a mask of the unfinished ones."""
        wanted = (
            np.ones(len(step.indices), bool) if step.wanted is None else np.isin(range(len(step.indices)), step.wanted)
        )
        done = self._is_done(step.indices)
        missing = wanted & ~done
        if self.run.complete and missing.any():
            raise self._refusal(f"it is complete, and the data has a sample {step.indices[missing][0]} that it lacks")
        if not (done := done & wanted).any():
            return missing
        self._check_fields(step.sections, [name for name in self._sections if name not in ("outputs", SHARES)])
        places = np.searchsorted(self.run.index, step.indices[done])
        # Of a repeated index only the first copy was kept.
        _, firsts = np.unique(places, return_index=True)
        firsts = firsts[~self._seen[places[firsts]]]
        self._seen[places] = True
        rows = np.flatnonzero(done)[firsts]
        if not len(rows):
            return missing
        for section, columns in step.sections.items():
            for name, column in columns.items():
                stored, now = self.run.read(f"{section}/{name}", step.indices[rows]), column.take(rows).rows()
                differ = self._inputs_differ(name, stored, now) if section == OWN_SECTION else self._differ(stored, now)
                if len(changed := step.indices[rows][differ]):
                    what = "inputs" if section == OWN_SECTION else f"{section}/{name}"
                    raise self._refusal(f"the data has changed: sample {changed[0]} has other {what}")
        return missing

    def check_all_seen(self) -> None:
        """Check that every finished sample was found in the data. Every rank must call it."""
        seen = np.bitwise_or.reduce(
            self._group.all_gather_array("evaluate(): the samples done", np.packbits(self._seen))
        )
        if len(absent := self.done[np.unpackbits(seen, count=len(self.done)) == 0]):
            raise mark_announced(
                self._refusal(f"the data has changed: it lacks sample {first_few(absent, len(absent))}")
            )
        if self._unchecked:
            self._unchecked = False
            message = "It was not checked that all inputs are as they were: some have no fingerprint, or another width."
            warnings.warn(message, IsoevalWarning, stacklevel=4)

    def check_shares(self, metrics: Mapping[str, Metric]) -> None:
        """Check that a run without outputs stored the built-in metrics' contributions. Other metrics force a rerun."""
        stored = {name for name in self._sections.all_fields if name.startswith(SHARES)}
        shares = {share_field(metric) for metric in metrics.values() if is_built_in(metric)}
        if len(self.done) and not (shares <= stored if self.run.complete else shares == stored):
            shown = [quoted(sorted(map(short_name, fields))) for fields in (stored, shares)]
            raise self._refusal("it has no outputs, and its built-in metrics have changed from {} to {}".format(*shown))
        self.repeats_all = bool(len(self.done)) and not all(map(is_built_in, metrics.values()))
        if self.repeats_all and self._group.rank == 0:
            message = (
                "The run has no outputs, and a function or metric object needs them, so every sample is computed again."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=4)

    def _is_done(self, indices: Array) -> Array:
        if not len(self.done):
            return np.zeros(len(indices), bool)
        return np.asarray(self.done[np.searchsorted(self.done, indices).clip(max=len(self.done) - 1)] == indices)

    def _check_fields(self, sections: Columns, stored: list[str]) -> None:
        old = {f"{s}/{name}": field for s in stored for name, field in self._sections[s].fields.items()}
        new = {f"{s}/{name}": column.field for s, columns in sections.items() for name, column in columns.items()}
        for name in padding.FIELDS:  # They follow from the inputs, and are added to just the runs that have them.
            old.pop(f"{OWN_SECTION}/{name}", None)
            new.pop(f"{OWN_SECTION}/{name}", None)
        if old and old.keys() != new.keys():
            shown = [quoted(name for name in fields if not name.startswith(OWN_SECTION)) for fields in (old, new)]
            if shown[0] == shown[1]:
                raise self._refusal("preprocess= was given text one time, and not the other")
            raise self._refusal("the fields have changed from {} to {}".format(*shown))
        try:
            for name, field in old.items():
                widened(name, field, new[name], ("in it", "now"))
        except DataError as error:
            raise self._refusal(str(error).partition(". ")[0]) from None

    def _inputs_differ(self, name: str, stored: Rows, now: Rows) -> Array:
        one, other = np.asarray(stored), np.asarray(now)
        known = (one[:, 1] != digests.UNKNOWN) & (other[:, 1] != digests.UNKNOWN)
        exact = self._exact or name == digests.TEXT_FIELD
        # A row of a different length gives a warning and not an error, since only its padding may differ.
        self._unchecked |= not known.all() or (not exact and (one[:, 1] != other[:, 1]).any())
        return np.asarray(known & ((one != other).any(axis=1) if exact else digests.differ(one, other)))

    def _differ(self, stored: Rows, now: Rows) -> Array:
        # A collate function may pad labels to the longest of their batch.
        padded = self._stage != digests.SAMPLE
        pairs = zip(stored, now, strict=True)
        return np.array([not (same_row(a, b) or (padded and np.shape(a) != np.shape(b))) for a, b in pairs], bool)

    def _refusal(self, problem: str) -> RunError:
        self.refused = True
        return RunError(f"Cannot resume the run in {str(self._folder)!r}: {problem}. Undo that, or use a new folder.")


def _schema_change(before: Mapping[str, Any], schema: Mapping[str, Any], stored_outputs: list[str]) -> str | None:
    """Describe a change in the options that determine the stored rows, or return None."""
    inputs = before["inputs"], schema["inputs"]
    # The digests do not show which column went to which parameter. Names go by keyword, and positions in order.
    was, now = (names if all(map(str.isdecimal, names)) or schema["stacked"] else sorted(names) for names in inputs)
    if (max(map(len, inputs)) > 1 or any("=" in name for name in was)) and was != now:
        return f"the inputs have changed from {quoted(was)} to {quoted(now)}"
    if before.get("stores_outputs", True) != schema["stores_outputs"]:
        return f"it was made {'without' if schema['stores_outputs'] else 'with'} outputs, and outputs= has changed"
    for option in ("batch_axis", "classes"):
        if before[option] != schema[option]:
            return f"{option}= has changed from {str(before[option])[:200]} to {str(schema[option])[:200]}"
    was, now = before["outputs"], schema["outputs"]
    if was == now or not stored_outputs:
        return None
    names = [name for name, _ in now or ()]
    covered = [any(f"{output}.".startswith(f"{name}.") for name in names) for output in stored_outputs]
    if now is not None and not (all(covered) and all(any(o.startswith(n) for o in stored_outputs) for n in names)):
        shown = [quoted(f"outputs/{name}" for name in fields) for fields in (stored_outputs, names)]
        return "the fields have changed from {} to {}".format(*shown)
    if was is None and all(name == key or (isinstance(key, int) and is_unnamed(name)) for name, key in now):
        return None  # It names just the outputs that are stored.
    return f"outputs= has changed from {was and dict(was)} to {now and dict(now)}"


def _first_schema(old: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the schema of a run whose manifest has none: only the dicts given to inputs= and outputs=, as text."""
    inputs, outputs = (ast.literal_eval(old[option]) if option in old else None for option in ("inputs", "outputs"))
    named = [str(column) if column == name else f"{name}={column}" for name, column in (inputs or {}).items()]
    return {
        **schema,
        "inputs": named or [name.partition("=")[0] for name in schema["inputs"]],
        "batch_axis": {},
        "stores_outputs": True,
        "outputs": None if outputs is None else list(map(list, outputs.items())),
    }


def _stretches(span: Sequence[int], missing: Array) -> list[Sequence[int]]:
    """Return the consecutive runs of missing positions in a batch."""
    edges = np.flatnonzero(np.diff(missing, prepend=False, append=False)).tolist()
    return [span[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
