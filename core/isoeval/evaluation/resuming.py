"""Resuming a run: checking the data against the stored rows, and the model by computing some of them again."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.base.columns import Column, Field, same_row, widened
from isoeval.base.errors import DataError, IsoevalWarning, RankError, RunError
from isoeval.base.host import Array
from isoeval.base.text import first_few, quoted
from isoeval.base.trees import flatten
from isoeval.data import digests, padding
from isoeval.data.schema import Columns, Step
from isoeval.data.sources import Batch, Indexed, Stream
from isoeval.evaluation.forward import TOP_SCORE, Forward, Uploaded
from isoeval.evaluation.metrics import by_full_name
from isoeval.evaluation.provenance import weights_change
from isoeval.evaluation.recomputing import Setup, first_difference, samples_to_recompute
from isoeval.evaluation.sharding import NEEDS_INDEX, RankShard
from isoeval.metrics.definitions import Metric, is_built_in
from isoeval.metrics.fields import short_name
from isoeval.metrics.scoring import classes_of
from isoeval.metrics.shares import share_field
from isoeval.models.loading import takes_tensors_of
from isoeval.models.lockstep import Lockstep
from isoeval.plugins.backend import Backend
from isoeval.ranks.group import Group
from isoeval.ranks.heartbeat import Heartbeat
from isoeval.ranks.link import mark_announced
from isoeval.store.attempt import check_unoccupied
from isoeval.store.files import Folder
from isoeval.store.manifest import NAME, Manifest, check_free, names_in
from isoeval.store.reader import committed_rows, pinned_manifest
from isoeval.store.sections import MASK_FIELD, OWN_SECTION, SHARES
from isoeval.tensors.leaves import shape_of

UNCHECKED = "unchecked"
_REFUSAL = "Cannot resume the run in "
# A run has these only if its first batch gave them.
_OPTIONAL = {f"{OWN_SECTION}/{name}" for name in (*padding.FIELDS, TOP_SCORE)}
_RESULTS = ("outputs/", SHARES, f"{OWN_SECTION}/{TOP_SCORE}")


def find_resumption(folder: Folder, group: Group, resume: bool | str, forward: Forward) -> Resumption | None:
    """Return what a folder holds as rank 0 sees it, or None if it is absent or empty. Every rank must call it."""

    def look() -> dict[str, Any] | None:
        if NAME not in (names := names_in(folder)):
            if any(name.startswith("record-a") for name in names):
                raise RunError(f"{folder / NAME!r} is missing, and said what made the rows. Use a new folder.")
            check_free(folder)
            return None
        check_unoccupied(folder)
        return vars(pinned_manifest(folder))

    found = group.run_on_rank0("evaluate(): the earlier attempts", look)
    return None if found is None else Resumption(folder, Manifest(**found), group, forward, resume != UNCHECKED)


class Resumption:
    """The rows that earlier attempts stored. A failed check raises ``RunError``, saying what has changed.

    Attributes:
        kept: The samples that need not be computed again.
        own_fields: The private fields of the stored rows, if there are any.
    """

    def __init__(self, folder: Folder, manifest: Manifest, group: Group, forward: Forward, recomputes: bool) -> None:
        self.manifest = manifest
        self.rows = rows = committed_rows(folder, manifest)
        # A run that was interrupted between two sections of its first batch lacks the last, and has no whole sample.
        self._done = self.kept = rows.index if OWN_SECTION in rows else rows.index[:0]
        self.own_fields = rows[OWN_SECTION].fields if len(self._done) else None
        self._folder, self._group, self._forward, self._recomputes = folder, group, forward, recomputes
        self._seen = np.zeros(len(self._done), bool)
        self._due: Array | None = None
        self._is_refused = False
        forward.stored = rows["outputs"].fields if "outputs" in rows else {}
        forward.notes_top_score &= self.own_fields is None or TOP_SCORE in self.own_fields

    def check_origin(
        self, now: Mapping[str, Any], backend: Backend, shard_format: str, metrics: Mapping[str, Metric]
    ) -> None:
        """Check what the provenance shows of the model and the data, and that the stored rows are intact."""
        old = self.manifest.provenance
        if "input_stage" not in old:
            raise self._refusal("evaluate did not write it, so it does not say what made its rows")
        if not takes_tensors_of(backend, str(old.get("backend"))):
            raise self._refusal(f"the backend has changed from {old.get('backend')} to {now['backend']}")
        if problem := weights_change(old, now):
            if "schema" in old or not self._recomputes:
                raise self._refusal(problem)
            self._due = self._done  # A run without a schema has fingerprints of other parts, which prove nothing.
        counts = old.get("samples"), now["samples"]
        if None not in counts and counts[0] != counts[1]:  # An iterable has no length.
            raise self._refusal("the data has changed from {} samples to {}".format(*counts))
        if "schema" in old and classes_of(old) != classes_of(now):
            raise self._refusal(f"classes= has changed from {classes_of(old)!s:.200} to {classes_of(now)!s:.200}")
        if (old["input_stage"] == digests.RAW) != (now["input_stage"] == digests.RAW):
            raise self._refusal("the data came through a collate function of its own one time, and not the other")
        if (has_outputs := old.get("schema", {}).get("stores_outputs", True)) != now["schema"]["stores_outputs"]:
            raise self._refusal(f"it was made {'with' if has_outputs else 'without'} outputs, and outputs= has changed")
        if not has_outputs and len(self._done):
            self._check_shares(metrics)
        if shard_format not in ("npz", self.manifest.shard_format):
            self._tell(f"The run goes on in its own format, {self.manifest.shard_format}, and not in {shard_format}.")
        self._setup = Setup.of(self.manifest, now)
        self.rows.verify(self._group.rank, self._group.size)

    def remaining_batches(
        self,
        shard: RankShard,
        source: Indexed | Stream,
        steps_of: Callable[[Iterator[Batch]], Iterator[Step]],
        heartbeat: Heartbeat | Lockstep,
    ) -> Iterator[Batch]:
        """Return the batches that may have missing samples. For indexable data, the finished ones are checked first."""
        if isinstance(source, Stream) or shard.plan is None or not len(self.kept):
            if len(self._done) and not (shard.has_positions or shard.schema.has_index):
                raise DataError(NEEDS_INDEX)
            return shard.batches
        # With an index column, only loading a sample tells which one it is.
        begun = [shard.schema.has_index or self._is_done(np.asarray(span)).any() for span in shard.plan]
        spans = list(itertools.compress(shard.plan, begun))
        left = [span for span, has_begun in zip(shard.plan, begun, strict=True) if not has_begun]
        # In its own batch a sample gets the bits of an unbroken run. Another batch size has given that up.
        whole = source.batch_size == self.manifest.provenance.get("batch_size")
        with heartbeat.running(lambda total: None):
            for span, batch in zip(spans, source.load(spans), strict=True):
                for step in steps_of(iter([batch])):
                    if (missing := self._check(step)).any():
                        is_whole = whole or len(missing) != len(span)
                        left += [span] if is_whole else _stretches(span, np.isin(span, step.positions[missing]))
                heartbeat.advance(len(span))
        self.check_all_seen()
        return source.load(sorted(left, key=min))

    def skip_done(self, batches: Iterator[Uploaded]) -> Iterator[Uploaded]:
        """The stage that checks finished samples, and yields only the batches that have unfinished ones."""
        for batch in batches:
            missing = np.flatnonzero(self._check(batch.step))
            if not len(self.kept) or len(missing) == len(batch.step.indices):
                yield batch
            elif len(missing):
                yield batch._replace(step=batch.step._replace(wanted=missing))

    def check_fields(self, sections: Columns, with_results: bool = True) -> None:
        """Check that a batch has the fields of the stored rows."""
        old = {n: field for n, field in self.rows.all_fields.items() if with_results or not n.startswith(_RESULTS)}
        # Of the outputs and the shares, a run stores one.
        new = {
            name: column.field
            for name, column in by_full_name(sections).items()
            if name.partition("/")[0] in self.rows or not name.startswith(_RESULTS)
        }
        if self.manifest.complete:  # Fewer metrics may be asked of it.
            old = {name: field for name, field in old.items() if name in new or not name.startswith(SHARES)}
        if len(self._done) and (problem := _field_change(old, new)):
            raise self._refusal(problem)

    def check_all_seen(self) -> None:
        """Check that every finished sample was found in the data. Every rank must call it."""
        seen = self._group.all_gather_array("evaluate(): the samples done", np.packbits(self._seen))
        if len(absent := self._done[np.unpackbits(np.bitwise_or.reduce(seen), count=len(self._done)) == 0]):
            problem = f"the data has changed: it lacks sample {first_few(absent, len(absent))}"
            raise mark_announced(self._refusal(problem))

    def is_refusal(self, error: BaseException) -> bool:
        """Return whether an error is a failed check, of this rank or another."""
        return self._is_refused or (isinstance(error, RankError) and _REFUSAL in str(error))

    def _check(self, step: Step) -> Array:
        """Check a batch's finished samples against the stored rows, and return a mask of the unfinished ones."""
        count = len(step.indices)
        wanted = np.ones(count, bool) if step.wanted is None else np.isin(range(count), step.wanted)
        done = self._is_done(step.indices)
        missing = wanted & ~done
        if self.manifest.complete and missing.any():
            raise self._refusal(f"it is complete, and the data has a sample {step.indices[missing][0]} that it lacks")
        if not (done := done & wanted).any():
            return missing
        places = np.searchsorted(self._done, step.indices[done])
        _, firsts = np.unique(places, return_index=True)  # Of a repeated index only the first copy was kept.
        rows = np.flatnonzero(done)[firsts[~self._seen[places[firsts]]]]
        self._seen[places] = True
        if len(rows):
            self.check_fields(step.sections, with_results=False)
            is_in_doubt = self._check_data(step, rows)
            if self._due is None:
                self._due = samples_to_recompute(self._done, count)
            if self._recomputes and (is_in_doubt or _is_among(step.indices[rows], self._due).any()):
                self._check_results(step._replace(wanted=rows))
        return missing

    def _check_data(self, step: Step, rows: Array) -> bool:
        """Check some rows' inputs, labels and kept columns. Return whether only computing them can tell."""
        index, is_padded, can_tell = step.indices[rows], self._setup.is_padded, {}
        for name, column in by_full_name(step.sections).items():
            if name == f"{OWN_SECTION}/{MASK_FIELD}":
                continue
            section, field = self.rows.places[name]
            stored, now = section.read(field, index), column.take(rows).rows()
            if section.name == OWN_SECTION:
                one, other = np.asarray(stored), np.asarray(now)
                known = (one[:, 1] != digests.UNKNOWN) & (other[:, 1] != digests.UNKNOWN)
                # A row of another length may differ only in its padding.
                in_doubt = known & (one[:, 1] != other[:, 1]) & (field == digests.FIELD and self._setup.hashes_padding)
                differ, can_tell[field] = known & (one != other).any(axis=1) & ~in_doubt, not in_doubt.any()
            else:
                pairs = zip(stored, now, strict=True)
                differ = np.array(
                    [not (same_row(a, b) or (is_padded and np.shape(a) != np.shape(b))) for a, b in pairs]
                )
            if differ.any():
                what = "inputs" if section.name == OWN_SECTION else name
                raise self._refusal(f"the data has changed: sample {index[differ][0]} has other {what}")
        return not any(can_tell.values())

    def _check_results(self, step: Step) -> None:
        """Compute a batch again, and check that its wanted rows are the stored ones."""

        def computed() -> dict[str, Column]:
            sections = self._forward.rows(step).sections
            self.check_fields(sections)
            return {name: c.copy() for name, c in by_full_name(sections).items() if name.startswith(_RESULTS)}

        index, now = step.indices[step.wanted], computed()
        stored = {name: self.rows.column(name, index) for name in now if name in self.rows.places}
        widths = {n for _, value in step.inputs for leaf in flatten(value)[0] for n in (shape_of(leaf) or ())[1:]}
        if (found := first_difference(stored, now, self._setup, widths)) is None:
            return
        if first_difference(now, computed(), self._setup, ()) is not None:
            raise self._refusal(
                "the model does not repeat itself, so it cannot be checked against the stored rows",
                f"If it is the same model and samples on purpose, pass resume={UNCHECKED!r} or --resume-{UNCHECKED}.",
            )
        name, row = found
        what = name if name.startswith("outputs/") else "a result"
        also = f", or its results depend on {quoted(self._setup.changes)}" if self._setup.changes else ""
        problem = f"sample {index[row]} now gives other values for {what}. The model has changed{also}"
        if now[name].dtype == "str":
            fix = f"If only rounding has tipped a generated token, pass resume={UNCHECKED!r} or --resume-{UNCHECKED}."
            raise self._refusal(problem, fix)
        raise self._refusal(problem)

    def _check_shares(self, metrics: Mapping[str, Metric]) -> None:
        """Check that a run without outputs stored the built-in metrics' contributions. Other metrics force a rerun."""
        stored = {name for name in self.rows.all_fields if name.startswith(SHARES)}
        shares = {share_field(metric) for metric in metrics.values() if is_built_in(metric)}
        if not (shares <= stored if self.manifest.complete else shares == stored):
            shown = [quoted(sorted(map(short_name, fields))) for fields in (stored, shares)]
            raise self._refusal("it has no outputs, and its built-in metrics have changed from {} to {}".format(*shown))
        if not all(map(is_built_in, metrics.values())):
            self.kept = self._done[:0]
            self._tell(
                "The run has no outputs, and a function or metric object needs them, so every sample is computed again."
            )

    def _is_done(self, indices: Array) -> Array:
        return _is_among(indices, self._done)

    def _tell(self, message: str) -> None:
        if self._group.rank == 0:
            warnings.warn(message, IsoevalWarning, stacklevel=5)

    def _refusal(self, problem: str, fix: str = "Undo that, or use a new folder.") -> RunError:
        self._is_refused = True
        return RunError(f"{_REFUSAL}{str(self._folder)!r}: {problem}. {fix}")


def _field_change(old: Mapping[str, Field], new: Mapping[str, Field]) -> str | None:
    if old.keys() - _OPTIONAL != new.keys() - _OPTIONAL:
        shown = [quoted(name for name in fields if not name.startswith(OWN_SECTION)) for fields in (old, new)]
        if shown[0] == shown[1]:
            return "preprocess= was given text one time, and not the other"
        return "the fields have changed from {} to {}".format(*shown)
    try:
        for name in old.keys() - _OPTIONAL:
            widened(name, old[name], new[name], ("in it", "now"))
    except DataError as error:
        return str(error).partition(". ")[0]
    return None


def _is_among(indices: Array, ascending: Array) -> Array:
    if not len(ascending):
        return np.zeros(len(indices), bool)
    return np.asarray(ascending[np.searchsorted(ascending, indices).clip(max=len(ascending) - 1)] == indices)


def _stretches(span: Sequence[int], missing: Array) -> list[Sequence[int]]:
    """Return the consecutive runs of missing positions in a batch."""
    edges = np.flatnonzero(np.diff(missing, prepend=False, append=False)).tolist()
    return [span[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
