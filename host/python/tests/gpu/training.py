"""Trains a small model under FSDP or DDP, with kernels that give the same bits every time."""

import contextlib
import functools
import gc
import os
import random
from dataclasses import dataclass

import torch
import torch._dynamo  # Optimizers import it. Done here, every forked process shares that work.
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

DEVICE = "cuda"


@dataclass(frozen=True)
class Size:
    width: int
    blocks: int
    most_rows: int
    steps: int


@dataclass(frozen=True)
class Variant:
    # A side stream copies each batch from the host.
    prefetch: bool = False
    # FSDP keeps parameters and gradients on the host, and DDP activations.
    offload: bool = False
    # Cycles before each optimizer step, which stand for a slower optimizer.
    delay: int = 0
    # The host waits for each optimizer step, so nothing is freed while it is in use.
    wait: bool = False
    empty_cache: bool = False


@dataclass(frozen=True)
class Rank:
    backend: str
    index: int
    of: int
    # A file through which the ranks find each other.
    meeting_place: str


@functools.cache
def join(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    # Those fills are uses of new memory that an ordinary job does not make.
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.set_num_threads(2)
    torch.cuda.set_device(0)
    store = dist.FileStore(rank.meeting_place, rank.of)
    dist.init_process_group(rank.backend, store=store, rank=rank.index, world_size=rank.of)


@functools.cache
def host_rows(size, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size.most_rows, size.width, generator=generator).pin_memory()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, rows):
        return rows + self.layers(rows)


def offloaded_activations():
    """Copies saved tensors out and back on a side stream. Those that come back are not recorded."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def send(tensor):
        side.wait_stream(main)
        tensor.record_stream(side)
        with torch.cuda.stream(side):
            return tensor.to("cpu", non_blocking=True)

    def fetch(saved):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            tensor = saved.to(DEVICE, non_blocking=True)
        main.wait_stream(side)
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(send, fetch)


# Each of these gives the wrapped model, and the context for its forward passes.


def with_fsdp2(model, offload):
    # The default mesh would put NCCL beside gloo, and NCCL refuses two ranks on one GPU.
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
    for part in [*model, model]:
        fsdp.fully_shard(part, mesh=mesh, mp_policy=precision, offload_policy=policy)
    return model, contextlib.nullcontext()


def with_fsdp1(model, offload):
    wrapped = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32),
        cpu_offload=fsdp.CPUOffload(offload),
        device_id=next(model.parameters()).device,
    )
    return wrapped, contextlib.nullcontext()


def with_ddp(model, offload):
    context = offloaded_activations() if offload else contextlib.nullcontext()
    return nn.parallel.DistributedDataParallel(model), context


def checksum(parameter):
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return local.detach().view(torch.int32).sum().item()


def train(rank, wrap, size, variant):
    """Gives the losses, and a checksum of the bits of each of this rank's weights."""
    join(rank)
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = nn.Sequential(*(Block(size.width) for _ in range(size.blocks)))
    model, forward_context = wrap(model, variant.offload)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    main = torch.cuda.current_stream()
    copies = torch.cuda.Stream() if variant.prefetch else main
    lengths, losses = random.Random(rank.index), []
    for _ in range(size.steps):
        length = lengths.randrange(size.most_rows // 4, size.most_rows)
        with torch.cuda.stream(copies):
            batch = host_rows(size, rank.index)[:length].to(DEVICE, non_blocking=True)
        if variant.prefetch:
            main.wait_stream(copies)
            batch.record_stream(main)
        with forward_context:
            loss = model(batch).float().square().mean()
        loss.backward()
        losses.append(loss.item())
        torch.cuda._sleep(variant.delay)
        optimizer.step()
        if variant.wait:
            torch.cuda.synchronize()
        optimizer.zero_grad()
        if variant.empty_cache:
            torch.cuda.empty_cache()
    return losses, [checksum(parameter) for parameter in model.parameters()]
