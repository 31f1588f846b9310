"""Runs a program of `random_programs`, with whichever allocator is installed.

It only fills, copies and spins, so it runs on the stand-in too.
"""

import contextlib
import ctypes
import functools
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from random_programs import ELEMENT_BYTES, MIB, SHORTEST, STREAMS, generate
from support import KERNELS_RUN

CYCLES_A_MILLISECOND = 2_000_000
# A spinning kernel takes the GPU from the other processes, so longer delays sleep on the host.
LONGEST_SPIN = 3
# A read copies this many pieces, evenly spaced from the tensor's start to its end.
PIECES = 4
# A graph reads the start of its tensor, so that its pool is a small part of the cap.
LONGEST_GRAPH_INPUT = 3 * MIB // ELEMENT_BYTES


@dataclass
class Outcome:
    # The least and the greatest element that each read saw.
    reads: list
    met_the_cap: bool
    refusals: int


@functools.cache
def streams():
    """The default stream, the side streams, and last the one that captures."""
    return [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(STREAMS))]


def on(stream):
    return torch.cuda.stream(streams()[stream])


@functools.cache
def library(name):
    return ctypes.CDLL(name)


def sleep_on_host(stream, milliseconds):
    """Holds up a stream with a host function, which needs no lock of Python's."""
    launch, usleep = library("libcuda.so.1").cuLaunchHostFunc, library(None).usleep
    microseconds = ctypes.c_void_p(1000 * milliseconds)
    assert launch(ctypes.c_void_p(stream.cuda_stream), usleep, microseconds) == 0


class Interpreter:
    def __init__(self, program):
        self.program = program
        self.tensors, self.last_uses, self.pools, self.graphs = {}, {}, {}, {}
        self.owed_waits = defaultdict(list)
        shape = len(program.expected), PIECES, SHORTEST
        self.samples = torch.zeros(shape, dtype=torch.int32, device="cuda")
        # While any thread captures or uses a pool, PyTorch's allocator may forget a
        # `record_stream`, and cannot release memory. Other steps go on meanwhile.
        self.outside_scopes = threading.Lock()
        self.device_bytes = torch.cuda.get_device_properties().total_memory
        self.cap, self.cap_lock = self.device_bytes, threading.Lock()
        torch.cuda.synchronize()

    def run(self):
        torch.cuda.reset_accumulated_memory_stats()
        if self.program.cap:
            self.set_cap(torch.cuda.memory_reserved() + self.program.cap)
        with ThreadPoolExecutor(max(map(len, self.program.phases))) as threads:
            for phase in self.program.phases:
                list(threads.map(self.take, phase))
        torch.cuda.synchronize()
        self.set_cap(self.device_bytes)
        reads = [(min(row), max(row)) for row in self.samples.cpu().flatten(1).tolist()]
        stats = torch.cuda.memory_stats()
        return Outcome(reads, stats["num_alloc_retries"] > 0, stats["num_ooms"])

    def take(self, steps):
        for name, *arguments in steps:
            getattr(self, name)(*arguments)

    def set_cap(self, size):
        with self.cap_lock:
            self.cap = min(size, self.device_bytes)
            torch.cuda.set_per_process_memory_fraction(self.cap / self.device_bytes)

    @contextlib.contextmanager
    def uncapped(self):
        """Mere room under the cap would not do, as another thread could take it."""
        with self.cap_lock:
            torch.cuda.set_per_process_memory_fraction(1.0)
            yield
            torch.cuda.set_per_process_memory_fraction(self.cap / self.device_bytes)

    def empty(self, length):
        """Allocators need different amounts, so the cap rises until the request fits."""
        while True:
            try:
                return torch.empty(length, dtype=torch.int32, device="cuda")
            except torch.OutOfMemoryError:
                if self.cap == self.device_bytes:
                    raise
                self.set_cap(self.cap + self.cap // 8)

    def sample(self, tensor, slot):
        for index, piece in enumerate(self.samples[slot]):
            start = (len(tensor) - SHORTEST) * index // (PIECES - 1)
            piece.copy_(tensor[start : start + SHORTEST])

    def note_use(self, stream, name):
        self.last_uses[name] = streams()[stream].record_event()

    # The steps.

    def create(self, name, length, stream, pool, value):
        with on(stream):
            if pool is None:
                tensor = self.empty(length)
            else:
                with self.outside_scopes:
                    if pool not in self.pools:
                        self.pools[pool] = torch.cuda.MemPool()
                    with torch.cuda.use_mem_pool(self.pools[pool]):
                        tensor = self.empty(length)
            # As late as the rule allows: after the request, and before the first use.
            for event in self.owed_waits.pop(stream, []):
                streams()[stream].wait_event(event)
            self.tensors[name] = tensor.fill_(value)
        self.note_use(stream, name)

    def wait_stream(self, stream, other):
        streams()[stream].wait_stream(streams()[other])

    def wait_for_last_use(self, stream, name):
        streams()[stream].wait_event(self.last_uses[name])

    def wait_before_next_tensor(self, stream, name):
        self.owed_waits[stream].append(self.last_uses[name])

    def delay(self, stream, milliseconds):
        if milliseconds > LONGEST_SPIN and KERNELS_RUN:
            sleep_on_host(streams()[stream], milliseconds)
        else:
            with on(stream):
                torch.cuda._sleep(milliseconds * CYCLES_A_MILLISECOND)

    def write(self, stream, name, value):
        with on(stream):
            self.tensors[name].fill_(value)
        self.note_use(stream, name)

    def read(self, stream, name, slot):
        with on(stream):
            self.sample(self.tensors[name], slot)
        self.note_use(stream, name)

    def record_stream(self, name, stream):
        with self.outside_scopes:
            self.tensors[name].record_stream(streams()[stream])

    def drop(self, name):
        del self.tensors[name], self.last_uses[name]

    def synchronize(self, stream):
        streams()[stream].synchronize()

    def empty_cache(self):
        with self.outside_scopes:
            torch.cuda.empty_cache()

    def drop_pool(self, pool):
        with self.outside_scopes:
            self.pools.pop(pool, None)

    def capture(self, graph, name):
        """Captures a copy through a temporary. `torch.cuda.graph` would wait for the device."""
        source = self.tensors[name][:LONGEST_GRAPH_INPUT]
        with self.outside_scopes, on(STREAMS):
            captured = torch.cuda.CUDAGraph()
            # Newer releases allocate random state for each graph, and that cannot be tried again.
            with self.uncapped():
                captured.capture_begin(capture_error_mode="thread_local")
            temporary = self.empty(len(source)).copy_(source)
            output = self.empty(len(source)).copy_(temporary)
            captured.capture_end()
        self.graphs[graph] = captured, output

    def replay(self, stream, graph, name, slot):
        captured, output = self.graphs[graph]
        with on(stream):
            captured.replay()
            self.sample(output, slot)
        self.note_use(stream, name)

    def drop_graph(self, graph):
        with self.outside_scopes:
            del self.graphs[graph]


@functools.cache
def lasting_graph():
    """PyTorch allocates its random state for the first live graph. That must not meet a cap."""
    graph, target = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph, stream=streams()[STREAMS]):
        target.fill_(1)
    return graph


def run(seed):
    lasting_graph()
    outcome = Interpreter(generate(seed)).run()
    torch.cuda.empty_cache()
    return outcome
