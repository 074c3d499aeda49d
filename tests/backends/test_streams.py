"""Rows stay with their samples whatever streams, graphs and buffers a program uses. These need a GPU."""

import time

import numpy as np
import pytest
import torch

import isoeval

pytestmark = pytest.mark.gpu
either_way = pytest.mark.parametrize("overlap", [None, True])


def occupy(milliseconds):
    """Queue work that takes about so long on the current stream."""
    torch.cuda._sleep(milliseconds * 1_500_000)


def slowly(x):
    occupy(8)
    time.sleep(0.003)
    return x.flatten(1)[:, ::1000].clone()


def assert_numbered(run, batches):
    rows = run.read("output")
    assert np.array_equal(rows, np.broadcast_to(np.arange(len(rows))[:, None] * batches // len(rows), rows.shape))


@either_way
def test_one_pinned_buffer_is_refilled_while_a_side_stream_is_current(cuda, overlap):
    def batches():
        buffer = torch.empty(4, 100_000, pin_memory=True)
        for number in range(30):
            time.sleep(0.003)
            yield buffer.fill_(number)

    with torch.cuda.stream(torch.cuda.Stream()):
        assert_numbered(isoeval.evaluate(slowly, batches(), backend="torch", device=cuda, overlap=overlap), 30)


@either_way
def test_a_loader_uploads_on_a_stream_of_its_own(cuda, overlap):
    def batches():
        own = torch.cuda.Stream()
        for number in range(30):
            time.sleep(0.003)
            with torch.cuda.stream(own):
                batch = torch.full((4, 100_000), float(number), device=cuda)
            torch.cuda.current_stream().wait_stream(own)
            yield batch

    assert_numbered(isoeval.evaluate(slowly, batches(), backend="torch", device=cuda, overlap=overlap), 30)


def test_a_model_captures_a_graph_while_data_is_loading(cuda):
    def captured(x):
        graph, given = torch.cuda.CUDAGraph(), torch.empty_like(x)
        with torch.cuda.graph(graph):
            time.sleep(0.02)
            result = given[:, :2] + 0
        given.copy_(x)
        graph.replay()
        return result.clone()

    rows = np.arange(12, dtype="float32").repeat(4)[:, None].repeat(2**20, axis=1)
    assert_numbered(isoeval.evaluate(captured, rows, backend="torch", device=cuda, batch_size=4), 12)


@either_way
def test_a_model_returns_one_buffer(cuda, overlap):
    result = torch.zeros(4, 3, device=cuda)

    def model(x):
        occupy(4)
        return result.copy_(x)

    rows = np.arange(20, dtype="float32").repeat(4)[:, None].repeat(3, axis=1)
    assert_numbered(isoeval.evaluate(model, rows, backend="torch", device=cuda, batch_size=4, overlap=overlap), 20)


@either_way
def test_a_run_in_memory_pins_only_a_few_batches(cuda, overlap):
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    rows = np.ones((512, 1), "float32")
    run = isoeval.evaluate(
        lambda x: x.repeat(1, 2**17), rows, backend="torch", device=cuda, batch_size=8, overlap=overlap
    )
    assert len(run) == 512
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before < 64 * 1024**2


@pytest.mark.parametrize("overlap", [False, True])
def test_an_accumulator_copies_before_its_buffer_is_written_again(cuda, overlap):
    accumulator, buffer = isoeval.ResultsAccumulator(overlap=overlap), torch.empty(4, 1000, device=cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(12):
            occupy(3)
            accumulator.update(preds=buffer.fill_(number)[:, ::2])
    assert accumulator.accumulate()["preds"][:, -1].tolist() == np.arange(12).repeat(4).tolist()


def test_a_hit_on_another_stream_has_the_value(cuda):
    sleep = torch.cuda._sleep

    @isoeval.memoize(isoeval.MemoryCache())
    def late(value):
        result = torch.zeros(2**20, device="cuda")
        sleep(400_000_000)
        return result.add_(value)

    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for value in (1, 2):  # The first round loads kernels and allocates, which makes the streams wait anyway.
        results = []
        for stream in streams:
            with torch.cuda.stream(stream):
                results.append(late(value))
        torch.cuda.synchronize()
        assert [own.unique().tolist() for own in results] == [[value]] * 2
    assert late.stats.hits == 2


def test_a_loader_runs_when_the_default_device_is_the_gpu(cuda):
    samples = torch.utils.data.TensorDataset(torch.arange(8.0)[:, None], torch.zeros(8))
    torch.set_default_device(cuda)
    try:
        run = isoeval.evaluate(torch.nn.Identity(), torch.utils.data.DataLoader(samples, batch_size=3))
    finally:
        torch.set_default_device(None)
    assert_numbered(run, 8)
