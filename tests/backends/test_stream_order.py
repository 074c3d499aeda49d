"""The order of streams and buffers in torch's overlapped copies, on a model of CUDA that runs on the CPU.

Each stream does its work as late as CUDA's rules allow: only when something waits for it. test_streams.py has the
same hazards on a GPU.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from isoeval_torch import transfers

DEVICE = "cuda:0"


class Stream:
    def __init__(self):
        self.work, self.done = [], 0

    def record_event(self):
        return Event(self, len(self.work))

    def wait_event(self, event):
        self.work.append(event.synchronize)


class Event:
    def __init__(self, stream, place):
        self.stream, self.place = stream, place

    def synchronize(self):
        while self.stream.done < self.place:
            self.stream.done += 1
            with torch._C.DisableTorchFunction():
                self.stream.work[self.stream.done - 1]()


class LateCuda(torch.overrides.TorchFunctionMode):
    """Stands for ``torch.cuda``, and says where each tensor is. New memory holds NaN until a copy has run."""

    def __init__(self):
        super().__init__()
        self.current, self.side = Stream(), Stream()
        self.places, self.readers = {}, []

    def current_stream(self, device=None):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def put(self, place, tensor):
        self.places[tensor.untyped_storage().data_ptr()] = place, tensor
        return tensor

    def place_of(self, tensor):
        return self.places.get(tensor.untyped_storage().data_ptr(), ["pageable"])[0]

    def queued_copy(self, target, source):
        self.current.work.append(lambda: target.copy_(source))
        return target

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(getattr(func, "__self__", None), "__name__", None)
        name = name if func.__name__ == "__get__" else func.__name__
        if kwargs.pop("pin_memory", False):
            return self.put("pinned", func(*args, **kwargs).fill_(torch.nan))
        place = self.place_of(args[0]) if args and isinstance(args[0], torch.Tensor) else None
        facts = {"is_cuda": place == DEVICE, "is_cpu": place != DEVICE, "is_pinned": place == "pinned"}
        if name in facts:
            return facts[name]
        if name == "to" and DEVICE in (place, args[1]):
            dtype = args[1] if isinstance(args[1], torch.dtype) else None
            source = args[0].clone() if place == "pageable" else args[0]  # CUDA reads pageable memory at once.
            return self.queued_copy(self.put(DEVICE, torch.full_like(source, torch.nan, dtype=dtype)), source)
        if name == "copy_" and self.place_of(args[1]) == DEVICE:
            return self.queued_copy(*args)
        return func(*args, **kwargs)


@pytest.fixture
def late(monkeypatch):
    with LateCuda() as cuda:
        monkeypatch.setattr(transfers, "_cuda", cuda)
        monkeypatch.setattr(transfers, "_copy_stream", lambda device: cuda.side)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *pair: cuda.readers.append(pair))
        yield cuda


@pytest.mark.parametrize("place", ["pageable", "pinned"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_batches_in_one_refilled_buffer_keep_their_values_there_and_back(late, place, dtype):
    copies, buffer, uploads = transfers.TorchTransfers(), late.put(place, torch.empty(4)), []
    for number in range(3):
        uploads.append(copies.upload(buffer.fill_(number), DEVICE, dtype))
    buffer.fill_(-1)
    downloads = [copies.download(arrived()) for arrived in uploads]
    assert [arrived().tolist() for arrived in downloads] == [[number] * 4 for number in range(3)]


def test_an_upload_waits_for_no_work_of_the_model_and_holds_its_memory_for_it(late):
    late.current.work.append(pytest.fail)
    arrived = transfers.TorchTransfers().upload(late.put("pinned", torch.ones(4)), DEVICE, "float32")
    arrived()
    assert (late.current.done, late.side.done) == (0, 1)
    assert [stream for _, stream in late.readers] == [late.current]


def test_a_download_comes_between_two_calls_that_write_one_buffer(late):
    copies, output, downloads = transfers.TorchTransfers(), late.put(DEVICE, torch.zeros(4)), []
    for number in range(1, 4):
        late.current.work.append(lambda number=number: output.fill_(number))
        downloads.append(copies.download(output))
    assert late.current.done == 0
    assert [arrived().tolist() for arrived in reversed(downloads)] == [[3] * 4, [2] * 4, [1] * 4]


def test_downloaded_rows_keep_no_memory_pinned(late):
    rows = transfers.TorchTransfers().download(late.put(DEVICE, torch.ones(4)))()
    pinned = [tensor.numpy() for place, tensor in late.places.values() if place == "pinned"]
    assert [np.shares_memory(rows, own) for own in pinned] == [False]
