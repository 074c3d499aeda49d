"""Loading ahead of the model, and finishing behind it."""

import multiprocessing
import random
import sqlite3
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import isoeval
from isoeval import evaluate
from isoeval.base.text import speed_text
from isoeval.evaluation.overlap import BATCHES_AHEAD, behind
from tests.support import cli, run_python

PAUSE = 0.01


def slow(x):
    time.sleep(PAUSE)
    return x * 2


def refilled(count, log=None, error=None):
    """One dict and its two arrays, again and again."""
    batch = {"x": np.zeros((4, 2)), "labels": np.zeros(4, "int64")}
    for number in range(count):
        time.sleep(PAUSE / 2)
        batch["x"][:], batch["labels"][:] = number, number
        if log is not None:
            log.append(threading.current_thread())
        yield batch
    if error is not None:
        raise error


def no_thread_is_left():
    return not any(thread.name == "isoeval-ahead" for thread in threading.enumerate())


@pytest.mark.parametrize("overlap", [None, False, True])
def test_a_refilled_buffer_gives_its_rows_and_the_model_stays_on_this_thread(overlap):
    loads, calls = [], []

    def model(x):
        calls.append((threading.current_thread(), len(loads) - len(calls)))
        return slow(x)

    run = evaluate(model, refilled(12, loads), postprocess=lambda y, batch: y + batch["x"], overlap=overlap)
    numbers = np.arange(48) // 4
    assert (run.read("output")[:, 0].tolist(), run.read("labels").tolist()) == (
        (3 * numbers).tolist(),
        numbers.tolist(),
    )
    assert {thread for thread, _ in calls} == {threading.current_thread()}
    assert (loads[-1] is not threading.current_thread()) == bool(overlap)
    assert max(lead for _, lead in calls) <= 1 + BATCHES_AHEAD * bool(overlap)
    assert no_thread_is_left()


@pytest.mark.parametrize("error", [OSError("the disk is gone"), KeyboardInterrupt()])
def test_a_loaders_error_comes_as_it_is_after_the_batches_before_it(tmp_path, error):
    with pytest.raises(type(error)) as caught:
        evaluate(slow, refilled(7, error=error), out=tmp_path, overlap=True)
    assert (caught.value, len(isoeval.open_run(tmp_path)), no_thread_is_left()) == (error, 28, True)


def test_a_models_error_stops_the_loader(tmp_path):
    loads = []

    def model(x):
        if x[0, 0] == 5:
            raise KeyboardInterrupt
        return slow(x)

    with pytest.raises(KeyboardInterrupt):
        evaluate(model, refilled(1000, loads), out=tmp_path, overlap=True)
    assert (len(isoeval.open_run(tmp_path)), len(loads) <= 6 + BATCHES_AHEAD, no_thread_is_left()) == (20, True, True)


def test_a_dataset_a_generator_and_preprocess_stay_on_this_thread():
    connection, threads = sqlite3.connect(":memory:"), set()

    def row(number):
        time.sleep(PAUSE)
        return np.array(connection.execute("select ?", (number,)).fetchall())

    class Rows:
        def __len__(self):
            return 6

        def __getitem__(self, number):
            return row(number)

    class Lazy(np.ndarray):
        def __getitem__(self, span):
            return row(span.start)

    def preprocess(x):
        threads.add(threading.current_thread())
        return slow(x) // 2

    for data, options in [
        (map(row, range(6)), {}),
        (Rows(), {"batch_size": 1}),
        (np.zeros((6, 1), int).view(Lazy), {"batch_size": 1}),
        (np.arange(6), {"batch_size": 1, "preprocess": preprocess}),
    ]:
        assert evaluate(slow, data, **options).read("output").ravel().tolist() == [0, 2, 4, 6, 8, 10]
    assert threads == {threading.current_thread()}


def test_a_model_sees_what_the_loader_has_set_for_its_own_batch():
    state = SimpleNamespace()

    def batches():
        for state.scale in range(8):
            yield slow(np.ones((2, 1)))

    assert evaluate(lambda x: slow(x) * state.scale, batches()).read("output")[::2, 0].tolist() == list(range(0, 32, 4))


@pytest.mark.frameworks
@pytest.mark.parametrize(("overlap", "is_ahead"), [(None, True), (False, False)])
def test_our_own_reader_runs_ahead_of_preprocess(overlap, is_ahead, tmp_path):
    from PIL import Image

    seen = []
    for number in range(8):
        Image.effect_noise((700, 700), 50).save(tmp_path / f"{number}.png")

    def preprocess(images):
        seen.append((threading.current_thread() is threading.main_thread(), not no_thread_is_left()))
        return np.ones((len(images), 1))

    evaluate(slow, tmp_path, batch_size=1, preprocess=preprocess, overlap=overlap)
    assert (all(is_main for is_main, _ in seen), any(has_thread for _, has_thread in seen)) == (True, is_ahead)


def test_the_speed_line_names_the_option_when_loading_takes_long():
    runs = [evaluate(slow, (slow(np.ones((2, 1))) for _ in range(5)), overlap=overlap) for overlap in (None, True)]
    plain, ahead = (run.provenance["speed"] for run in runs)
    # A busy machine can only add to the seconds in loading, but may make their share anything.
    assert plain["loading_share"] * 10 / plain["samples_per_second"] >= 3 * PAUSE
    assert "90% in loading: overlap=True" in speed_text({**plain, "loading_share": 0.9})
    assert speed_text({**ahead, "loading_share": 0.9}).endswith("90% in loading")
    assert "loading" not in speed_text({**plain, "loading_share": 0.1})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("overlap", [None, True])
def test_a_frameworks_loader_and_preprocess_run_without_gradients(framework, workers, overlap):
    library, seen, before = __import__(framework), [], set(multiprocessing.active_children())
    data = library.utils.data if framework == "torch" else library.io

    class Numbers(data.Dataset):
        def __len__(self):
            return 37

        def __getitem__(self, number):
            time.sleep(PAUSE)
            return np.full(2, number, "float32")

    def preprocess(x):
        seen.append((threading.current_thread().name == "isoeval-ahead", library.is_grad_enabled()))
        return slow(x)

    loader = data.DataLoader(Numbers(), batch_size=4, num_workers=workers)
    run = evaluate(slow, loader, backend=framework, preprocess=preprocess, overlap=overlap)
    assert run.read("output")[:, 0].tolist() == list(range(0, 148, 4))
    assert (seen[-1], library.is_grad_enabled()) == ((bool(overlap), False), True)
    assert set(multiprocessing.active_children()) <= before


def test_random_draws_keep_their_order():
    def drawn(overlap):
        random.seed(0)
        batches = (slow(np.full((1, 1), random.random())) for _ in range(8))
        return evaluate(lambda x: slow(slow(x)) + random.random(), batches, overlap=overlap).read("output").tolist()

    assert drawn(None) == drawn(False)


def test_objects_that_cannot_be_copied_are_not_refilled_early():
    state = SimpleNamespace(number=0)

    def batches():
        for state.number in range(8):
            yield {"x": slow(np.zeros((1, 1))), "state": state}

    run = evaluate(slow, batches(), inputs="x", postprocess=lambda y, batch: y + batch["state"].number)
    assert run.read("output").ravel().tolist() == list(range(8))


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("model_has_framework", [False, True])
def test_a_frameworks_mode_holds_for_every_batch_and_ends(framework, is_inside, model_has_framework):
    library, seen = __import__(framework), []

    def batches():
        with library.no_grad() if is_inside else nullcontext():
            for _ in range(6):
                seen.append(library.is_grad_enabled())
                yield slow(np.zeros((1, 1), "float32"))

    with nullcontext() if is_inside else library.no_grad():
        evaluate(slow, batches(), backend=framework if model_has_framework else None)
    assert (seen, library.is_grad_enabled()) == ([False] * 6, True)


def test_work_is_finished_one_behind_and_before_an_error():
    log = []

    def started():
        for number in range(3):
            log.append(f"start {number}")
            yield lambda number=number: f"end {number}"
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        log.extend(behind(started(), 1))
    assert log == ["start 0", "end 0", "start 1", "start 2", "end 1", "end 2"]


def test_a_run_records_its_speed_and_the_commands_show_it(tmp_path):
    for name in "ab":
        run = evaluate(slow, np.zeros((40, 2)), batch_size=4, out=tmp_path / name)
    speed = isoeval.open_run(tmp_path / "b").provenance["speed"]
    assert 0 < speed["samples_per_second"] <= speed["model_share"] * 4 / PAUSE
    assert evaluate(slow, np.zeros((40, 2)), batch_size=4, out=run.path, resume=True).provenance["speed"] == speed
    assert cli("show", "a", cwd=tmp_path).stdout.count("samples/s") == 1
    assert cli("compare", "a", "b", cwd=tmp_path).stdout.count("samples/s") == 2


def test_postprocess_finds_what_preprocess_has_left_for_its_batch():
    state = SimpleNamespace()

    def preprocess(x):
        state.offset = x
        return slow(x * 0)

    run = evaluate(slow, np.arange(8.0), batch_size=1, preprocess=preprocess, postprocess=lambda y, _: y + state.offset)
    assert run.read("output").tolist() == list(range(8))


@pytest.mark.frameworks
def test_paddle_standing_in_for_torch_is_no_obstacle():
    code = """
        import paddle, numpy as np, isoeval
        paddle.enable_compat()
        import torch
        print(len(isoeval.evaluate(paddle.nn.Linear(2, 2), np.ones((5, 2), "float32"), batch_size=2)))
    """
    assert run_python(code).stdout == "5\n"
