// What the simulated driver offers beyond cuda.h. Torch's backend launches its kernels through it.
#pragma once

#include <cuda.h>

#include <functional>
#include <string>
#include <vector>

namespace simgpu {

// Bytes that some queued work reads or writes, at the address that the program sees.
struct Span {
  CUdeviceptr address;
  size_t size;

  bool overlaps(Span other) const {
    return address < other.address + other.size && other.address < address + size;
  }
};

// Finds the host memory that stands for a span of device memory.
CUresult find_bytes(Span span, char** bytes);

// Queues `body` as a kernel. The first launch of each `name` has to load that kernel.
CUresult launch(CUstream stream, const std::string& name, std::vector<Span> spans,
                std::function<void()> body);

// Keeps a stream busy for a time, as a long kernel does.
CUresult keep_busy(CUstream stream, double seconds);

// Says whether an event has passed. Unlike cuEventQuery, it lets no work run.
bool has_passed(CUevent event);

// An allocator has taken a span back from a tensor. The span is filled with 0xFF after its last use
// on `stream`, so that a later read cannot give the right values by luck.
CUresult note_freed(CUstream stream, Span span);

// An allocator hands a span to a new tensor on `stream`. That is a fault if another stream still
// has work for the old tensor, and `stream` has not been told to wait for that work.
CUresult note_reused(CUstream stream, Span span);

// Frees memory from cuMemHostAlloc once the copies that use it have run, without waiting for them.
CUresult free_host_later(void* address);

}  // namespace simgpu
