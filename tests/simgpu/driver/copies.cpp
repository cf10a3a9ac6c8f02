// The copy engines. Unlike a kernel, a copy has nothing to load before its first use.
#include <cstring>

#include "internal.h"

using namespace simgpu;

namespace {

// One end of a copy: rows that start `pitch` bytes apart.
struct End {
  Span span;
  size_t pitch;
  // Null for pageable memory.
  std::shared_ptr<Region> region;
  char* bytes;

  End(CUdeviceptr address, size_t pitch, size_t width, size_t height)
      : span{address, (height - 1) * pitch + width}, pitch(pitch), region(region_at(address)) {
    require(pitch >= width);
    // A copy cannot cross the edge of an allocation, or of a range of pinned memory.
    require(region == region_at(address + span.size - 1));
    bytes = region ? region->bytes + (address - region->span.address) : (char*)address;
  }
};

void copy_rows(End to, End from, size_t width, size_t height, CUstream stream) {
  require(!(to.region && to.region->read_only));
  // The driver takes pageable bytes before the call returns, and delivers them later.
  std::shared_ptr<std::string> taken;
  if (!from.region) {
    taken = std::make_shared<std::string>(from.bytes, from.span.size);
    from.bytes = taken->data();
  }
  Task task{.run = [to, from, width, height, taken] {
    for (size_t row = 0; row < height; row++) {
      std::memmove(to.bytes + row * to.pitch, from.bytes + row * from.pitch, width);
    }
  }};
  for (const End& end : {to, from}) {
    if (!end.region) continue;
    task.spans.push_back(end.span);
    task.regions.push_back(end.region);
  }
  enqueue(stream, std::move(task));
  // A copy into pageable memory has ended when the call returns.
  if (!to.region) wait_for_stream(stream);
}

}  // namespace

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return context_call([&] {
    if (size) copy_rows({to, size, size, 1}, {from, size, size, 1}, size, 1, stream);
  });
}

// Only from the device to the host, and with no offsets.
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return context_call([&] {
    require(copy->srcMemoryType == CU_MEMORYTYPE_DEVICE && copy->dstMemoryType == CU_MEMORYTYPE_HOST &&
                !(copy->srcXInBytes || copy->srcY || copy->dstXInBytes || copy->dstY),
            CUDA_ERROR_NOT_SUPPORTED);
    size_t width = copy->WidthInBytes, height = copy->Height;
    // The limit is CU_DEVICE_ATTRIBUTE_MAX_PITCH.
    require(width && height && copy->srcPitch <= INT32_MAX && copy->dstPitch <= INT32_MAX);
    End to(CUdeviceptr(copy->dstHost), copy->dstPitch, width, height);
    End from(copy->srcDevice, copy->srcPitch, width, height);
    require(from.region && from.region->on_device());
    copy_rows(to, from, width, height, stream);
  });
}
