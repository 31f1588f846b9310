"""Seeded random programs on several streams, each correct under PyTorch's rule for freed memory.

The rule: a dropped tensor may still be in use on any stream, provided that this stream was given to
`record_stream`, or that the tensor's own stream waits for it before it next uses new memory.

Every element of a tensor has one value, and each use of a tensor waits for the use before. So the
value that each read must see is known here, with no GPU.
"""

import random
from dataclasses import dataclass, field
from itertools import count

MIB = 1 << 20
STREAMS = 6
POOLS = 2
ELEMENT_BYTES = 4
SHORTEST = 128

PHASES = 4
STEPS_A_PHASE = 25
# One program in this many is large enough to leave the small pages.
LARGE_EVERY = 16


@dataclass
class Program:
    # Phases follow each other. The threads of a phase run at once, each a list of steps. A step is
    # the name of a method of `interpreter.Interpreter`, and its arguments.
    phases: list = field(default_factory=list)
    # What each read must see.
    expected: list = field(default_factory=list)
    # The most bytes to hold, or None.
    cap: int | None = None


@dataclass
class Tensor:
    name: int
    size: int
    owner: int
    last_user: int
    value: int
    graph: int | None = None


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.program = Program()
        self.names = count()
        self.tensors = []
        self.streams = self.random.sample(range(STREAMS), self.random.randint(2, STREAMS))
        megabytes = 700 if seed % LARGE_EVERY == 0 else self.random.randint(32, 96)
        self.budget = megabytes * MIB

    def generate(self):
        actions = {
            self.create: 30,
            self.use: 12,
            self.use_slowly_and_drop: 14,
            self.drop_any: 8,
            self.synchronize: 3,
            self.empty_cache: self.random.choice([0, 3]),
            self.drop_pool: 1,
            self.use_graph: self.random.choice([0, 8]),
        }
        for _ in range(PHASES):
            self.program.phases.append([[] for _ in range(self.random.choice([1, 1, 2, 3]))])
            for action in self.random.choices(list(actions), actions.values(), k=STEPS_A_PHASE):
                (action if self.tensors else self.create)()
        self.program.phases.append([[]])
        for tensor in self.tensors:
            self.read(tensor, tensor.owner)
        if self.random.random() < 0.5:
            self.program.cap = self.budget + self.budget // 8
        return self.program

    def emit(self, stream, *step):
        """One thread takes all the steps of a stream's tensors, so that they stay in order."""
        threads = self.program.phases[-1]
        threads[self.streams.index(stream) % len(threads)].append(step)

    def expect(self, value):
        self.program.expected.append(value)
        return len(self.program.expected) - 1

    def milliseconds(self):
        return self.random.randint(2, 6)

    def create(self):
        largest = self.random.choice([MIB, self.budget // 12, self.budget // 3, self.budget // 3])
        length = self.random.randint(SHORTEST, largest // ELEMENT_BYTES)
        size = length * ELEMENT_BYTES
        while sum(tensor.size for tensor in self.tensors) + size > self.budget:
            self.drop_any()
        name, owner = next(self.names), self.random.choice(self.streams)
        pool = self.random.randrange(POOLS) if self.random.random() < 0.1 else None
        tensor = Tensor(name, size, owner, owner, value=(name + 1) << 10)
        self.tensors.append(tensor)
        self.emit(owner, "create", name, length, owner, pool, tensor.value)

    def hand_over(self, tensor, stream):
        if self.random.random() < 0.5:
            self.emit(tensor.owner, "wait_stream", stream, tensor.last_user)
        else:
            self.emit(tensor.owner, "wait_for_last_use", stream, tensor.name)
        tensor.last_user = stream

    def read(self, tensor, stream, delay=0):
        self.hand_over(tensor, stream)
        if delay:
            self.emit(tensor.owner, "delay", stream, delay)
        self.emit(tensor.owner, "read", stream, tensor.name, self.expect(tensor.value))
        if self.random.random() < 0.4:
            tensor.value += 1
            self.emit(tensor.owner, "write", stream, tensor.name, tensor.value)

    def use(self):
        delay = self.milliseconds() if self.random.random() < 0.2 else 0
        self.read(self.random.choice(self.tensors), self.random.choice(self.streams), delay)

    def use_slowly_and_drop(self):
        tensor = self.random.choice(self.tensors)
        self.read(tensor, self.random.choice(self.streams), self.milliseconds())
        self.drop(tensor)

    def drop_any(self):
        self.drop(self.random.choice(self.tensors))

    def drop(self, tensor):
        self.tensors.remove(tensor)
        if tensor.graph is not None:
            self.emit(tensor.owner, "drop_graph", tensor.graph)
        # Recording another stream than the last user's does not excuse the owner from waiting.
        recorded = self.random.choice(
            [None, None, tensor.last_user, self.random.choice(self.streams)]
        )
        if recorded is not None:
            self.emit(tensor.owner, "record_stream", tensor.name, recorded)
        if tensor.last_user not in (tensor.owner, recorded):
            if self.random.random() < 0.2:
                self.emit(tensor.owner, "wait_stream", tensor.owner, tensor.last_user)
            else:
                self.emit(tensor.owner, "wait_before_next_tensor", tensor.owner, tensor.name)
        self.emit(tensor.owner, "drop", tensor.name)

    def synchronize(self):
        stream = self.random.choice(self.streams)
        self.emit(stream, "synchronize", stream)

    def empty_cache(self):
        self.emit(self.random.choice(self.streams), "empty_cache")

    def drop_pool(self):
        self.emit(self.random.choice(self.streams), "drop_pool", self.random.randrange(POOLS))

    def use_graph(self):
        captured = [tensor for tensor in self.tensors if tensor.graph is not None]
        tensor = self.random.choice(captured if len(captured) >= 2 else self.tensors)
        if tensor.graph is None:
            tensor.graph = next(self.names)
            self.emit(tensor.owner, "capture", tensor.graph, tensor.name)
        stream = self.random.choice(self.streams)
        self.hand_over(tensor, stream)
        self.emit(tensor.owner, "delay", stream, self.milliseconds())
        slot = self.expect(tensor.value)
        self.emit(tensor.owner, "replay", stream, tensor.graph, tensor.name, slot)
        if self.random.random() < 0.3:
            self.emit(tensor.owner, "drop_graph", tensor.graph)
            tensor.graph = None


def generate(seed):
    return Generator(seed).generate()
