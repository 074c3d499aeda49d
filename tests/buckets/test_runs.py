"""Runs, recordings and data in a bucket."""

import io
import json
import pickle
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import isoeval
from isoeval import DataError, RunError, evaluate, open_run
from isoeval_buckets.files import BucketFiles
from tests.buckets.server import BUCKET, KEY, SECRET
from tests.support import ROOT, classifier, cli, run_python, samples

pytestmark = pytest.mark.buckets
X = np.random.default_rng(0).normal(size=(2000, 1000)).astype("float32")
WRITERS = [isoeval.NpzWriter, isoeval.ParquetWriter]


@pytest.fixture
def fetched(monkeypatch):
    """Return the sizes of the answers to reads."""
    sizes, read = [], BucketFiles.read
    monkeypatch.setattr(BucketFiles, "read", lambda *args: sizes.append(len(data := read(*args))) or data)
    return sizes


def test_the_commands_take_a_url_for_a_folder(url, server, tmp_path):
    x, y = samples()
    np.savez(tmp_path / "data.npz", x=x[:, :3], labels=y)
    (tmp_path / "model.py").write_text("def net(x):\n    return x\n")
    options = ("model.py:net", "--data", "data.npz", "--metric", "accuracy", "--batch-size", 4)
    for arguments in [
        ("run", *options, "--out", f"{url}/run", "--nproc", 2),
        ("run", *options, "--out", f"{url}/run/", "--resume"),
        ("run", *options, "--out", "local"),
        ("compare", f"{url}/run", "local"),
        ("show", f"{url}/run", "--verify"),
        ("export", f"{url}/run", f"{url}/rows.parquet"),
    ]:
        assert (done := cli(*arguments, cwd=tmp_path)).returncode == 0, done.stderr
    assert f"{np.mean(x[:, :3].argmax(1) == y):.4f}" in cli("score", f"{url}/run").stdout
    stored = server.contents(url)
    assert {"run/record-a0-r0.jsonl", "run/record-a0-r1.jsonl"} <= stored.keys()
    assert pd.read_parquet(io.BytesIO(stored["rows.parquet"]))["labels/labels"].tolist() == y.tolist()
    assert not any(word.encode() in data for word in (KEY, SECRET) for data in stored.values())
    assert "exists already" in cli("export", "local", f"{url}/rows.parquet", cwd=tmp_path).stderr


@pytest.mark.parametrize("writer", WRITERS)
def test_a_run_that_is_copied_either_way_opens_and_one_field_fetches_its_ranges(writer, url, server, tmp_path, fetched):
    for place in (tmp_path / "local", f"{url}/remote"):
        with writer(place) as own:
            own.write(index=np.arange(2000)[::-1], outputs={"big": X[::-1], "small": X[::-1, 0], "other": X + 1})
    server.upload(tmp_path / "local", f"{url}/copy of é")
    server.client.put_object(Bucket=BUCKET, Key=f"{url.split('/', 3)[3]}/copy of é/", Body=b"")
    (tmp_path / "copy").mkdir()
    for name, data in server.contents(f"{url}/remote").items():
        (tmp_path / "copy" / name).write_bytes(data)
    for place in (tmp_path / "copy", f"{url}/remote", f"{url}/copy of é"):
        fetched.clear()
        np.testing.assert_array_equal((run := open_run(place)).read("small"), X[:, 0])
        assert sum(fetched) < X.nbytes / 2
        np.testing.assert_array_equal(np.concatenate([own["big"] for own in run.batches(64, ["big"])]), X)
        assert sum(fetched) < 1.7 * X.nbytes
    assert len(pickle.loads(pickle.dumps(run)).read("other")) == 2000


@pytest.mark.parametrize("folder", sorted(path.parent for path in ROOT.glob("tests/fixtures/**/manifest.json")))
def test_a_run_that_a_release_stored_opens_in_a_bucket(folder, url, server):
    server.upload(folder, url)
    local, remote = open_run(folder), open_run(url)
    assert (remote.fields, remote.complete) == (local.fields, local.complete)
    assert isoeval.fingerprint(list(map(remote.read, remote.fields))) == isoeval.fingerprint(
        list(map(local.read, local.fields))
    )


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("rows", [2, 2000])
def test_a_shard_of_another_run_is_noticed(writer, rows, url, server, tmp_path):
    for place, values in ((url, X), (tmp_path, -X)):
        with writer(place) as own:
            own.write(outputs={"x": values[:rows]})
    for path in tmp_path.glob("*.json*"):
        path.unlink()
    server.upload(tmp_path, url)
    with pytest.raises(RunError, match=r"outputs-.* is damaged: its checksum"):
        open_run(url).read("x")


def test_a_killed_writer_loses_no_committed_row(url):
    code = """
        import os, sys, time, numpy as np, isoeval, isoeval.store.spool
        isoeval.store.spool.COMMIT_SECONDS = 0.01

        def model(x):
            while x[0, 0] == 12 and len(isoeval.open_run(sys.argv[1])) < 12:
                time.sleep(0.05)
            return os.kill(os.getpid(), 9) if x[0, 0] == 16 else 2 * x

        isoeval.evaluate(model, np.arange(30.0)[:, None].repeat(600_000, 1), out=sys.argv[1], batch_size=4)
    """
    assert run_python(code, url, check=False).returncode == -signal.SIGKILL
    assert len(open_run(url)) in (12, 16)
    data = np.arange(30.0)[:, None].repeat(600_000, 1)
    evaluate(lambda x: 2 * x, data, out=url, batch_size=4, resume=True)
    np.testing.assert_array_equal(open_run(url).read("output"), 2 * data)


def test_a_server_that_restarts_loses_no_committed_row(url, server):
    with isoeval.NpzWriter(url) as writer, ThreadPoolExecutor(1) as pool:
        writer.write(outputs={"x": X})
        writer.flush()
        server.kill()
        writer.write(outputs={"x": np.concatenate([X + 1, X + 2])})
        flushed = pool.submit(writer.flush)
        server.start()
        flushed.result()
    np.testing.assert_array_equal(open_run(url).read("x"), np.concatenate([X, X + 1, X + 2]))


def test_of_jobs_that_claim_one_name_one_writes_it(url):
    together = threading.Barrier(4)

    def job(number):
        together.wait()
        try:
            return len(evaluate(lambda x: x * 0 + number, np.ones((9, 2)), out=url, batch_size=2))
        except RunError as error:
            return "Give" in str(error) and 0

    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(job, range(4)))
    assert sorted(counts) == [0, 0, 0, 9]
    assert set(open_run(url).read("output").ravel()) == {counts.index(9)}


def test_of_two_attempts_at_once_the_later_completes_the_run(url):
    def first(x):
        if x[0] == 2:  # As from another machine, whose process cannot be seen.
            BucketFiles(url).delete(".running")
            evaluate(lambda x: x, np.arange(4.0), out=url, batch_size=1, resume=True)
        return -x

    with pytest.raises(RunError, match="taken over"):
        evaluate(first, np.arange(4.0), out=url, batch_size=1)
    assert open_run(url).read("output").tolist() == [0, 1, 2, 3]


def test_what_is_no_folder_in_a_bucket_is_refused(url, monkeypatch):
    evaluate(abs, np.ones(3), out=url)
    for out, message in [(f"{url}/manifest.json", "is a file"), (Path(url), "lost a slash"), (f"{url}//a", "no key")]:
        with pytest.raises(RunError, match=message):
            evaluate(abs, np.ones(3), out=out)
    assert open_run(url).complete
    for name, value in [("AWS_ENDPOINT_URL", "127.0.0.1:1"), ("AWS_ACCESS_KEY_ID", f"{KEY}\r")]:
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            with pytest.raises(RunError, match=name):
                open_run(url)


def test_a_recording_is_a_side_of_locate(url):
    net = classifier("torch")
    isoeval.record(net, samples()[0], out=url, weights=True)
    assert isoeval.locate(url, classifier("paddle")).passed
    net[3].bias.data += 1
    assert isoeval.locate(url, net).first == "3"


def test_parquet_data_streams(url, server, tmp_path, fetched):
    (tmp_path / "set").mkdir()
    frame = pd.DataFrame({"a": np.arange(300_000.0), "unused": np.random.default_rng(0).random(300_000)})
    for number in (2, 10, 11):
        (frame + number * 1e6).to_parquet(tmp_path / "set" / f"test-{number}.parquet", row_group_size=50_000)
    server.upload(tmp_path, url)
    for data, numbers in [("", (2, 10, 11)), ("/*/test-1*.parquet", (10, 11)), ("/set/test-2.parquet", (2,))]:
        found = evaluate(lambda a: a, url + data, inputs="a", batch_size=50_000).read("output").ravel()
        np.testing.assert_array_equal(found, np.concatenate([frame["a"] + number * 1e6 for number in numbers]))
    assert max(fetched) < (tmp_path / "set" / "test-2.parquet").stat().st_size
    with pytest.raises(DataError, match="has no Parquet file"):
        evaluate(abs, f"{url}/set/test.csv")


def test_a_profile_gives_the_credentials_and_the_endpoint(url, server, tmp_path, monkeypatch):
    text = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\nendpoint_url={server.client.meta.endpoint_url}"
    (tmp_path / "config").write_text(f"[profile work]\n{text}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    evaluate(abs, np.ones(3), out=url)
    assert json.loads(server.contents(url)["manifest.json"])["complete"]


def test_errors_name_the_cause_and_no_credential(url, monkeypatch):
    with pytest.raises(RunError, match="does not exist or is empty"):
        open_run(url)
    with pytest.raises(RunError, match="404 NoSuchBucket"):
        open_run("s3://no-such-bucket/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}-wrong")
    for place, message in [(url, "403 SignatureDoesNotMatch"), (url.replace("//", f"//{KEY}:{SECRET}@"), "no key")]:
        for call in (open_run, lambda out: evaluate(abs, np.ones(3), out=out), lambda data: evaluate(abs, data)):
            with pytest.raises(RunError, match=message) as caught:
                call(place)
            assert "4711" not in "".join(traceback.format_exception(caught.value))
