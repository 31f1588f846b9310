// The library's statistics and blocks, in PyTorch's structs.
#pragma once

#include "device.h"

namespace pagequilt {

inline c10::CachingAllocator::Stat convert(const pagequilt_gauge& gauge) {
  return {static_cast<int64_t>(gauge.current), static_cast<int64_t>(gauge.peak),
          static_cast<int64_t>(gauge.allocated), static_cast<int64_t>(gauge.freed)};
}

inline c10::CachingAllocator::StatArray convert(const pagequilt_by_size& gauges) {
  return {convert(gauges.all), convert(gauges.small_pool), convert(gauges.large_pool)};
}

inline DeviceStats statistics_of(Device& device) {
  const pagequilt_stats from = stats_of(device.allocator);
  DeviceStats to;
  to.allocation = convert(from.allocation);
  to.segment = convert(from.segment);
  to.active = convert(from.active);
  to.inactive_split = convert(from.inactive_split);
  to.allocated_bytes = convert(from.allocated_bytes);
  to.reserved_bytes = convert(from.reserved_bytes);
  to.active_bytes = convert(from.active_bytes);
  to.inactive_split_bytes = convert(from.inactive_split_bytes);
  to.requested_bytes = convert(from.requested_bytes);
  to.oversize_allocations = convert(from.oversize_allocations);
  to.oversize_segments = convert(from.oversize_segments);
  to.num_alloc_retries = static_cast<int64_t>(from.num_alloc_retries);
  to.num_ooms = device.refusals;
  to.num_sync_all_streams = static_cast<int64_t>(from.num_sync_all_streams);
  to.num_device_alloc = static_cast<int64_t>(from.num_device_alloc);
  to.num_device_free = static_cast<int64_t>(from.num_device_free);
  to.max_split_size = static_cast<int64_t>(from.max_split_size);
  release::add_statistics(to, device.rejections, device.pool_sizes.current());
  return to;
}

inline void add_block(Device& device, SegmentInfo& segment, const pagequilt_block_info& block) {
  const bool live = block.state == PAGEQUILT_BLOCK_LIVE;
  const bool active = block.state != PAGEQUILT_BLOCK_FREE;
  auto& added = segment.blocks.emplace_back();
  added.size = block.size;
  added.requested_size = block.requested;
  added.allocated = live;
  added.active = active;
  if (live) added.context_when_allocated = device.history.frames_of_block(block.address);
  segment.total_size += block.size;
  segment.requested_size += block.requested;
  segment.allocated_size += live ? block.size : 0;
  segment.active_size += active ? block.size : 0;
}

// A segment is a plain segment, or a run of mapped addresses. Any stream may have blocks in it, so
// it gets the stream of the first that has one. Call it inside `history.read`.
inline std::vector<SegmentInfo> segments_of(Device& device) {
  const std::vector<pagequilt_block_info> blocks = blocks_of(device.allocator);
  std::unordered_map<const void*, size_t> region_sizes;
  for (const pagequilt_block_info& block : blocks) region_sizes[block.region] += block.size;
  const bool is_exportable = !device.opened_with.is("exportable", "False");

  // In order of creation, and within a region in order of address.
  std::map<std::pair<uint64_t, size_t>, SegmentInfo> by_age;
  SegmentInfo* segment = nullptr;
  const void* open_region = nullptr;
  bool has_stream = false;
  for (const pagequilt_block_info& block : blocks) {
    if (block.state == PAGEQUILT_BLOCK_UNMAPPED) {
      open_region = nullptr;
      continue;
    }
    if (std::exchange(open_region, block.region) != block.region) {
      segment = &by_age[{block.region_serial, number(block.address)}];
      segment->device = device.index;
      segment->address = number(block.address);
      segment->is_large = !block.small;
      segment->is_expandable = block.page_size != 0;
      segment->owner_private_pool_id = device.pools.id_of(block.pool);
      segment->context_when_allocated = device.history.frames_of_segment(block.address);
      if (segment->is_expandable) {
        release::set_reservation(*segment, {number(block.region), region_sizes[block.region],
                                            block.page_size, is_exportable});
      }
      has_stream = false;
    }
    if (block.stream.id != 0 && !std::exchange(has_stream, true)) {
      segment->stream = native_stream(device.allocator, block.stream);
    }
    add_block(device, *segment, block);
  }

  // NCCL registers a pool's segments by these numbers, together with the other ranks. They count
  // within the pool, so that ranks agree whatever else each has allocated.
  std::map<MempoolId_t, int32_t> counts;
  std::vector<SegmentInfo> segments;
  for (auto& [age, each] : by_age) {
    release::set_creation_number(each, counts[each.owner_private_pool_id]++);
    segments.push_back(std::move(each));
  }
  std::sort(segments.begin(), segments.end(),
            [](const auto& left, const auto& right) { return left.address < right.address; });
  return segments;
}

inline std::vector<SegmentInfo> current_segments_of(Device& device) {
  std::vector<SegmentInfo> segments;
  device.history.read([&] { segments = segments_of(device); });
  return segments;
}

// A snapshot says what PyTorch's own settings are.
inline AllocatorConfigInfo pytorch_settings() {
  using Common = c10::CachingAllocator::AcceleratorAllocatorConfig;
  AllocatorConfigInfo settings{};
  settings.garbage_collection_threshold = Common::garbage_collection_threshold();
  settings.max_split_size = Common::max_split_size();
  settings.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
  settings.expandable_segments = Common::use_expandable_segments();
  settings.release_lock_on_malloc = CUDAAllocatorConfig::release_lock_on_cudamalloc();
  settings.pinned_use_host_register = CUDAAllocatorConfig::pinned_use_cuda_host_register();
  settings.graph_capture_record_stream_reuse =
      CUDAAllocatorConfig::graph_capture_record_stream_reuse();
  settings.last_allocator_settings = Common::last_allocator_settings();
  settings.roundup_power2_divisions = Common::roundup_power2_divisions();
  release::add_settings(settings);
  return settings;
}

}  // namespace pagequilt
