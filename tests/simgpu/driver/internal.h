// What the driver's own files share. One lock guards all of the driver's state.
#pragma once

#include <atomic>
#include <memory>

#include "simulator.h"

namespace simgpu {

// ---- context.cpp

// Runs the body of a driver call under the lock. The body reports an error by throwing a CUresult.
CUresult driver_call(const std::function<void()>& body);
// The same, for a call that needs a current context on its thread.
CUresult context_call(const std::function<void()>& body);
// Lets other threads call the driver for a moment.
void pause_unlocked();
// Breaks the context for good, as a kernel's fault does, and prints the reason.
[[noreturn]] void fault(CUresult code, const std::string& reason);

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

// ---- memory.cpp

// One allocation, one opened IPC handle, or one range of pinned host memory.
struct Region {
  enum Kind { DEVICE, IMPORTED, PINNED, REGISTERED } kind;
  Span span;
  // Where the contents really lie. For device memory, that is not at the span's address.
  char* bytes = nullptr;
  // The memfd behind device memory that can be exported.
  int fd = -1;
  // Unique among the allocations of `owner`, the process that made it.
  uint64_t id = 0;
  int owner = 0;
  // How often an imported region has been opened and not closed.
  int openings = 0;
  bool read_only = false;
  // Set when this process frees, closes or unregisters the region.
  bool released = false;

  bool on_device() const { return kind == DEVICE || kind == IMPORTED; }
  bool is_gone() const;
  ~Region();
};

// The region that holds an address, or null for pageable memory and for a wild pointer.
std::shared_ptr<Region> region_at(CUdeviceptr address);

// ---- streams.cpp

// A place in a stream: the point at which `count` of its tasks have run.
struct Mark {
  CUstream stream;
  uint64_t count;
};

struct Task {
  std::function<void()> run;
  // The memory that the task uses. It faults if one of the regions is gone by the time it runs.
  std::vector<Span> spans;
  std::vector<std::shared_ptr<Region>> regions;
  // What must come before the task, beside the earlier tasks of its stream.
  std::vector<Mark> after;
  // If set, the task keeps its stream busy until this gives true.
  std::function<bool()> is_over;
};

void enqueue(CUstream stream, Task task);
void wait_for_stream(CUstream stream);
void wait_for_all_streams();
// Waits until no stream is being kept busy, and lets no queued work run meanwhile.
void wait_while_busy();

// ---- graphs.cpp

bool is_capturing(CUstream stream);
// Adds a task to the graph that is being captured.
void capture(Task task);
// Fails the call and the capture, if the capture's mode forbids unsafe calls on this thread.
void check_unsafe_call();
// Fails the call and the capture, if any capture is under way.
void check_no_capture();

}  // namespace simgpu
