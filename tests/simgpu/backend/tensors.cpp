// The operators that make, view, resize and copy CUDA tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/relu_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "backend.h"

using namespace at;
using namespace simgpu;

namespace {

const DispatchKeySet CUDA_KEYS(DispatchKey::CUDA);

Tensor new_tensor(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                  std::optional<Device> device, std::optional<bool>,
                  std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard checks_the_index(device);
  return at::detail::empty_generic(size, device_allocator(), CUDA_KEYS, dtype_or_default(dtype), format);
}

Tensor new_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                   std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard checks_the_index(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), CUDA_KEYS,
                                           dtype_or_default(dtype));
}

void resize_storage(const Tensor& tensor, int64_t nbytes) {
  const Storage& storage = tensor.storage();
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  DataPtr memory = device_allocator()->allocate(nbytes);
  size_t kept = std::min<size_t>(nbytes, storage.nbytes());
  device_allocator()->copy_data(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(nbytes);
}

void grow_storage(const Tensor& tensor) {
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() && needed > tensor.storage().nbytes()) resize_storage(tensor, needed);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat> format) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(tensor);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size,
                    IntArrayRef stride) {
  TORCH_CHECK(storage.device() == GPU, "A CUDA tensor cannot take a storage on ", storage.device());
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.size() == size.size()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  grow_storage(tensor);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_storage(tensor, std::move(storage), 0, {length}, {1});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& other) {
  auto size = other.sizes().vec(), stride = other.strides().vec();
  return set_storage(tensor, other.storage(), other.storage_offset(), size, stride);
}

void record_stream(Tensor& tensor, Stream stream) {
  device_allocator()->recordStream(tensor.storage().data_ptr(), stream);
}

// Whether the copy is one run of bytes, which needs no kernel.
bool is_plain_copy(const Tensor& to, const Tensor& from) {
  bool same_values = to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
                     to.is_neg() == from.is_neg();
  bool same_order = (to.is_contiguous() && from.is_contiguous()) ||
                    (to.is_non_overlapping_and_dense() && to.strides() == from.strides());
  return same_values && same_order;
}

Tensor& copy(Tensor& to, const Tensor& source, bool non_blocking) {
  Tensor from = source.expand_as(to);
  if (!to.numel()) return to;
  if (is_plain_copy(to, from)) {
    device_allocator()->copy_data(to.data_ptr(), from.data_ptr(), to.nbytes());
    if (!non_blocking && to.device() != from.device()) check(cuStreamSynchronize(current_stream()));
  } else if (to.device() == from.device()) {
    bool is_dense = to.is_contiguous() && from.is_contiguous();
    launch_on(is_dense ? "dense copy" : "strided copy", {to, from},
              [](TensorList ends) { ends[0].copy_(ends[1]); });
  } else {
    // The values cross the bus as one run, with a temporary on each side that needs one.
    Tensor sent = at::empty(to.sizes(), to.options().device(from.device()));
    sent = is_plain_copy(sent, from) ? from : sent.copy_(from);
    if (is_plain_copy(to, sent)) return copy(to, sent, non_blocking);
    Tensor received = at::empty(to.sizes(), to.options());
    to.copy_(copy(received, sent, non_blocking));
  }
  return to;
}

// Between tensors of one GPU this is a kernel, even where `copy_` would need none.
void copy_each(TensorList targets, TensorList sources, bool non_blocking) {
  TORCH_CHECK(targets.size() == sources.size(), "Tensor lists must have the same length");
  for (size_t index = 0; index < targets.size(); index++) {
    Tensor to = targets[index], from = sources[index];
    if (to.is_cuda() && from.is_cuda()) {
      launch_on("_foreach_copy_", {to, from}, [](TensorList ends) { ends[0].copy_(ends[1]); });
    } else {
      to.copy_(from, non_blocking);
    }
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", new_tensor);
  library.impl("empty_strided", new_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("record_stream", record_stream);
  library.impl("copy_", copy);
  library.impl("_foreach_copy_", copy_each);
  // torch's own functions for these work on any device.
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("is_set_to", native::is_set_to);
  library.impl("native_dropout", native::native_dropout_cpu);
  library.impl("relu", native::relu);
  library.impl("unfold", native::unfold);
  library.impl("view", native::view);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("view_as_real", native::view_as_real);
}

// What bindings.py needs, and cannot reach through the driver or through torch.accelerator.
TORCH_LIBRARY(simgpu, library) {
  library.def("resize_storage", resize_storage);
  library.def("default_generator", [] { return default_generator(); });
  library.def("bind_context", [] { bind_context(); });
  library.def("keep_busy", [](double seconds) { check(keep_busy(current_stream(), seconds)); });
}
