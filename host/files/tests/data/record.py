"""Records a snapshot with all that PyTorch 2.14 and later can put in one, from its own allocator.

usage: record.py FILE    (no kernel's result is needed, so the stand-in runtime will do)
"""

import sys

import torch

MIB = 1 << 20


def empty(mebibytes: int) -> torch.Tensor:
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


torch.cuda.memory._record_memory_history(context=None, record_pinned_host_memory=True)
torch.cuda.memory._set_memory_metadata("phase one")
pinned = torch.empty(4 * MIB, dtype=torch.uint8, pin_memory=True)

# The last 8 MiB of a free 200 MiB come back by address, beside a live 300 MiB.
empty(200)
first, placed = empty(192), empty(8)
address = placed.data_ptr()
placed.untyped_storage().resize_(0)
del first
live = empty(300)
placed.untyped_storage()._resize_with_addr_(8 * MIB, address)
torch.cuda.memory._annotate_tensor(live, "weights")

pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    empty(64)
torch.cuda.memory._dump_snapshot(sys.argv[1])
