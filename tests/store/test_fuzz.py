"""Stored files with one part changed and a valid checksum. Each works, gets one of our errors, or is a miss."""

import copy
import json
import os
import random
import shutil
import warnings
from collections import OrderedDict, defaultdict
from contextlib import suppress

import numpy as np
import pytest
import xxhash

import isoeval
from isoeval.reports.summaries import run_text
from isoeval.store.documents import seal
from isoeval.tensors.codec import decode_tree, encode_tree
from tests.support import ROOT

COUNT = int(os.environ.get("ISOEVAL_FUZZ_COUNT", "100"))
ODD = [None, True, 0, 1, -1, 3, 2**63, 1.5, "", "x", "float64", "../x", [], [1], ["x"], [[]], {}, {"x": 1}, {"x": []}]
DATA = {"x": np.eye(3, dtype="float32")[[0, 1, 2, 0]], "labels": list("abcb"), "source": list("uuvv")}
TREE = OrderedDict(a=[np.ones((2, 3)).T, np.float32(2), b"x", 1.5, 2j, 7], b=defaultdict(list, c=np.array(["é"])))


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


def variants(document, count, seed=0):
    """Yield copies with one value replaced or removed. Each kind of place is drawn equally often."""
    chance, kinds = random.Random(seed), defaultdict(list)
    for place in places(document):
        kinds[tuple(key for key in place if isinstance(key, str)), len(place)].append(place)
    for _ in range(count):
        changed = holder = copy.deepcopy(document)
        *outer, last = place = chance.choice(chance.choice(list(kinds.values())))
        for key in outer:
            holder = holder[key]
        if (value := chance.choice([*ODD, ..., ..., ...])) is ...:
            del holder[last]
        else:
            holder[last] = value
        yield f"{place} = {value!r}", changed


def resealed(document):
    return seal({key: value for key, value in document.items() if key != "checksum"})


def raw_errors(cases, uses, allowed):
    found = {}
    for title, prepare in cases:
        prepare()
        for name, use in uses.items():
            try:
                with warnings.catch_warnings(), suppress(allowed):
                    warnings.simplefilter("ignore")
                    use()
            except Exception as error:
                found.setdefault(f"{name}: {error!r:.150}", title)
    return found


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("name", ["manifest.json", "record-a0-r0.jsonl"])
def test_a_run(tmp_path, name, complete):
    right, folder = tmp_path / "right", tmp_path / "run"
    options = {"classes": list("abc"), "keep": "source", "metrics": ["accuracy"], "outputs": {"y": 0}}
    isoeval.evaluate(np.positive, DATA, out=right, **options)
    manifest = json.loads((right / "manifest.json").read_text())
    document = manifest if name == "manifest.json" else json.loads((right / name).read_text().splitlines()[0])
    manifest.update({} if complete else {"complete": False, "rows": None, "commits": {}})

    def prepare(changed):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(right, folder)
        (folder / "manifest.json").write_bytes(resealed(manifest))
        (folder / name).write_bytes(resealed(changed))

    def read():
        run = isoeval.open_run(folder)
        run.verify()
        return [run.read(field) for field in run.fields], run.score("accuracy"), run_text(run, "run", True, True)

    uses = {
        "read": read,
        "compare": lambda: str(isoeval.compare(right, folder, max_drop={"accuracy": 0.1})),
        "resume": lambda: isoeval.evaluate(np.positive, DATA, out=folder, resume=True, **options),
    }
    cases = ((title, lambda changed=changed: prepare(changed)) for title, changed in variants(document, COUNT))
    assert raw_errors(cases, uses, isoeval.IsoevalError) == {}


def test_a_recording(tmp_path):
    right, folder = ROOT / "tests" / "fixtures" / "recording-1", tmp_path / "recording"
    shutil.copytree(right, folder)
    changes = variants(json.loads((right / "recording.json").read_text()), COUNT)
    cases = ((title, lambda new=new: (folder / "recording.json").write_bytes(resealed(new))) for title, new in changes)
    uses = {
        "as the candidate": lambda: str(isoeval.locate(right, folder)),
        "first": lambda: str(isoeval.locate(folder, right)),
    }
    assert raw_errors(cases, uses, isoeval.IsoevalError) == {}


def bodies(body, count):
    """Yield a tree's bytes with another description, or with a byte changed, or cut short."""
    length, chance = int.from_bytes(body[:8], "little"), random.Random(0)
    arrays = body[8 + length + -(8 + length) % 64 :]
    for title, changed in variants(json.loads(body[8 : 8 + length]), count):
        text = json.dumps(changed).encode()
        yield title, len(text).to_bytes(8, "little") + text + bytes(-(8 + len(text)) % 64) + arrays
    for place in chance.sample(range(len(body)), min(count, len(body)) // 3):
        yield f"byte {place}", body[:place] + bytes([chance.randrange(256)]) + body[place + 1 :]
        yield f"{place} bytes", body[:place]


def test_the_tree_codec():
    current = [b""]
    cases = (
        (title, lambda body=body: current.append(body)) for title, body in bodies(bytes(encode_tree(TREE)), 5 * COUNT)
    )
    uses = {"decode": lambda: decode_tree(np.frombuffer(current[-1], np.uint8))}
    assert raw_errors(cases, uses, isoeval.IsoevalError) == {}


def test_a_cache_entry(tmp_path):
    cache = isoeval.DiskCache(tmp_path)
    cache.put("key", TREE)
    (path,) = tmp_path.rglob("*.entry")
    entry = path.read_bytes()

    def write(body):
        path.write_bytes(entry[:16] + xxhash.xxh3_128(path.name.encode() + body).digest() + bytes(32) + body)

    write(entry[64:])
    assert isoeval.fingerprint(cache.get("key")) == isoeval.fingerprint(TREE)
    cases = ((title, lambda body=body: write(body)) for title, body in bodies(entry[64:], 5 * COUNT))
    assert raw_errors(cases, {"get": lambda: cache.get("key")}, ()) == {}
    assert cache.stats.misses > COUNT
