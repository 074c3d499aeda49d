"""Going on with a run that an earlier attempt has left."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.accumulate.means import MeanMetrics
from isoeval.errors import DataError, IsoevalWarning, RunError
from isoeval.evaluation import digests
from isoeval.evaluation.dealing import Hand
from isoeval.evaluation.sources import Indexed, Stream
from isoeval.evaluation.steps import Sections, Step, Stepper
from isoeval.host import Array
from isoeval.ranks.group import Group
from isoeval.ranks.link import marked
from isoeval.ranks.watch import Watch
from isoeval.runs.manifest import NAME, Manifest, check_free, names_in
from isoeval.runs.occupancy import check_unoccupied
from isoeval.runs.reader import load_run, pinned_manifest
from isoeval.runs.run import OWN_SECTION
from isoeval.tensors.batches import to_column
from isoeval.tensors.columns import Rows, same_row, widened
from isoeval.text import first_few, quoted

_MUST_MATCH = {
    "backend": "the backend has changed from {} to {}",
    "weights": "the model's weights have changed, from the fingerprint {} to {}",
    "file": "the model file has changed, from the fingerprint {} to {}",
    "captured": "the weights or other tensors that the model uses have changed, from {} to {}",
    "inputs": "inputs= has changed from {} to {}",
    "outputs": "outputs= has changed from {} to {}",
    "samples": "the data has changed from {} samples to {}",
}


def find_earlier(folder: Path, group: Group) -> Earlier | None:
    """Return what a folder holds, as rank 0 sees it, or None if it is free. Every rank must call it."""

    def look() -> dict[str, Any] | None:
        if NAME not in (names := names_in(folder)):
            if any(name.startswith("record-a") for name in names):
                raise RunError(f"{str(folder / NAME)!r} is missing, and said what made the rows. Use a new folder.")
            check_free(folder)
            return None
        check_unoccupied(folder)
        return vars(pinned_manifest(folder))

    found = group.on_first("evaluate(): the earlier attempts", look)
    return None if found is None else Earlier(Manifest(**found), folder, group)


class Earlier:
    """What earlier attempts have done. Every check raises ``RunError``, saying what has changed."""

    def __init__(self, manifest: Manifest, folder: Path, group: Group) -> None:
        self.manifest = manifest
        self.run = run = load_run(folder, manifest)
        self._folder = folder
        self._group = group
        self._seen = np.zeros(len(run), bool)
        self._stage = run.provenance.get("input_stage")
        self.refused = False
        self._exact = False
        self._unchecked = False

    def check_origin(self, provenance: Mapping[str, Any], shard_format: str) -> None:
        """Check the model and the kind of data, and that the stored rows are intact."""
        old, rank = self.run.provenance, self._group.rank
        if self._stage is None:
            raise self._refusal("evaluate did not write it, so it does not say what made its rows")
        for key, problem in _MUST_MATCH.items():
            # An iterable has no length, and each rank's function may capture its own things.
            unknown = (key == "samples" and None in (old.get(key), provenance[key])) or (key == "captured" and rank)
            if old.get(key) != provenance.get(key) and not unknown:
                raise self._refusal(problem.format(old.get(key), provenance.get(key)))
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
        self.run._verify(self._group.rank, self._group.size)

    def remaining(self, hand: Hand, source: Indexed | Stream, stepper: Stepper) -> Iterator[Step]:
        """Return the batches that lack a sample. The others are checked: first, or in a stream as they come."""
        if isinstance(source, Stream) or hand.plan is None:
            stepper.needs_index |= len(self.run) > 0
            return (step for step in filter(None, map(stepper.prepare, hand.batches)) if self._check(step).any())
        list(map(stepper.prepare, source.load([hand.plan[0][:1]] if hand.plan else [])))
        # With an index column, only loading a sample tells which one it is.
        known = [stepper.carries_index or self._done(np.asarray(span)).any() for span in hand.plan]
        spans = [span for span, check in zip(hand.plan, known, strict=True) if check]
        left = [span for span, check in zip(hand.plan, known, strict=True) if not check]
        # In its own batch a sample gets the bits of an unbroken run. Another batch size has given that up.
        whole = source.batch_size == self.run.provenance.get("batch_size")
        watch = Watch(self._group)
        with watch.running(lambda total: None):
            for span, step in zip(spans, map(stepper.prepare, source.load(spans)), strict=True):
                if step is not None and (missing := self._check(step)).any():
                    left += [span] if whole or len(missing) != len(span) else _runs(span, missing)
                watch.advance(len(span))
        self.check_all_seen()
        return filter(None, map(stepper.prepare, source.load(sorted(left, key=lambda span: span[0]))))

    def _check(self, step: Step) -> Array:
        """Check those of a batch's samples that are done, and say which are not."""
        done = self._done(step.indices)
        if self.run.complete and not done.all():
            raise self._refusal(f"it is complete, and the data has a sample {step.indices[~done][0]} that it lacks")
        if not done.any():
            return ~done
        self._check_fields(step.sections, [name for name in self.run._sections if name != "outputs"])
        places = np.searchsorted(self.run.index, step.indices[done])
        # Of a repeated index only the first copy was kept.
        _, firsts = np.unique(places, return_index=True)
        firsts = firsts[~self._seen[places[firsts]]]
        self._seen[places] = True
        rows = np.flatnonzero(done)[firsts]
        for section, columns in step.sections.items() if len(rows) else ():
            for name, column in columns.items():
                stored, now = self.run.read(f"{section}/{name}", step.indices[rows]), column.take(rows).rows()
                differ = self._inputs_differ(stored, now) if section == OWN_SECTION else self._differ(stored, now)
                if len(changed := step.indices[rows][differ]):
                    what = "inputs" if section == OWN_SECTION else f"{section}/{name}"
                    raise self._refusal(f"the data has changed: sample {changed[0]} has other {what}")
        return ~done

    def new_rows(self, step: Step, sections: Sections) -> tuple[Array, Sections]:
        """Return those rows of a computed batch that are not stored yet."""
        self._check_fields(sections, list(self.run._sections))
        rows = np.flatnonzero(~self._done(step.indices))
        return step.indices[rows], {s: {n: c.take(rows) for n, c in columns.items()} for s, columns in sections.items()}

    def check_all_seen(self) -> None:
        """Check that the data has had every sample that is done. Every rank must call it."""
        seen = np.bitwise_or.reduce(self._group.share_array("evaluate(): the samples done", np.packbits(self._seen)))
        if len(absent := self.run.index[np.unpackbits(seen, count=len(self.run)) == 0]):
            raise marked(self._refusal(f"the data has changed: it lacks sample {first_few(absent, len(absent))}"))
        if self._unchecked:
            self._unchecked = False
            message = "It was not checked that all inputs are as they were: some have no fingerprint, or another width."
            warnings.warn(message, IsoevalWarning, stacklevel=4)

    def count_into(self, means: MeanMetrics) -> None:
        """Give the metrics this rank's share of the stored rows."""
        if not means.needs_rows:
            return
        names = {s: list(part.fields) for s, part in self.run._sections.items() if s in ("outputs", "labels")}
        step = self.run._rows_per_window(f"{s}/{name}" for s in names for name in names[s])
        for start in range(0, len(self.run), step)[self._group.rank :: self._group.size]:
            index = self.run.index[start : start + step]
            columns = {s: {n: to_column(n, self.run.read(f"{s}/{n}", index)) for n in names[s]} for s in names}
            means.update(index, columns["outputs"], columns.get("labels", {}))

    def _done(self, indices: Array) -> Array:
        if not len(self.run):
            return np.zeros(len(indices), bool)
        return np.asarray(
            self.run.index[np.searchsorted(self.run.index, indices).clip(max=len(self.run) - 1)] == indices
        )

    def _check_fields(self, sections: Sections, stored: list[str]) -> None:
        old = {f"{s}/{name}": field for s in stored for name, field in self.run._sections[s].fields.items()}
        new = {f"{s}/{name}": column.field for s, columns in sections.items() for name, column in columns.items()}
        if old and old.keys() != new.keys():
            shown = [quoted(name for name in fields if name != digests.FULL_NAME) for fields in (old, new)]
            raise self._refusal("the fields have changed from {} to {}".format(*shown))
        try:
            for name, field in old.items():
                widened(name, field, new[name], ("in it", "now"))
        except DataError as error:
            raise self._refusal(str(error).partition(". ")[0]) from None

    def _inputs_differ(self, stored: Rows, now: Rows) -> Array:
        one, other = np.asarray(stored), np.asarray(now)
        known = (one[:, 1] != digests.UNKNOWN) & (other[:, 1] != digests.UNKNOWN)
        # Ready-made batches of another width may only be padded otherwise.
        self._unchecked |= not known.all() or (not self._exact and (one[:, 1] != other[:, 1]).any())
        return np.asarray(known & ((one != other).any(axis=1) if self._exact else digests.differ(one, other)))

    def _differ(self, stored: Rows, now: Rows) -> Array:
        # A collate function may pad labels to the longest of their batch.
        padded = self._stage != digests.SAMPLE
        pairs = zip(stored, now, strict=True)
        return np.array([not (same_row(a, b) or (padded and np.shape(a) != np.shape(b))) for a, b in pairs], bool)

    def _refusal(self, problem: str) -> RunError:
        self.refused = True
        return RunError(f"Cannot resume the run in {str(self._folder)!r}: {problem}. Undo that, or use a new folder.")


def _runs(span: Sequence[int], missing: Array) -> list[Sequence[int]]:
    """Return the stretches of a batch's positions that are missing."""
    edges = np.flatnonzero(np.diff(missing, prepend=False, append=False)).tolist()
    return [span[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
