// The one device and its primary context, and the checks that every driver call starts with.
#include <unistd.h>

#include <cstdio>
#include <mutex>
#include <thread>

#include "internal.h"

using namespace simgpu;

struct CUctx_st {
  bool active = false;
  // The error of the first fault. Every later call returns it.
  CUresult fault = CUDA_SUCCESS;
};

namespace {

std::mutex lock;
CUctx_st primary;
thread_local CUcontext current = nullptr;
// The process that called cuInit. A forked child inherits the number, and cannot use the driver.
std::atomic<int> initialized_in = 0;

}  // namespace

CUresult simgpu::driver_call(const std::function<void()>& body) {
  if (initialized_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  std::lock_guard guard(lock);
  if (primary.fault) return primary.fault;
  try {
    body();
    return CUDA_SUCCESS;
  } catch (CUresult code) {
    return code;
  }
}

CUresult simgpu::context_call(const std::function<void()>& body) {
  return driver_call([&] {
    require(current, CUDA_ERROR_INVALID_CONTEXT);
    body();
  });
}

void simgpu::pause_unlocked() {
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  lock.lock();
}

void simgpu::fault(CUresult code, const std::string& reason) {
  std::fprintf(stderr, "The simulated GPU of process %d has faulted: %s\n", getpid(), reason.c_str());
  throw primary.fault = code;
}

CUresult cuInit(unsigned int) {
  int nobody = 0;
  initialized_in.compare_exchange_strong(nobody, getpid());
  return driver_call([] {});
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driver_call([&] {
    require(ordinal == 0, CUDA_ERROR_INVALID_DEVICE);
    *device = 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return driver_call([&] {
    require(device == 0, CUDA_ERROR_INVALID_DEVICE);
    primary.active = true;
    *context = &primary;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned int* flags, int* active) {
  return driver_call([&] {
    require(device == 0, CUDA_ERROR_INVALID_DEVICE);
    *flags = 0;
    *active = primary.active;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call([&] {
    require(!context || context == &primary, CUDA_ERROR_INVALID_CONTEXT);
    current = context;
  });
}

CUresult cuGetErrorName(CUresult code, const char** name) {
#define NAME(error) \
  case error:       \
    *name = #error; \
    return CUDA_SUCCESS;
  switch (code) {
    NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
    NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    NAME(CUDA_ERROR_ILLEGAL_STATE)
    NAME(CUDA_ERROR_INVALID_CONTEXT)
    NAME(CUDA_ERROR_INVALID_DEVICE)
    NAME(CUDA_ERROR_INVALID_HANDLE)
    NAME(CUDA_ERROR_INVALID_VALUE)
    NAME(CUDA_ERROR_LAUNCH_FAILED)
    NAME(CUDA_ERROR_NOT_INITIALIZED)
    NAME(CUDA_ERROR_NOT_READY)
    NAME(CUDA_ERROR_NOT_SUPPORTED)
    NAME(CUDA_ERROR_OUT_OF_MEMORY)
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    default:
      *name = nullptr;
      return CUDA_ERROR_INVALID_VALUE;
  }
}
