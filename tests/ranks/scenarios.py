"""What each rank does in the tests. A scenario passes if no assertion in it fails."""

import functools
import os
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import isoeval
from isoeval import DataError, RankError, ResultsAccumulator, evaluate
from tests.support import samples

X, Y = samples(101)


def start(engine):
    """Initialise the group as a user's program does, and return this rank and the number of ranks."""
    if engine == "numpy":
        from mpi4py import MPI

        return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    dist = __import__(engine).distributed
    if engine == "paddle":
        dist.init_parallel_env()
        return dist.get_rank(), dist.get_world_size()
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    dist.init_process_group("gloo", f"file://{FOLDER}/group", rank=rank, world_size=size)
    return rank, size


def own(array):
    return isoeval.convert(array, ENGINE)


def host(tensor):
    return isoeval.convert(tensor, "numpy")


def accumulated(size, index, dst=None, **fields):
    accumulator = ResultsAccumulator(size, timeout=60)
    if len(index):
        accumulator.update(index=index, **fields)
    return accumulator.accumulate(dst)


def sampled(size):
    """Return this rank's indices from the framework's own distributed sampler."""
    if ENGINE == "torch":
        from torch.utils.data import DistributedSampler

        return list(DistributedSampler(range(size), SIZE, RANK))
    if ENGINE == "paddle":
        from paddle.io import DistributedBatchSampler

        return [i for batch in DistributedBatchSampler(range(size), 2, SIZE, RANK, shuffle=True) for i in batch]
    return np.resize(np.arange(size), -(-size // SIZE) * SIZE)[RANK::SIZE].tolist()


def accumulating():
    index = np.resize(np.arange(5), 6)[RANK::SIZE]
    result = host(accumulated(5, index, preds=own(np.where(index == 0, 9, index)), target=own(index)))
    assert (len(result["preds"]), np.mean(result["preds"] == result["target"])) == (5, 0.8)

    index = np.arange(7)[RANK::SIZE]
    assert accumulated(None, index, preds=index * 2)["preds"].tolist() == list(range(0, 14, 2))
    for size in range(1, 10):
        index = np.array(sampled(size), "int64")
        assert host(accumulated(size, index, preds=own(index * 2))["preds"]).tolist() == list(range(0, 2 * size, 2))

    result = accumulated(3, [2, 0, 1] if RANK == SIZE - 1 else [], preds=own(np.float16([2, 0, 1])))
    assert isoeval.backend_of(result["preds"]).name == ENGINE
    assert (host(result["preds"]).dtype, host(result["preds"]).tolist()) == ("float16", [0, 1, 2])

    index, names = np.arange(3)[RANK::SIZE], ["a.jpg", "猫.png", ""]
    arrays = {str(d): np.array([1, 0, -3]).astype(d) for d in (bool, ml_dtypes.bfloat16, "int16", "complex64")}
    uneven = [np.ones((i, 2), "int8") for i in range(3)]
    fields = {"name": [names[i] for i in index], "uneven": [uneven[i] for i in index]}
    result = accumulated(3, index, dst=SIZE - 1, **fields, **{name: own(a[index]) for name, a in arrays.items()})
    expected = {"index": np.arange(3), "name": names, "uneven": uneven, **arrays} if RANK == SIZE - 1 else None
    assert isoeval.fingerprint(result) == isoeval.fingerprint(expected)

    with pytest.raises(DataError, match="missing: 1"):
        accumulated(3, [0, 2][RANK::SIZE], preds=[0, 2][RANK::SIZE])
    with pytest.raises(DataError, match="Index 0 came twice"):
        accumulated(1, [0, 0][RANK::SIZE], target=[4, 5][RANK::SIZE])
    if SIZE > 1:
        with pytest.raises(DataError, match="'preds' is float32 on rank 0 but float64 on rank 1"):
            accumulated(SIZE, [RANK], preds=own(np.zeros(1, "float64" if RANK else "float32")))
        with pytest.raises(DataError, match="'extra' is int64 on rank 0 but missing on rank 1"):
            accumulated(SIZE, [RANK], preds=[0], **({} if RANK else {"extra": [0]}))
        with pytest.raises(RankError, match="same dst"):
            isoeval.gather(1, dst=RANK)

    accumulator = ResultsAccumulator(200, max_bytes="16MiB")
    for number in range(RANK, 200, SIZE):
        accumulator.update([199 - number], preds=own(np.full((1, 2**18), 199 - number, "float32")))
        assert accumulator._store.nbytes <= 16 * 2**20
    seen = [(b["index"].tolist(), host(b["preds"]).mean(1).tolist()) for b in accumulator.batches(3)]
    assert [i for index, _ in seen for i in index] == [v for _, values in seen for v in values] == list(range(200))

    assert isoeval.gather({"rank": RANK, "x": [None] * RANK}) == [{"rank": r, "x": [None] * r} for r in range(SIZE)]
    assert isoeval.gather(RANK, group=False) == [RANK]
    for part in (evaluating, writing, subgroup):
        part()


def wobbly(x):
    """Depends on the batch, as a framework's rounding does."""
    return x[:, :3] + x.sum() * np.float32(1e-3)


def evaluating():
    options = {"metrics": ["accuracy", "top2", lambda y, p: float(p.sum())], "batch_size": 8}
    alone = evaluate(wobbly, (X, Y), group=False, **options)
    for data, out in (((X, Y), None), (list(zip(X, Y, strict=True)), FOLDER / "run")):
        run = evaluate(wobbly, data, out=out, **options)
        assert run.metrics == alone.metrics
        assert isoeval.assert_same(alone, run, tolerance=0).inputs == "same"
    assert len(evaluate(wobbly, X[:1])) == 1

    assert len(evaluate(wobbly, (X, Y), limit=9, batch_size=2)) == 9
    isoeval.assert_same(alone, evaluate(wobbly, zip(X, Y, strict=True), **options), tolerance=0)

    index = np.array(sampled(101))
    expected = evaluate(lambda x: x, (X, Y), metrics="accuracy", group=False).metrics
    for data in ([{"index": index, "x": X[index], "y": Y[index]}], {"index": index, "x": X[index], "y": Y[index]}):
        assert evaluate(lambda x: x, data, metrics="accuracy").metrics == expected
    if SIZE > 1:
        with pytest.raises(isoeval.IsoevalError, match="need an 'index'"):
            evaluate(wobbly, [X])
        with pytest.raises(DataError, match="data differs between rank 0"):
            evaluate(wobbly, X[RANK::SIZE][:30])
    if ENGINE == "torch":
        import torch

        torch.manual_seed(0)
        net, dataset = torch.nn.BatchNorm1d(4), torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        for sampler in (torch.utils.data.DistributedSampler(dataset), sampled(101)):
            loader = torch.utils.data.DataLoader(dataset, 64, sampler=sampler)
            run = evaluate(torch.nn.parallel.DistributedDataParallel(net), loader)
            isoeval.assert_same(run, evaluate(net, dataset, batch_size=64, group=False), tolerance=0)


def writing():
    with isoeval.NpzWriter(FOLDER / "written") as writer:
        writer.write(index=range(RANK, 3 * SIZE, SIZE), outputs={"x": own(np.arange(RANK, 3 * SIZE, SIZE))})
    assert isoeval.open_run(FOLDER / "written").read("x").tolist() == list(range(3 * SIZE))
    with pytest.raises(isoeval.IsoevalError, match="not empty"):
        isoeval.NpzWriter(FOLDER / "written")
    if SIZE > 1:
        with pytest.raises((RankError, KeyError), match="boom"), isoeval.NpzWriter(FOLDER / "broken") as writer:  # noqa: PT012
            writer.write(index=[RANK], outputs={"x": [RANK]})
            if RANK == 1:
                raise KeyError("boom")
        assert not isoeval.open_run(FOLDER / "broken").complete


def subgroup():
    if SIZE < 3:
        return
    if ENGINE == "numpy":
        group = sys.modules["mpi4py.MPI"].COMM_WORLD.Split(min(RANK, 1))
    else:
        group = sys.modules[f"{ENGINE}.distributed"].new_group([1, 2])
    if RANK:
        assert (isoeval.gather(own(np.full(5000, RANK)), group=group, dst=1) is None) == (RANK == 1)
        assert [int(tensor[0]) for tensor in isoeval.gather(own(np.full(5000, RANK)), group=group)] == [1, 2]
    assert isoeval.gather(RANK) == [0, 1, 2]


def endless(fault):
    """Evaluate for ten minutes, unless a fault on rank 1 ends it."""
    calls = []

    def model(x):
        calls.append(time.sleep(0.05))
        if RANK == 1 and len(calls) == 3:
            fault()
        return x

    evaluate(model, np.zeros((24_000 * SIZE, 1)), batch_size=2, out=FOLDER / "run")


class Cropped:
    """A dataset with a random transform."""

    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, place):
        return np.random.default_rng().random(2), self.labels[place]


class NumberedCrops(Cropped):
    def __getitem__(self, place):
        return dict(zip(["x", "labels"], super().__getitem__(place), strict=True), index=place)


def other_models():
    library = __import__("paddle" if ENGINE == "paddle" else "torch")
    norm = (library.nn.BatchNorm1D if ENGINE == "paddle" else library.nn.BatchNorm1d)(4)
    mean = host(norm._mean if ENGINE == "paddle" else norm.running_mean)
    right = evaluate(norm, X, group=False).read("output")
    if ENGINE == "torch":  # Training leaves each rank of a data-parallel wrapper with statistics of its own.
        wrapped = library.nn.parallel.DistributedDataParallel(norm)
        mean += RANK
        np.testing.assert_array_equal(evaluate(wrapped, X).read("output"), right)
        assert mean.tolist() == [RANK] * 4
    mean[:] = RANK
    holder = type("Holder", (), {"net": norm})
    lazily = functools.cache(lambda: holder.net)
    for model in (norm, lambda x: norm(x), lambda x: lazily()(x)):
        with pytest.raises(isoeval.ModelError, match="weights differ between rank 0 and rank 1"):
            evaluate(model, X, backend=library.__name__)

    def batches(starts):
        return ({"index": np.arange(start, start + 10), "x": X[start : start + 10]} for start in starts)

    def interrupted():
        yield from batches([0, 10])
        raise KeyboardInterrupt

    if RANK == 0:
        with pytest.raises(KeyboardInterrupt):
            evaluate(lambda x: x, interrupted(), out=FOLDER / "run", group=False)
    isoeval.gather(None)
    # Only rank 0 meets stored samples, and yet rank 1 must keep no row of the changed model.
    with pytest.raises(isoeval.IsoevalError, match="The model has changed"):
        evaluate(lambda x: -x, batches([[0, 10], [20, 30]][RANK]), out=FOLDER / "run", resume=True)
    assert not list((FOLDER / "run").glob(f"*-a1-r{RANK}*"))


def uneven_data():
    order = np.arange(100)
    order[[10, 11]] = order[[10, 11]] if RANK == 0 else order[[11, 10]]
    with pytest.raises(DataError, match="The data differs between rank 0"):
        evaluate(lambda x: x, (X[order], Y[order]))
    with pytest.raises(DataError, match="differ each time they are loaded"):
        evaluate(lambda x: x, Cropped([0] * 9))
    assert len(evaluate(lambda x: x, NumberedCrops([0] * 9), batch_size=3)) == 9
    # Rank 1's only batch has two rows of two values, which could as well be two outputs.
    assert evaluate(lambda x: [row[:2] for row in x], X[:34]).read("output").tolist() == X[:34, :2].tolist()
    with pytest.raises(DataError, match="ignore=1"):
        evaluate(lambda x: x, (X, Y), metrics=f"accuracy,ignore={RANK}")
    if ENGINE == "torch":
        import torch

        wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4))
        for model in (wrapped.forward, torch.compile(wrapped, backend="eager")):
            assert len(evaluate(model, X[:5], timeout=20)) == 5


def leaving_rank():
    accumulator = ResultsAccumulator()
    if RANK == 1:
        sys.exit("no checkpoint")
    accumulator.accumulate()


def pairing():
    """Paddle's gloo meets under the keys "0" and "1". Groups that share them dial each other's stale addresses."""
    store = __import__("paddle").base.core.create_or_get_global_tcp_store()
    before = [store.get(key) for key in "01"]
    time.sleep(0.2 * RANK)
    assert isoeval.gather(RANK, timeout=60) == list(range(SIZE))
    assert [store.get(key) for key in "01"] == before
    isoeval.gather(None, timeout=60)


def failing_model():
    endless(lambda: 1 / 0)


def killed_rank():
    endless(lambda: os.kill(os.getpid(), 9))


def failing_loop():
    accumulator = ResultsAccumulator()
    accumulator.update([RANK], preds=[1 // (RANK - 1)])
    accumulator.accumulate()


def absent_rank():
    if RANK == 1:
        while not (FOLDER / "raised").exists():
            time.sleep(0.1)
        return
    try:
        ResultsAccumulator(timeout=2).accumulate()
    finally:
        (FOLDER / "raised").touch()


def stuck_model():
    def model(x):
        while RANK == 1 and not (FOLDER / "raised").exists():
            time.sleep(0.1)
        return x

    try:
        evaluate(model, X, timeout=3)
    finally:
        (FOLDER / "raised").touch()


if __name__ == "__main__":
    ENGINE, FOLDER = sys.argv[1], Path(sys.argv[3])
    RANK, SIZE = start(ENGINE)
    globals()[sys.argv[2]]()
