// Snapshots of all devices, and what is recorded for them.
#pragma once

#include "devices.h"
#include "reports.h"

namespace pagequilt {

class Snapshots {
 public:
  explicit Snapshots(Devices& devices) : devices_(devices) {}

  SnapshotInfo take(MempoolId_t pool, bool include_traces) {
    SnapshotInfo snapshot;
    snapshot.config_metadata = pytorch_settings();
    if (include_traces) {
      std::lock_guard lock(mutex_);
      snapshot.device_traces.resize(devices_.count);
      snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
    }
    devices_.each([&](Device& device) {
      device.history.read([&] {
        if (include_traces) snapshot.device_traces[device.index] = device.history.entries();
        size_t active = 0;
        for (SegmentInfo& segment : segments_of(device)) {
          if (pool != MempoolId_t{} && pool != segment.owner_private_pool_id) continue;
          active += segment.active_size;
          snapshot.segments.push_back(std::move(segment));
        }
        device.history.note_snapshot(active);
      });
    });
    return snapshot;
  }

  void record(bool enabled, CreateContextFn gather, size_t max_entries, RecordContext frames,
              bool clear, std::set<TraceEntry::Action> skipped) {
    Recording wanted;
    wanted.enabled = enabled;
    wanted.gather = gather;
    wanted.frames = enabled ? frames : RecordContext::NEVER;
    wanted.max_entries = std::max<size_t>(max_entries, 1);
    wanted.skipped = std::move(skipped);
    devices_.change_recording(clear, [&](Recording& recording) {
      wanted.trackers = recording.trackers;
      recording = wanted;
    });
    std::lock_guard lock(mutex_);
    max_annotations_ = enabled ? wanted.max_entries : 0;
    if (clear || !enabled) annotations_.clear();
  }

  bool is_recording() const { return max_annotations_ > 0; }

  void annotate(const std::vector<std::pair<std::string, std::string>>& labels) {
    if (!is_recording()) return;
    release::AnnotationEntry entry(c10::cuda::current_device(), 0);
    entry.time_.t_ = microseconds_now();
    entry.metadata_.insert(labels.begin(), labels.end());
    std::lock_guard lock(mutex_);
    annotations_.push_back(std::move(entry));
    while (annotations_.size() > max_annotations_) annotations_.pop_front();
  }

 private:
  Devices& devices_;
  std::mutex mutex_;
  // Zero while no history is recorded.
  std::atomic<size_t> max_annotations_{0};
  std::deque<release::AnnotationEntry> annotations_;
};

}  // namespace pagequilt
