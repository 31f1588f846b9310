"""vLLM's own plugin loader, worker and sleep methods, over pagequilt's backend.

The engine, its configuration and its model runner are left out: they need kernels.
"""

import gc
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pagequilt
import pytest
import torch
from pagequilt._regions import Region
from support import MIB, device_free, filled, holds, set_limit, stat

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="there is no vLLM")


def start_worker(backend):
    """Does what vLLM's worker does, in its order, up to serving."""
    import vllm.platforms
    from vllm.platforms.interface import Platform, PlatformEnum

    # Its own CUDA platform loads its kernels, and is found through NVML.
    class Cuda(Platform):
        _enum, device_type, device_name = PlatformEnum.UNSPECIFIED, "cuda", "cuda"

        def is_cuda_alike(self):
            return True

    vllm.platforms._current_platform = Cuda()
    from vllm.config import set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm.v1.worker.gpu_worker import Worker

    worker = Worker.__new__(Worker)
    worker._sleep_mode_backend = None
    worker.model_config = SimpleNamespace(
        sleep_mode_backend=backend,
        enable_cumem_allocator=True,
        enable_nccl_comm_suspend=False,
        sleep_preserve_parameter_names=["kept"],
    )
    worker.vllm_config = SimpleNamespace(model_config=worker.model_config)
    model = torch.nn.Module()
    worker.model_runner = SimpleNamespace(model=model, get_draft_model=lambda: None)
    if backend != "pagequilt":
        return worker, None
    with set_current_vllm_config(worker.vllm_config):
        with worker._maybe_get_memory_pool_context("runtime"):
            runtime = filled(MIB, 1)
        with worker._maybe_get_memory_pool_context("weights"):
            model.weight = torch.nn.Parameter(filled(64 * MIB, 2), requires_grad=False)
            model.kept = torch.nn.Parameter(filled(MIB, 3), requires_grad=False)
            model.register_buffer("frequencies", filled(1000, 4))
    with worker._maybe_get_memory_pool_context("kv_cache"):
        cache = filled(128 * MIB, 5)
    return worker, SimpleNamespace(runtime=runtime, cache=cache, **model.state_dict())


def test_its_worker_sleeps_and_wakes_at_both_levels():
    worker, memory = start_worker("pagequilt")
    from vllm.device_allocator import get_mem_allocator_instance

    usage, free = get_mem_allocator_instance().get_current_usage(), device_free()
    worker.sleep(level=1)
    assert device_free() - free >= usage >= 194 * MIB
    worker.wake_up(["weights"])
    assert stat("paused_bytes") == 128 * MIB
    assert holds(memory.runtime, 1)
    assert holds(memory.weight, 2)
    worker.wake_up(["kv_cache"])
    assert stat("paused_bytes") == 0

    worker.sleep(level=2)
    worker.sleep(level=2)
    worker.wake_up()
    assert not holds(memory.weight, 2)
    assert holds(memory.runtime, 1)
    assert holds(memory.kept, 3)
    assert holds(memory.frequencies, 4)

    worker.discard(("kv_cache",))
    assert stat("paused_bytes") == 128 * MIB
    get_mem_allocator_instance().release_pools()
    del worker, memory
    _, memory = start_worker("pagequilt")
    assert holds(memory.cache, 5)


def test_what_a_failed_sleep_saved_does_not_come_back_after_a_later_one():
    worker, memory = start_worker("pagequilt")
    pause = Region.pause

    def fail_for_weights(region, **options):
        if region.name == "vllm.weights":
            raise RuntimeError("the driver failed")
        pause(region, **options)

    with (
        mock.patch.object(Region, "pause", fail_for_weights),
        pytest.raises(RuntimeError, match="the driver failed"),
    ):
        worker.sleep(level=2)
    memory.kept.fill_(6)
    worker.sleep(level=1)
    worker.wake_up()
    assert holds(memory.kept, 6)


def test_a_trainers_garbage_makes_way_for_a_wake():
    worker, memory = start_worker("pagequilt")
    worker.sleep(level=1)
    set_limit(256 * MIB)
    gc.disable()
    cycle = [filled(128 * MIB, 6)]
    cycle.append(cycle)
    del cycle
    worker.wake_up()
    assert holds(memory.weight, 2)


def test_an_engine_that_has_not_chosen_it_keeps_its_own_allocator():
    worker, _ = start_worker("cumem")
    from vllm.config import set_current_vllm_config
    from vllm.device_allocator import get_mem_allocator_instance
    from vllm.device_allocator.cumem import CuMemAllocator

    with set_current_vllm_config(worker.vllm_config):
        assert type(get_mem_allocator_instance()) is CuMemAllocator


@pytest.mark.uninstalled
def test_without_pagequilt_under_pytorch_the_plugin_only_offers_its_name():
    worker, _ = start_worker("cumem")
    from vllm.device_allocator.cumem import CuMemAllocator

    assert CuMemAllocator.get_instance.__module__ == CuMemAllocator.__module__
    assert torch.cuda.get_allocator_backend() == "native"
    worker.model_config.sleep_mode_backend = "pagequilt"
    with pytest.raises(pagequilt.Error, match="PAGEQUILT_ENABLE=1"):
        worker.wake_up()
