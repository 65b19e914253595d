"""The way to a GPU, with stand-ins for CUDA that note each call. tests/loading/test_cuda.py runs the real thing."""

import gc
import threading
from contextlib import contextmanager, nullcontext
from itertools import count, islice

import numpy as np
import pytest
import torch
from episodes import assert_same

from rl_prep import EpisodeDataset, Loader, Windows, derive, shard
from rl_prep.batches import buffers
from rl_prep.core import tasks
from rl_prep.core.streams import Stream
from rl_prep.loading import device, iteration


class Cuda:
    """A copy reads its source only when its event ends, so memory that was used again too soon gives a wrong batch."""

    def __init__(self):
        self.calls, self.streams, self.pinned, self.pinned_later = [], 0, [], []
        self.numbers, self.queued, self.events, self.is_aside = count(), [], [], False

    def stream(self, _):
        self.streams += 1
        return self

    @contextmanager
    def aside(self, _):
        self.is_aside = True
        yield
        self.is_aside = False

    def allocate(self, _, size):
        self.pinned.append(memory := np.empty(size, np.uint8))
        return memory

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - memory.ctypes.data < len(memory) for memory in self.pinned)

    def pin(self, tensor):
        if self.is_pinned(tensor):
            return tensor
        self.pinned_later.append(tensor.nbytes)
        return tensor.clone()

    def copy(self, tensor, non_blocking):
        assert non_blocking and self.is_aside and threading.current_thread() is threading.main_thread()
        source = np.ctypeslib.as_array((np.ctypeslib.ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr()))
        self.queued.append((source, target := torch.empty_like(tensor)))
        return target

    def record_event(self):
        self.events.append(event := Event(self, next(self.numbers), self.queued))
        self.queued = []
        self.calls.append(f"copy {event.number}")
        return event

    def wait_event(self, event):
        self.calls.append(f"wait {event.number}")
        event.end()


class Event:
    def __init__(self, cuda, number, copies):
        self.cuda, self.number, self.copies = cuda, number, copies

    def end(self):
        while self.copies:
            source, target = self.copies.pop()
            target.view(torch.uint8).numpy().reshape(-1)[:] = source

    def query(self):
        return not self.copies

    def synchronize(self):
        self.cuda.calls.append(f"synchronize {self.number}")
        for event in self.cuda.events[: self.number + 1]:
            event.end()


@pytest.fixture
def cuda(monkeypatch):
    cuda, real = Cuda(), torch.Tensor.to
    stand_ins = {"device_count": lambda: 1, "current_device": lambda: 0, "device": nullcontext}
    stand_ins |= {"Stream": cuda.stream, "stream": cuda.aside, "current_stream": lambda _: cuda}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(device, "_pinned", cuda.allocate)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: cuda.pin(tensor))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(
        torch.Tensor,
        "to",
        lambda tensor, to, **how: cuda.copy(tensor, **how) if isinstance(to, torch.device) else real(tensor, to),
    )
    return cuda


def settle(batches):
    """As a model's step does, which gives the threads time."""
    for future in batches._pending:
        future.result()


@pytest.mark.parametrize("kind", ["store", "compact", "ready-made"])
def test_frames_are_filled_into_pinned_memory_and_arrive_whole(kind, doom, cuda, tmp_path):
    made = {"compact": {"compact": True}, "ready-made": {"batch_size": 2, "dtype": "uint8", "context": 2}}
    folder = doom if kind == "store" else shard(doom, tmp_path / "shards", **made[kind])
    data = folder if kind == "ready-made" else EpisodeDataset(folder, Windows(context=2))
    on_gpu, on_cpu = Loader(data, 2, device="cuda", workers=2), Loader(data, 2)
    for _ in range(2):
        for batch, expected in zip(islice(on_gpu, 40), on_cpu, strict=False):
            assert_same(batch, expected)
    assert cuda.streams == 1
    assert cuda.pinned and max(cuda.pinned_later) < 100
    assert len(cuda.pinned) <= 16


def test_the_next_copy_is_under_way_while_the_model_works(store, cuda):
    batches = iter(Loader(store, 4, device="cuda", workers=1, resize=8))
    next(batches)
    for _ in range(5):
        settle(batches), next(batches), cuda.calls.append("model")
    assert cuda.calls[-6:] == ["copy 5", "wait 4", "model", "copy 6", "wait 5", "model"]


def test_a_copy_that_is_under_way_ends_before_its_memory_goes(store, cuda):
    batches = iter(Loader(store, 4, device="cuda", workers=1, resize=8))
    for _ in range(4):
        next(batches), settle(batches)
    del batches
    gc.collect()
    assert cuda.calls[-1] == "synchronize 4"


def test_a_loop_that_outruns_the_bus_waits(store, cuda, monkeypatch):
    monkeypatch.setattr(Event, "query", lambda event: f"synchronize {event.number}" in cuda.calls)
    list(islice(Loader(store, 2, device="cuda", workers=0, resize=8), 6))
    assert [call for call in cuda.calls if call[0] == "s"][:2] == ["synchronize 0", "synchronize 1"]
    assert cuda.calls.index("synchronize 0") == cuda.calls.index("copy 3") - 1


def test_bfloat16_values_are_never_widened(store, cuda, tmp_path, monkeypatch):
    def latents(batch):
        return (batch["step"][:, None] / 3).expand(-1, 4096).bfloat16()

    data = EpisodeDataset(derive(store, tmp_path / "z", name="z", function=latents), Windows(context=0, obs="z"))
    widened, real = [], Stream.from_carrier
    monkeypatch.setattr(
        Stream,
        "from_carrier",
        lambda stream, rows: widened.append(len(rows) * stream.is_bfloat16) or real(stream, rows),
    )
    batch = next(iter(Loader(data, 5, device="cuda")))
    assert torch.equal(batch["observations"][:, 0], latents(batch)) and batch["observations"].dtype == torch.bfloat16
    assert max(widened) <= 1  # the row for padding


@pytest.mark.parametrize(("batches_of_room", "ahead"), [(0.5, 2), (4.5, 4), (100, 10)])
def test_prefetching_is_bounded_in_bytes(batches_of_room, ahead, doom, monkeypatch):
    monkeypatch.setattr(iteration, "AHEAD_BYTES", int(batches_of_room * 3 * 240 * 320))
    data = EpisodeDataset(doom, Windows(context=0), dtype="uint8")
    batches = iter(Loader(data, 1, workers=8, cache=0))
    next(batches), next(batches)
    assert len(batches._pending) + 1 == ahead


@pytest.mark.parametrize(
    ("own", "launcher", "ranks", "threads"), [(64, 64, 1, 16), (64, 64, 8, 8), (4, 32, 8, 4), (2, 2, 8, 1)]
)
def test_a_machines_ranks_share_its_cores(own, launcher, ranks, threads, doom, monkeypatch):
    monkeypatch.setattr(tasks, "cores", lambda process=0: launcher if process else own)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert Loader(doom, 2)._start().workers == threads


def test_buffers_of_many_sizes_are_all_used_again():
    sizes = []
    memory = buffers.Buffers(lambda size: sizes.append(size) or np.empty(size, np.uint8))
    for megabytes in [1, 2, 3, 4, 5, 6, 7, 7.1] * 3:
        memory.empty((int(megabytes * 2**20),), np.dtype(np.uint8))
    assert len(sizes) == 8


def test_memory_of_sizes_that_are_out_of_use_is_given_back(monkeypatch):
    monkeypatch.setattr(buffers, "_SPARE_BYTES", 10 << 20)
    memory = buffers.Buffers()
    for megabytes in range(1, 9):
        memory.empty((megabytes << 20,), np.dtype(np.uint8))
    assert sum(size * len(idle) for size, idle in memory._idle.items()) <= 18 << 20
