// Device memory, pinned host memory, and IPC handles.
//
// An allocation is a memfd, so that another process can map it. The program gets the address of a
// reservation with no access rights, and only the driver knows where the memfd is mapped.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "internal.h"

using namespace simgpu;

namespace {

constexpr size_t PAGE = 4096;
constexpr size_t DEVICE_BYTES = size_t(16) << 30;
constexpr CUdeviceptr HIGH_BITS = 0xFF00'0000'0000'0000;

// The first page of each memfd. Importers see it too.
struct Header {
  uint64_t id;
  std::atomic<bool> freed;
};

// The contents of a CUipcMemHandle.
struct Handle {
  int owner, fd;
  uint64_t id, size;
};

auto& regions = *new std::map<CUdeviceptr, std::shared_ptr<Region>>;
uint64_t last_id = 0;
size_t allocated_bytes = 0;

Header& header_of(const Region& region) { return *reinterpret_cast<Header*>(region.bytes - PAGE); }

char* map(size_t size, int rights, int flags, int fd = -1) {
  void* start = mmap(nullptr, size, rights, flags, fd, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  madvise(start, size, MADV_DONTFORK);
  return static_cast<char*>(start);
}

Region& add(Region::Kind kind, Span span, char* bytes) {
  auto& region = regions[span.address];
  region.reset(new Region{.kind = kind, .span = span, .bytes = bytes});
  return *region;
}

Region& add_device_region(Region::Kind kind, int fd, size_t size) {
  char* bytes = map(PAGE + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd) + PAGE;
  auto address = CUdeviceptr(map(size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE));
  // Intel's GPUs have addresses with the top bit set.
  if (getenv("SIMGPU_OTHER_VENDOR")) address |= HIGH_BITS;
  return add(kind, {address, size}, bytes);
}

Region& allocate(size_t size) {
  require(size);
  check_unsafe_call();
  require(size <= DEVICE_BYTES - allocated_bytes, CUDA_ERROR_OUT_OF_MEMORY);
  int fd = memfd_create("simgpu", MFD_CLOEXEC);
  require(fd >= 0 && !ftruncate(fd, PAGE + size), CUDA_ERROR_OUT_OF_MEMORY);
  Region& region = add_device_region(Region::DEVICE, fd, size);
  region.fd = fd;
  region.owner = getpid();
  region.id = header_of(region).id = ++last_id;
  allocated_bytes += size;
  return region;
}

Region& starting_at(CUdeviceptr address, Region::Kind kind,
                    CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  auto found = regions.find(address);
  require(found != regions.end() && found->second->kind == kind, otherwise);
  return *found->second;
}

Region& on_device_around(CUdeviceptr address) {
  auto region = region_at(address);
  require(region && region->on_device());
  return *region;
}

void release(Region& region) {
  region.released = true;
  regions.erase(CUdeviceptr(region.span.address));
}

}  // namespace

bool Region::is_gone() const { return released || (on_device() && header_of(*this).freed); }

Region::~Region() {
  if (fd >= 0) close(fd);
  if (kind == PINNED) munmap(bytes, span.size);
  if (on_device()) {
    munmap(bytes - PAGE, PAGE + span.size);
    munmap(reinterpret_cast<void*>(span.address & ~HIGH_BITS), span.size);
  }
}

std::shared_ptr<Region> simgpu::region_at(CUdeviceptr address) {
  auto next = regions.upper_bound(address);
  if (next == regions.begin()) return nullptr;
  auto region = std::prev(next)->second;
  return region->span.overlaps({address, 1}) ? region : nullptr;
}

CUresult simgpu::find_bytes(Span span, char** bytes) {
  return driver_call([&] {
    auto region = region_at(span.address);
    if (!region || !region->on_device() || region != region_at(span.address + span.size - 1)) {
      fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a tensor does not lie within one allocation");
    }
    *bytes = region->bytes + (span.address - region->span.address);
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return context_call([&] { *address = allocate(size).span.address; });
}

// Memory from this call has no IPC handle.
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream) {
  return context_call([&] {
    Region& region = allocate(size);
    close(region.fd);
    region.fd = -1;
    *address = region.span.address;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return context_call([&] {
    check_unsafe_call();
    wait_for_all_streams();
    Region& region = starting_at(address, Region::DEVICE);
    header_of(region).freed = true;
    allocated_bytes -= region.span.size;
    release(region);
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return context_call([&] {
    *free = DEVICE_BYTES - allocated_bytes;
    *total = DEVICE_BYTES;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return context_call([&] {
    Span span = on_device_around(address).span;
    *start = span.address;
    *size = span.size;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return driver_call([&] {
    auto region = region_at(address);
    require(region != nullptr);
    if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) {
      *static_cast<unsigned long long*>(value) = region->id;
    } else {
      require(attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CUDA_ERROR_NOT_SUPPORTED);
      auto type = region->on_device() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
      *static_cast<CUmemorytype*>(value) = type;
    }
  });
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned int) {
  return context_call([&] {
    check_unsafe_call();
    char* bytes = map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    *address = add(Region::PINNED, {CUdeviceptr(bytes), size}, bytes).bytes;
  });
}

CUresult simgpu::free_host_later(void* address) {
  return driver_call([&] { regions.erase(CUdeviceptr(address)); });
}

CUresult cuMemHostRegister(void* address, size_t size, unsigned int flags) {
  return context_call([&] {
    check_unsafe_call();
    Span span{CUdeviceptr(address), size};
    for (const auto& [start, region] : regions) {
      require(!region->span.overlaps(span), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    }
    // Pinning faults every page in. That fails for a read-only mapping, unless the flag says so.
    bool read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    size_t lead = span.address % PAGE;
    int advice = read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE;
    require(size && !madvise(static_cast<char*>(address) - lead, lead + size, advice));
    add(Region::REGISTERED, span, static_cast<char*>(address)).read_only = read_only;
  });
}

CUresult cuMemHostUnregister(void* address) {
  return context_call([&] {
    check_unsafe_call();
    wait_while_busy();
    auto unknown = CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    release(starting_at(CUdeviceptr(address), Region::REGISTERED, unknown));
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return context_call([&] {
    const Region& region = starting_at(address, Region::DEVICE);
    require(region.fd >= 0);
    Handle contents{region.owner, region.fd, region.id, region.span.size};
    *handle = {};
    std::memcpy(handle->reserved, &contents, sizeof contents);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned int flags) {
  return context_call([&] {
    check_unsafe_call();
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    Handle wanted;
    std::memcpy(&wanted, handle.reserved, sizeof wanted);
    require(wanted.owner != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    for (const auto& [start, region] : regions) {
      if (region->owner == wanted.owner && region->id == wanted.id) {
        region->openings++;
        *address = start;
        return;
      }
    }
    auto path = "/proc/" + std::to_string(wanted.owner) + "/fd/" + std::to_string(wanted.fd);
    int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    // If the owner has freed the allocation, the descriptor's number may be another file's by now.
    uint64_t id = 0;
    if (pread(fd, &id, sizeof id, 0) != sizeof id || id != wanted.id) {
      close(fd);
      throw CUDA_ERROR_INVALID_HANDLE;
    }
    Region& region = add_device_region(Region::IMPORTED, fd, wanted.size);
    close(fd);
    region.owner = wanted.owner;
    region.id = wanted.id;
    region.openings = 1;
    *address = region.span.address;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return context_call([&] {
    check_unsafe_call();
    wait_while_busy();
    Region& region = starting_at(address, Region::IMPORTED);
    if (--region.openings == 0) release(region);
  });
}
