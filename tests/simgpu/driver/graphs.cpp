// Stream capture and the replay of graphs, with CUDA's rules on the calls that break a capture.
#include <optional>
#include <thread>
#include <utility>

#include "internal.h"

using namespace simgpu;

struct CUgraph_st {
  std::vector<Task> tasks;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

struct Capture {
  CUstream stream;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUgraph graph;
  bool broken = false;
};

// torch allows one capture at a time in a process.
std::optional<Capture> under_way;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

}  // namespace

bool simgpu::is_capturing(CUstream stream) { return under_way && under_way->stream == stream; }

void simgpu::capture(Task task) {
  require(!under_way->broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  under_way->graph->tasks.push_back(std::move(task));
}

void simgpu::check_no_capture() {
  if (!under_way) return;
  under_way->broken = true;
  throw CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

void simgpu::check_unsafe_call() {
  if (!under_way || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  bool forbidden;
  if (under_way->thread == std::this_thread::get_id()) {
    forbidden = under_way->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  } else {
    forbidden = under_way->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  }
  if (forbidden) check_no_capture();
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return driver_call([&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return context_call([&] {
    require(stream && !under_way, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    under_way = {stream, mode, std::this_thread::get_id(), new CUgraph_st};
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return context_call([&] {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (!is_capturing(stream)) return;
    *status = under_way->broken ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return context_call([&] {
    require(is_capturing(stream), CUDA_ERROR_ILLEGAL_STATE);
    Capture ended = *std::exchange(under_way, std::nullopt);
    require(!ended.broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = ended.graph;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return context_call([&] { *executable = new CUgraphExec_st{*graph}; });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return context_call([&] {
    for (const Task& task : executable->tasks) enqueue(stream, task);
  });
}
