// Tells torch that it has one CUDA device, and gives it that device's streams and events.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>

#include "backend.h"

using namespace simgpu;

namespace {

// torch hands out the streams of a pool in turn. There is one pool for each priority.
constexpr int POOL_SIZE = 32, PRIORITIES = 4;

thread_local CUstream current = nullptr;

// A stream's id is its handle, which is null for the default stream.
c10::Stream wrap(CUstream stream) {
  return c10::Stream(c10::Stream::UNSAFE, GPU, reinterpret_cast<c10::StreamId>(stream));
}

CUstream handle_of(const c10::Stream& stream) {
  bind_context();
  return reinterpret_cast<CUstream>(stream.id());
}

CUstream next_in_pool(int priority) {
  static std::mutex lock;
  static CUstream pools[PRIORITIES][POOL_SIZE];
  static int turns[PRIORITIES];
  std::lock_guard guard(lock);
  int pool = std::clamp(-priority, 0, PRIORITIES - 1);
  CUstream& stream = pools[pool][turns[pool]++ % POOL_SIZE];
  bind_context();
  if (!stream) check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, priority));
  return stream;
}

bool is_ready(CUresult code) {
  if (code != CUDA_ERROR_NOT_READY) check(code);
  return code == CUDA_SUCCESS;
}

bool is_captured(CUstream stream) {
  CUstreamCaptureStatus status;
  check(cuStreamIsCapturing(stream, &status));
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return GPU; }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return GPU;
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    bind_context();
    check(cuCtxSynchronize());
  }

  c10::Stream getStream(c10::Device) const override { return wrap(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return wrap(nullptr); }
  c10::Stream getNewStream(c10::Device, int priority) const override {
    return wrap(next_in_pool(priority));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool is_urgent) const override {
    return wrap(next_in_pool(is_urgent ? -1 : 0));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrap(std::exchange(current, reinterpret_cast<CUstream>(stream.id())));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return is_ready(cuStreamQuery(handle_of(stream)));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    check(cuStreamSynchronize(handle_of(stream)));
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return is_captured(handle_of(stream));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    device_allocator()->recordStream(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    CUstream handle = handle_of(stream);
    if (!*event) check(cuEventCreate(reinterpret_cast<CUevent*>(event), CU_EVENT_DEFAULT));
    check(cuEventRecord(CUevent(*event), handle));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) check(cuStreamWaitEvent(handle_of(stream), CUevent(event), 0));
  }
  bool queryEvent(void* event) const override {
    return !event || is_ready(cuEventQuery(CUevent(event)));
  }
  void synchronizeEvent(void* event) const override {
    if (event) check(cuEventSynchronize(CUevent(event)));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (event) cuEventDestroy(CUevent(event));
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

void simgpu::check(CUresult code) {
  const char* name = nullptr;
  cuGetErrorName(code, &name);
  TORCH_CHECK_WITH(OutOfMemoryError, code != CUDA_ERROR_OUT_OF_MEMORY, "CUDA out of memory.");
  TORCH_CHECK(code == CUDA_SUCCESS, "CUDA error: ", name ? name : std::to_string(code));
}

void simgpu::bind_context() {
  thread_local CUcontext context = nullptr;
  if (context) return;
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, 0));
  check(cuCtxSetCurrent(context));
}

CUstream simgpu::current_stream() {
  bind_context();
  return current;
}

bool simgpu::is_capturing() { return is_captured(current_stream()); }

at::Generator& simgpu::default_generator() {
  static auto& generator = *new at::Generator(at::detail::createCPUGenerator());
  return generator;
}

namespace at {

// torch looks this class up by its name, once, as it is imported.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override { check(cuInit(0)); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return GPU; }
  Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }

  bool hasPrimaryContext(DeviceIndex index) const override {
    unsigned int flags;
    int active;
    return cuDevicePrimaryCtxGetState(index, &flags, &active) == CUDA_SUCCESS && active;
  }

  bool isPinnedPtr(const void* address) const override {
    CUmemorytype type;
    auto code = cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CUdeviceptr(address));
    return code == CUDA_SUCCESS && type == CU_MEMORYTYPE_HOST;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
