import copy
import time
from functools import partial

import numpy as np
import pytest

import isoeval
from isoeval import NpzWriter, ResultsAccumulator
from isoeval_conformance import ConformanceError, check_accumulator, check_cache, check_writer


class DictCache:
    def __init__(self):
        self.entries, self.hits, self.misses = {}, 0, 0

    def get(self, key, default=None):
        self.hits += key in self.entries
        self.misses += key not in self.entries
        return copy.deepcopy(self.entries.get(key, default))

    def put(self, key, value):
        self.entries[key] = copy.deepcopy(value)

    def clear(self):
        self.entries.clear()

    @property
    def stats(self):
        size = sum(getattr(value, "nbytes", 0) for value in self.entries.values())
        return isoeval.CacheStats(hits=self.hits, misses=self.misses, bytes=size)


class CacheKeepsAReference(DictCache):
    def put(self, key, value):
        self.entries[key] = value


class CacheHandsOutItsEntry(DictCache):
    def get(self, key, default=None):
        return self.entries.get(key, default)


class CacheCutsKeys(DictCache):
    def get(self, key, default=None):
        return super().get(key[:255], default)

    def put(self, key, value):
        super().put(key[:255], value)


class CacheFlattensContainers(DictCache):
    def put(self, key, value):
        super().put(key, dict(value) if isinstance(value, dict) else value)


class CacheKeepsTheFirstValue(DictCache):
    def put(self, key, value):
        super().put(key, self.entries.get(key, value))


class CacheStoresFloat32(DictCache):
    def put(self, key, value):
        super().put(key, value.astype("float32") if getattr(value, "dtype", None) == "bool" else value)


class AccumulatorGoesByPosition(ResultsAccumulator):
    def __init__(self, size):
        super().__init__()
        self.seen = 0

    def update(self, index, **fields):
        super().update(np.arange(len(index)) + self.seen, **fields)
        self.seen += len(index)


class Deferring:
    """Keeps the caller's own objects until the end."""

    pending = ()

    def defer(self, call, *args, **kwargs):
        self.pending = (*self.pending, partial(call, *args, **kwargs))

    def catch_up(self):
        pending, self.pending = self.pending, ()
        for call in pending:
            call()


class AccumulatorKeepsAReference(Deferring, ResultsAccumulator):
    def update(self, index, **fields):
        self.defer(super().update, list(index), **fields)

    def accumulate(self, dst=None):
        self.catch_up()
        return super().accumulate()


class AccumulatorIgnoresTargets(ResultsAccumulator):
    def update(self, index, target=None, **fields):
        super().update(index, **fields)


class WriterKeepsAReference(Deferring, NpzWriter):
    def write(self, index=None, **sections):
        self.defer(super().write, copy.copy(index), **sections)

    def close(self):
        self.catch_up()
        super().close()


class WriterNeverFlushes(NpzWriter):
    def flush(self):
        pass


class WriterCompletesAfterAnError(NpzWriter):
    def __exit__(self, *error):
        self.close()


class WriterStoresBfloat16AsUint16(NpzWriter):
    def write(self, index=None, **sections):
        if "bfloat16" in sections["outputs"]:
            sections["outputs"]["bfloat16"] = sections["outputs"]["bfloat16"].view("uint16")
        super().write(index, **sections)


class CacheKeepsTheOldValueOfAnOversizedPut(DictCache):
    def put(self, key, value):
        if getattr(value, "nbytes", 0) < 2**26:
            super().put(key, value)


class CacheCountsNoMisses(DictCache):
    misses = property(lambda self: 0, lambda self, count: None)


class CacheStagesThroughOneBuffer(DictCache):
    def put(self, key, value):
        self.staged = value
        time.sleep(0.001)
        super().put(key, self.staged)


def accumulator_with(change):
    """Return an accumulator whose batches go through a function first."""

    def update(self, index, **fields):
        ResultsAccumulator.update(self, **change({"index": index, **fields}))

    return type("Accumulator", (ResultsAccumulator,), {"update": update})


def writer_with(change):
    def write(self, index=None, outputs=None, **sections):
        fields = change({"index": index, **outputs})
        NpzWriter.write(self, fields.pop("index"), outputs=fields, **sections)

    return type("Writer", (NpzWriter,), {"write": write})


def with_16_bit_indices(fields):
    return fields if fields["index"] is None else {**fields, "index": np.asarray(fields["index"]).astype("uint16")}


def without_trailing_nuls(fields):
    return {**fields, "name": np.array(fields["name"]).tolist()} if "name" in fields else fields


def with_bools_as_bytes(fields):
    return {k: v.view("uint8") if getattr(v, "dtype", None) == "bool" else v for k, v in fields.items()}


def cut_to_the_shortest(fields):
    count = min(len(value) for value in fields.values() if value is not None)
    return {name: value if value is None else value[:count] for name, value in fields.items()}


class AccumulatorNeverResets(ResultsAccumulator):
    def reset(self):
        if not hasattr(self, "started"):
            self.started = super().reset()


class WriterFlushesOnce(NpzWriter):
    def flush(self):
        if not hasattr(self, "flushed"):
            self.flushed = super().flush()


def overwriting_writer(folder):
    for path in folder.iterdir():
        path.unlink()
    return NpzWriter(folder)


def test_right_implementations_pass_every_rule():
    for report in (check_cache(DictCache), check_accumulator(ResultsAccumulator), check_writer(NpzWriter)):
        assert {result.status for result in report.results} == {"passed"}


FAULTS = [
    (check_accumulator, AccumulatorGoesByPosition, "ACC-001"),
    (check_accumulator, accumulator_with(with_bools_as_bytes), "ACC-002"),
    (check_accumulator, accumulator_with(without_trailing_nuls), "ACC-003"),
    (check_accumulator, AccumulatorKeepsAReference, "ACC-004"),
    (check_accumulator, partial(ResultsAccumulator, allow_gaps=True), "ACC-005"),
    (check_accumulator, AccumulatorIgnoresTargets, "ACC-006"),
    (check_accumulator, AccumulatorNeverResets, "ACC-007"),
    (check_accumulator, accumulator_with(cut_to_the_shortest), "ACC-008"),
    (check_accumulator, accumulator_with(with_16_bit_indices), "ACC-009"),
    (check_cache, CacheStoresFloat32, "CACHE-001"),
    (check_cache, CacheFlattensContainers, "CACHE-002"),
    (check_cache, CacheCutsKeys, "CACHE-003"),
    (check_cache, CacheKeepsAReference, "CACHE-004"),
    (check_cache, CacheHandsOutItsEntry, "CACHE-004"),
    (check_cache, CacheKeepsTheFirstValue, "CACHE-005"),
    (check_cache, CacheCountsNoMisses, "CACHE-006"),
    (check_cache, CacheStagesThroughOneBuffer, "CACHE-007"),
    (check_cache, CacheKeepsTheOldValueOfAnOversizedPut, "CACHE-008"),
    (check_writer, writer_with(lambda fields: {**fields, "index": None}), "WRITE-001"),
    (check_writer, WriterStoresBfloat16AsUint16, "WRITE-002"),
    (check_writer, writer_with(without_trailing_nuls), "WRITE-003"),
    (check_writer, WriterKeepsAReference, "WRITE-004"),
    (check_writer, writer_with(cut_to_the_shortest), "WRITE-005"),
    (check_writer, WriterNeverFlushes, "WRITE-006"),
    (check_writer, WriterFlushesOnce, "WRITE-006"),
    (check_writer, WriterCompletesAfterAnError, "WRITE-007"),
    (check_writer, overwriting_writer, "WRITE-008"),
    (check_writer, writer_with(cut_to_the_shortest), "WRITE-009"),
    (check_writer, writer_with(with_16_bit_indices), "WRITE-010"),
]


@pytest.mark.parametrize(("check", "faulty", "rule"), FAULTS)
def test_a_fault_is_caught_by_its_rule(check, faulty, rule):
    with pytest.raises(ConformanceError, match=f"{rule} failed"):
        check(faulty)
