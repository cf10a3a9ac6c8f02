// Streams, events and kernel launches.
//
// Queued work runs as late as CUDA allows: only when something waits for it, and then on the thread
// that waits. So a wait that is missing gives stale bytes every time, and not once in a while.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <set>
#include <utility>

#include "internal.h"

using namespace simgpu;

struct CUstream_st {
  std::deque<Task> pending;
  uint64_t finished = 0;
  // The place that the last cuStreamQuery asked about.
  uint64_t asked = 0;

  Mark end() { return {this, finished + pending.size()}; }
};

struct CUevent_st {
  std::vector<Mark> marks;
  bool asked = false;
};

namespace {

// A launch beyond this depth waits for the oldest task, as it does when CUDA's queue is full.
constexpr size_t QUEUE_DEPTH = 1024;

// The first is the default stream. None is ever destroyed, as other threads may outlive `main`.
auto& streams = *new std::vector<CUstream>{new CUstream_st};
auto& loaded_kernels = *new std::set<std::string>;
// The `is_over` of each task that may still be keeping its stream busy.
auto& busy = *new std::vector<std::function<bool()>>;

CUstream resolve(CUstream stream) {
  if (!stream) return streams.front();
  require(std::ranges::count(streams, stream), CUDA_ERROR_INVALID_HANDLE);
  return stream;
}

std::vector<Mark> ends_of_all_streams() {
  std::vector<Mark> marks;
  for (CUstream stream : streams) marks.push_back(stream->end());
  return marks;
}

bool have_run(const std::vector<Mark>& marks) {
  return std::ranges::all_of(marks, [](Mark mark) { return mark.stream->finished >= mark.count; });
}

void execute(const Task& task) {
  for (const auto& region : task.regions) {
    if (region->is_gone()) fault(CUDA_ERROR_ILLEGAL_ADDRESS, "memory was used after its free");
  }
  try {
    if (task.run) task.run();
  } catch (const std::exception& error) {
    fault(CUDA_ERROR_LAUNCH_FAILED, error.what());
  }
}

// Runs the tasks before the marks, and those that they depend on. Gives false if a stream is busy.
bool advance(const std::vector<Mark>& marks) {
  for (auto [stream, count] : marks) {
    while (stream->finished < count) {
      Task& task = stream->pending.front();
      if ((task.is_over && !task.is_over()) || !advance(task.after)) return false;
      execute(task);
      stream->pending.pop_front();
      stream->finished++;
    }
  }
  return true;
}

void wait_for(std::vector<Mark> marks) {
  while (!advance(marks)) pause_unlocked();
}

// The first query of unfinished work always answers "not ready", so a caller has to poll.
void query(const std::vector<Mark>& marks, bool asked_before) {
  require(asked_before ? advance(marks) : have_run(marks), CUDA_ERROR_NOT_READY);
}

Task* last_user(CUstream stream, Span span) {
  for (auto task = stream->pending.rbegin(); task != stream->pending.rend(); ++task) {
    if (std::ranges::any_of(task->spans, [&](Span used) { return used.overlaps(span); })) {
      return &*task;
    }
  }
  return nullptr;
}

bool is_used_beside(CUstream stream, Span span) {
  return std::ranges::any_of(
      streams, [&](CUstream other) { return other != stream && last_user(other, span); });
}

}  // namespace

void simgpu::enqueue(CUstream stream, Task task) {
  if (is_capturing(stream)) return capture(std::move(task));
  stream = resolve(stream);
  if (task.is_over) busy.push_back(task.is_over);
  stream->pending.push_back(std::move(task));
  if (stream->pending.size() > QUEUE_DEPTH) wait_for({{stream, stream->finished + 1}});
}

void simgpu::wait_for_stream(CUstream stream) {
  is_capturing(stream) ? check_no_capture() : check_unsafe_call();
  wait_for({resolve(stream)->end()});
}

void simgpu::wait_for_all_streams() { wait_for(ends_of_all_streams()); }

void simgpu::wait_while_busy() {
  for (;; pause_unlocked()) {
    std::erase_if(busy, [](const auto& is_over) { return is_over(); });
    if (busy.empty()) return;
  }
}

CUresult simgpu::launch(CUstream stream, const std::string& name, std::vector<Span> spans,
                        std::function<void()> body) {
  return context_call([&] {
    // CUDA loads a kernel at its first launch, and may wait for the kernels that are running.
    if (!loaded_kernels.contains(name)) wait_while_busy();
    loaded_kernels.insert(name);
    Task task{.run = std::move(body), .spans = std::move(spans)};
    for (Span span : task.spans) {
      task.regions.push_back(region_at(span.address));
      if (!task.regions.back()) fault(CUDA_ERROR_ILLEGAL_ADDRESS, name + " got a wild pointer");
    }
    enqueue(stream, std::move(task));
  });
}

CUresult simgpu::keep_busy(CUstream stream, double seconds) {
  return context_call([&] {
    using Clock = std::chrono::steady_clock;
    auto end = Clock::now() + std::chrono::duration<double>(seconds);
    enqueue(stream, {.is_over = [end] { return Clock::now() >= end; }});
  });
}

bool simgpu::has_passed(CUevent event) {
  return !driver_call([&] { require(have_run(event->marks), CUDA_ERROR_NOT_READY); });
}

CUresult simgpu::note_reused(CUstream stream, Span span) {
  return driver_call([&] {
    stream = resolve(stream);
    if (!is_used_beside(stream, span)) return;
    if (advance({stream->end()}) && is_used_beside(stream, span)) {
      fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a freed tensor is still in use on another stream");
    }
  });
}

CUresult simgpu::note_freed(CUstream stream, Span span) {
  return driver_call([&] {
    stream = resolve(stream);
    if (is_used_beside(stream, span)) return;
    auto spoil = [span, region = region_at(span.address)] {
      std::memset(region->bytes + (span.address - region->span.address), 0xFF, span.size);
    };
    Task* user = last_user(stream, span);
    if (!user) return spoil();
    user->run = [run = std::move(user->run), spoil] {
      run();
      spoil();
    };
  });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return context_call([&] {
    *least = 0;
    *greatest = -5;
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned int flags, int) {
  return context_call([&] {
    // Any other kind of stream would wait for the default stream.
    require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_SUPPORTED);
    *stream = streams.emplace_back(new CUstream_st);
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return context_call([&] {
    is_capturing(stream) ? check_no_capture() : check_unsafe_call();
    Mark end = resolve(stream)->end();
    query({end}, std::exchange(end.stream->asked, end.count) == end.count);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return context_call([&] { wait_for_stream(stream); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned int) {
  return context_call([&] { enqueue(stream, {.after = event->marks}); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t least,
                             unsigned int flags) {
  return context_call([&] {
    auto region = region_at(address);
    require(region && region->kind == Region::PINNED && flags == CU_STREAM_WAIT_VALUE_GEQ);
    auto* word = reinterpret_cast<volatile cuuint32_t*>(address);
    enqueue(stream, {.is_over = [region, word, least] { return *word >= least; }});
  });
}

CUresult cuCtxSynchronize() {
  return context_call([] {
    check_no_capture();
    wait_for_all_streams();
  });
}

CUresult cuEventCreate(CUevent* event, unsigned int) {
  return context_call([&] { *event = new CUevent_st; });
}

CUresult cuEventDestroy(CUevent event) {
  return driver_call([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return context_call([&] {
    // A graph has one stream here, so no other stream can join a capture through an event.
    if (is_capturing(stream)) check_no_capture();
    *event = {{resolve(stream)->end()}};
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return driver_call([&] {
    require(context, CUDA_ERROR_INVALID_CONTEXT);
    require(event, CUDA_ERROR_INVALID_HANDLE);
    check_no_capture();
    *event = {ends_of_all_streams()};
  });
}

CUresult cuEventQuery(CUevent event) {
  return driver_call([&] {
    check_unsafe_call();
    query(event->marks, std::exchange(event->asked, true));
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return driver_call([&] {
    check_unsafe_call();
    wait_for(event->marks);
  });
}
