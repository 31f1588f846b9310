// One device's MemPools and graph pools.
#pragma once

#include <optional>
#include <set>

#include "sources.h"

namespace pagequilt {

class Pools {
 public:
  Pools(pagequilt_allocator allocator, bool are_plain)
      : allocator_(allocator), are_plain_(are_plain) {}

  // Adds a use, to a new pool if need be.
  pagequilt_pool retain(MempoolId_t id, const Source& source = nullptr) {
    if (std::lock_guard lock(mutex_); pools_.count(id) != 0) return add_use(pools_[id]);
    const uint32_t backing = are_plain_ ? PAGEQUILT_BACKING_PLAIN : backing_.load();
    const pagequilt_pool fresh = create_private(source, backing, /*flags=*/0);
    pagequilt_pool handle;
    publish(fresh, [&] {
      ids_[fresh.id] = id;
      handle = add_use(pools_.try_emplace(id, Pool{fresh, source}).first->second);
    });
    // Another thread may have been first.
    if (handle.id != fresh.id) check(pagequilt_pool_release(allocator_, fresh));
    return handle;
  }

  void release(MempoolId_t id) {
    std::unique_lock lock(mutex_);
    if (--find(id).uses > 0) return;
    const auto released = pools_.extract(id);
    const pagequilt_pool handle = released.mapped().handle;
    with_graphs_.erase(id);
    if (reserved_by(allocator_, handle) > 0) undrained_.insert(id);
    lock.unlock();
    check(pagequilt_pool_release(allocator_, handle));
    for (const auto& [region, share] : released.mapped().shares) release(share);
  }

  // Whether a pool was released with memory in it, since this was last asked of it or of all.
  bool take_undrained(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    if (id == MempoolId_t{}) return !std::exchange(undrained_, {}).empty();
    return undrained_.erase(id) != 0;
  }

  // Gives segments to a pool that has served nothing yet: its own allocator's, or the driver's.
  void make_plain(MempoolId_t id, uint32_t flags) {
    std::unique_lock lock(mutex_);
    const Source source = find(id).source;
    lock.unlock();
    replace(id, create_private(source, PAGEQUILT_BACKING_PLAIN, flags));
  }

  // Makes a pool that has served nothing yet a region's. Unlike in PyTorch's pools, its idle pages
  // move and go back to the device.
  void make_region(MempoolId_t id, uint32_t backing) {
    replace(id, create(backing));
    std::lock_guard lock(mutex_);
    find(id).region = id;
    find(id).backing = backing;
  }

  // A graph is to be captured inside the scope of `outer`. If that is a region's pool, the graph's
  // joins the region, unless it already has one.
  void join_region(MempoolId_t graph, MempoolId_t outer) {
    std::lock_guard lock(mutex_);
    if (find(outer).region != outer) return;
    require_awake(outer);
    if (Pool& pool = find(graph); !pool.region) pool.region = outer;
  }

  // The pool for a scope of `id` that opens during a capture into `graph`. For a region that is its
  // share of the graph's pool, which ends with that. Its own would be pinned for good, and one
  // graph's temporaries would lie under the outputs of another that shares no pool with it.
  MempoolId_t during_capture(MempoolId_t id, MempoolId_t graph) {
    std::unique_lock lock(mutex_);
    if (find(id).region != id) return id;
    require_awake(id);
    const auto& shares = find(graph).shares;
    if (const auto known = shares.find(id); known != shares.end()) return known->second;
    // One half of each of PyTorch's ids is 0.
    const MempoolId_t share{1, ++shares_made_};
    const uint32_t backing = find(id).backing;
    lock.unlock();
    const pagequilt_pool fresh = create(backing);
    publish(fresh, [&] {
      ids_[fresh.id] = share;
      Pool& pool = pools_[share] = Pool{fresh, nullptr};
      add_use(pool);
      pool.region = id;
      find(graph).shares.emplace(id, share);
    });
    return share;
  }

  // A region's own pool and then its graphs', each with a reference that the caller releases.
  std::vector<pagequilt_pool> retain_region(MempoolId_t region) {
    std::lock_guard lock(mutex_);
    std::vector<pagequilt_pool> found{find(region).handle};
    for (auto& [id, pool] : pools_) {
      if (pool.region == region && id != region) found.push_back(pool.handle);
    }
    for (pagequilt_pool pool : found) check(pagequilt_pool_retain(allocator_, pool));
    return found;
  }

  // Sets the backing of later pools, and of requests outside any pool. The default pool's is fixed,
  // so for any but PAGEQUILT_BACKING_AUTO another pool stands in for it. One thread calls at a
  // time.
  void prefer(uint32_t backing) {
    if (backing != PAGEQUILT_BACKING_AUTO && stand_ins_.count(backing) == 0) {
      const pagequilt_pool pool = create(backing);
      publish(pool, [&] { stand_ins_[backing] = pool; });
    }
    stand_in_ = backing == PAGEQUILT_BACKING_AUTO ? 0 : stand_ins_.at(backing).id;
    backing_ = backing;
  }

  // The pool for requests outside PyTorch's pools, or none for the default pool.
  pagequilt_pool stand_in() const { return {stand_in_.load(std::memory_order_acquire)}; }

  void note_graph_in(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    with_graphs_.insert(id);
  }

  // Whether a graph may still be replayed.
  bool have_graphs() {
    std::lock_guard lock(mutex_);
    return !with_graphs_.empty();
  }

  void lend_when_out_of_memory(MempoolId_t id, bool lends) {
    std::lock_guard lock(mutex_);
    find(id).lends = lends;
  }

  std::vector<pagequilt_pool> lenders() {
    std::lock_guard lock(mutex_);
    std::vector<pagequilt_pool> found;
    for (auto& [id, pool] : pools_) {
      if (pool.lends) found.push_back(pool.handle);
    }
    return found;
  }

  void grant_access(DeviceIndex peer) {
    std::vector<pagequilt_pool> all(1);
    check(pagequilt_default_pool(allocator_, &all[0]));
    {
      std::lock_guard lock(mutex_);
      peers_.push_back(peer);
      for (auto& [id, pool] : pools_) all.push_back(pool.handle);
      for (auto& [backing, pool] : stand_ins_) all.push_back(pool);
    }
    for (pagequilt_pool pool : all) grant(pool, peer);
  }

  int uses(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    return find(id).uses;
  }

  pagequilt_pool handle(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    return find(id).handle;
  }

  // The bytes that each pool holds, for those that are not released.
  std::map<MempoolId_t, uint64_t> reserved() {
    std::lock_guard lock(mutex_);
    std::map<MempoolId_t, uint64_t> found;
    for (auto& [id, pool] : pools_) found[id] = reserved_by(allocator_, pool.handle);
    return found;
  }

  // PyTorch's id for a pool, even a released one; {0, 0} for the default pool and its stand-ins.
  MempoolId_t id_of(pagequilt_pool pool) {
    std::lock_guard lock(mutex_);
    auto found = ids_.find(pool.id);
    return found == ids_.end() ? MempoolId_t{} : found->second;
  }

 private:
  struct Pool {
    pagequilt_pool handle;
    Source source;
    int uses = 0;
    bool lends = false;
    // The pool of the region that it sleeps with.
    std::optional<MempoolId_t> region{};
    // Of a region's own pool.
    uint32_t backing = PAGEQUILT_BACKING_AUTO;
    // Of a graph's pool, by region. Threads that enter one at once may make a share each.
    std::multimap<MempoolId_t, MempoolId_t> shares{};
  };

  static pagequilt_pool add_use(Pool& pool) {
    pool.uses++;
    return pool.handle;
  }

  Pool& find(MempoolId_t id) {
    auto found = pools_.find(id);
    TORCH_CHECK(found != pools_.end(), "pagequilt: no pool (", id.first, ", ", id.second, ")");
    return found->second;
  }

  void require_awake(MempoolId_t region) {
    auto stats = versioned<pagequilt_pool_stats>();
    check(pagequilt_get_pool_stats(allocator_, find(region).handle, &stats));
    TORCH_CHECK(!stats.paused, "pagequilt: the region is paused: resume it first");
  }

  pagequilt_pool create(uint32_t backing) {
    auto options = versioned<pagequilt_pool_options>();
    options.backing = backing;
    pagequilt_pool pool;
    check(pagequilt_pool_create(allocator_, &options, &pool));
    return pool;
  }

  void replace(MempoolId_t id, pagequilt_pool fresh) {
    pagequilt_pool replaced;
    publish(fresh, [&] {
      ids_[fresh.id] = id;
      replaced = std::exchange(find(id).handle, fresh);
    });
    check(pagequilt_pool_release(allocator_, replaced));
  }

  // Any of PyTorch's pools keeps its memory until it is released, as a graph's pool does here. An
  // empty capture makes it one.
  pagequilt_pool create_private(const Source& source, uint32_t backing, uint32_t flags) {
    auto options = versioned<pagequilt_pool_options>();
    options.backing = backing;
    options.flags = flags;
    if (source) take_segments_from(source, options);
    pagequilt_pool pool;
    check(pagequilt_pool_create(allocator_, &options, &pool));
    try {
      pagequilt_capture capture;
      check(pagequilt_capture_begin(allocator_, pool, &capture));
      check(pagequilt_capture_abort(allocator_, capture));
    } catch (...) {
      (void)pagequilt_pool_release(allocator_, pool);
      throw;
    }
    return pool;
  }

  // Enters a new pool in the tables. Earlier peers get access here, and later ones find it there.
  template <typename Enter>
  void publish(pagequilt_pool pool, Enter enter) {
    std::unique_lock lock(mutex_);
    enter();
    const std::vector<DeviceIndex> peers = peers_;
    lock.unlock();
    for (DeviceIndex peer : peers) grant(pool, peer);
  }

  // A pool without pages is opened by cudaDeviceEnablePeerAccess instead, and another thread may
  // have released this one.
  void grant(pagequilt_pool pool, DeviceIndex peer) {
    const pagequilt_status status = pagequilt_pool_grant_peer_access(allocator_, pool, peer);
    if (status != PAGEQUILT_UNSUPPORTED && status != PAGEQUILT_INVALID_HANDLE) check(status);
  }

  const pagequilt_allocator allocator_;
  const bool are_plain_;
  std::atomic<uint32_t> backing_{PAGEQUILT_BACKING_AUTO};
  std::atomic<uint64_t> stand_in_{0};
  std::mutex mutex_;
  std::map<MempoolId_t, Pool> pools_;
  std::map<uint64_t, MempoolId_t> ids_;
  std::set<MempoolId_t> with_graphs_;
  std::set<MempoolId_t> undrained_;
  std::map<uint32_t, pagequilt_pool> stand_ins_;
  std::vector<DeviceIndex> peers_;
  uint64_t shares_made_ = 0;
};

}  // namespace pagequilt
