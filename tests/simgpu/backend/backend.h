// What the files of torch's simulated CUDA backend share. They reach the device through the driver.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "../driver/simulator.h"

namespace simgpu {

inline const c10::Device GPU(c10::kCUDA, 0);

// ---- device.cpp

// Raises the error that torch raises for a failed CUDA call.
void check(CUresult code);
// Makes the primary context current on this thread, as any call to CUDA's runtime does.
void bind_context();
CUstream current_stream();
bool is_capturing();
at::Generator& default_generator();

// ---- allocator.cpp

c10::DeviceAllocator* device_allocator();
c10::Allocator* pinned_allocator();

// ---- kernels.cpp

// Queues a kernel that calls `body` with CPU tensors on the same bytes as `tensors`.
void launch_on(const std::string& name, at::TensorList tensors,
               std::function<void(at::TensorList)> body);

}  // namespace simgpu
