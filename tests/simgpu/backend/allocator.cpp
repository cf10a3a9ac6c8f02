// A caching allocator with the habits of torch's own that matter to other code: many tensors share
// one allocation, and a freed block goes straight to the next tensor on the same stream.
#include <map>
#include <mutex>
#include <set>

#include "backend.h"

using namespace simgpu;

namespace {

constexpr size_t MIB = 1 << 20;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

size_t segment_size_for(size_t size) {
  if (size <= MIB) return 2 * MIB;
  return size < 10 * MIB ? 20 * MIB : round_up(size, 2 * MIB);
}

bool is_exportable() {
  const char* variable = getenv("PYTORCH_CUDA_ALLOC_CONF");
  std::string settings = variable ? variable : "";
  return settings.find("expandable_segments:True") == std::string::npos &&
         settings.find("backend:cudaMallocAsync") == std::string::npos;
}

// A part of a segment, which is one allocation of the driver's.
struct Block {
  size_t size;
  CUdeviceptr segment;
  CUstream stream;
  bool is_small;
  bool in_use = false;
  // A graph may be replayed at any time, so a block that was taken in a capture is never freed.
  bool captured = false;
  // The other streams that `record_stream` has named.
  std::set<CUstream> users;
};

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, GPU};
    std::lock_guard guard(lock_);
    void* address = reinterpret_cast<void*>(take(round_up(size, 512)));
    return {address, address, &free, GPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    check(cuMemcpyAsync(CUdeviceptr(to), CUdeviceptr(from), size, current_stream()));
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    if (memory.get_deleter() != &free) return;
    std::lock_guard guard(lock_);
    blocks_.at(CUdeviceptr(memory.get())).users.insert(reinterpret_cast<CUstream>(stream.id()));
  }

  void emptyCache(c10::MempoolId_t) override {
    std::lock_guard guard(lock_);
    free_idle_segments();
  }

  bool initialized() override { return true; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    std::lock_guard guard(lock_);
    return stats_;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {
    std::lock_guard guard(lock_);
    stats_.allocated_bytes[0].reset_peak();
    stats_.reserved_bytes[0].reset_peak();
  }

 private:
  using Blocks = std::map<CUdeviceptr, Block>;

  static void free(void* address) {
    static_cast<CachingAllocator*>(device_allocator())->give_back(CUdeviceptr(address));
  }

  CUdeviceptr take(size_t size) {
    CUstream stream = current_stream();
    release_parked();
    auto best = blocks_.end();
    for (auto found = blocks_.begin(); found != blocks_.end(); ++found) {
      const Block& block = found->second;
      bool suits = !block.in_use && block.stream == stream && block.is_small == (size <= MIB);
      bool is_tighter = best == blocks_.end() || block.size < best->second.size;
      if (suits && block.size >= size && is_tighter) best = found;
    }
    if (best == blocks_.end()) best = add_segment(size, stream);
    auto& [address, block] = *best;
    check(note_reused(stream, {address, size}));
    if (block.size > size) blocks_.emplace(address + size, block).first->second.size -= size;
    block.size = size;
    block.in_use = true;
    block.captured = is_capturing();
    stats_.allocated_bytes[0].increase(size);
    return address;
  }

  Blocks::iterator add_segment(size_t needed, CUstream stream) {
    size_t size = segment_size_for(needed);
    CUdeviceptr address;
    auto allocate = [&] {
      return is_exportable() ? cuMemAlloc(&address, size) : cuMemAllocAsync(&address, size, stream);
    };
    // The capturing thread may allocate. Any other thread would break the capture by it.
    bool relaxed = is_capturing();
    auto mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (relaxed) cuThreadExchangeStreamCaptureMode(&mode);
    CUresult code = allocate();
    if (relaxed) cuThreadExchangeStreamCaptureMode(&mode);
    if (code == CUDA_ERROR_OUT_OF_MEMORY) {
      free_idle_segments();
      code = allocate();
    }
    check(code);
    stats_.reserved_bytes[0].increase(size);
    return blocks_.emplace(address, Block{size, address, stream, needed <= MIB}).first;
  }

  // This runs in destructors, so it ignores errors. The next call that can raise reports a fault.
  void give_back(CUdeviceptr address) {
    // In a forked child the driver is gone, and the lock may have been taken before the fork.
    if (cuInit(0) != CUDA_SUCCESS) return;
    bind_context();
    std::lock_guard guard(lock_);
    Block& block = blocks_.at(address);
    stats_.allocated_bytes[0].decrease(block.size);
    if (block.captured) return;
    if (block.users.empty()) return release(address);
    for (CUstream user : std::exchange(block.users, {})) {
      CUevent event;
      if (!cuEventCreate(&event, 0) && !cuEventRecord(event, user)) parked_.emplace(address, event);
    }
  }

  void release_parked() {
    for (auto entry = parked_.begin(); entry != parked_.end();) {
      auto [address, event] = *entry;
      if (!has_passed(event)) {
        ++entry;
        continue;
      }
      cuEventDestroy(event);
      entry = parked_.erase(entry);
      if (!parked_.contains(address)) release(address);
    }
  }

  void release(CUdeviceptr address) {
    auto freed = blocks_.find(address);
    note_freed(freed->second.stream, {address, freed->second.size});
    freed->second.in_use = false;
    merge_with_next(freed);
    if (freed != blocks_.begin()) merge_with_next(std::prev(freed));
  }

  void merge_with_next(Blocks::iterator first) {
    auto second = std::next(first);
    if (second == blocks_.end() || second->second.segment != first->second.segment) return;
    if (first->second.in_use || second->second.in_use) return;
    first->second.size += second->second.size;
    blocks_.erase(second);
  }

  void free_idle_segments() {
    bind_context();
    for (auto found = blocks_.begin(); found != blocks_.end();) {
      auto [address, block] = *found++;
      bool is_last = found == blocks_.end() || found->second.segment != block.segment;
      if (block.in_use || address != block.segment || !is_last) continue;
      check(cuMemFree(address));
      stats_.reserved_bytes[0].decrease(block.size);
      blocks_.erase(address);
    }
  }

  std::mutex lock_;
  Blocks blocks_;
  // Freed blocks, each with the events of the other streams that it has to wait for.
  std::multimap<CUdeviceptr, CUevent> parked_;
  c10::CachingDeviceAllocator::DeviceStats stats_;
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* address = nullptr;
    bind_context();
    if (size) check(cuMemHostAlloc(&address, size, 0));
    return {address, address, [](void* freed) { free_host_later(freed); }, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

REGISTER_ALLOCATOR(c10::kCUDA, device_allocator())

}  // namespace

c10::DeviceAllocator* simgpu::device_allocator() {
  static auto* allocator = new CachingAllocator;
  return allocator;
}

c10::Allocator* simgpu::pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}
