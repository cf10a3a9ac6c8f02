// Runs any operator as a kernel, by calling its CPU version on the memory behind the CUDA tensors.
//
// An operator that writes into tensors that it is given is queued, and most of torch's reach us in
// that form. Any other waits for its stream, since the sizes of its results are not known before.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend.h"

using namespace at;
using namespace simgpu;
using torch::jit::Stack;

namespace {

// A queued kernel runs on whichever thread waits for it, and must ignore that thread's modes.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch()
      : ForceDispatchKeyGuard(
            DispatchKeySet(DispatchKey::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

// A kernel's arguments as CPU tensors. Those keep no CUDA tensor alive, just as a real kernel's
// pointers do not. Each combination of dtypes counts as a kernel of its own.
struct Kernel {
  std::string name;
  std::vector<Span> spans;

  Tensor on_host(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    PlainDispatch plain;
    if (tensor.is_cpu()) {
      // Scalars and indices are passed by value.
      TORCH_CHECK(tensor.dim() == 0 || name.find("index") != std::string::npos,
                  "Expected all tensors to be on the same device, but ", name, " got cuda:0 and cpu");
      Tensor value = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        value.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return value;
    }
    name += std::string(" ") + toString(tensor.scalar_type());
    if (!tensor.numel()) return at::empty(tensor.sizes(), TensorOptions(tensor.dtype()));
    auto address = CUdeviceptr(tensor.const_data_ptr());
    TORCH_CHECK(address % tensor.itemsize() == 0, "CUDA error: misaligned address");
    size_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    char* bytes;
    check(find_bytes(spans.emplace_back(address, extent), &bytes));
    Tensor alias = from_blob(bytes, tensor.sizes(), tensor.strides(), TensorOptions(tensor.dtype()));
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
  }

  IValue on_host(const IValue& value) {
    if (value.isTensor()) return on_host(value.toTensor());
    if (value.isDevice()) return Device(kCPU);
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(on_host(item));
    return list;
  }

  Stack on_host(const Stack& arguments) {
    Stack converted;
    for (const IValue& argument : arguments) converted.push_back(on_host(argument));
    return converted;
  }

  void queue(std::function<void()> body) {
    check(launch(current_stream(), name, spans, [body = std::move(body)] {
      PlainDispatch plain;
      body();
    }));
  }

  // Loads the kernel and checks its memory, and then waits for the stream.
  void wait_for_turn() {
    queue([] {});
    check(cuStreamSynchronize(current_stream()));
  }
};

// The values arrive in stream order, like those that any other kernel writes.
IValue to_device(const IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    return value.toTensor().to(GPU, value.toTensor().scalar_type(), /*non_blocking=*/true);
  }
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(to_device(item));
  return list;
}

// The position of the argument that a result is, as for `add_` or `out=`.
std::optional<size_t> argument_behind(const c10::Argument& result, const FunctionSchema& schema) {
  if (!result.alias_info()) return std::nullopt;
  TORCH_CHECK(result.alias_info()->isWrite(), "Add the view ", schema.name(), " to tensors.cpp.");
  for (size_t index = 0;; index++) {
    const auto* alias = schema.arguments().at(index).alias_info();
    if (alias && *alias == *result.alias_info()) return index;
  }
}

bool is_empty_output(const FunctionSchema& schema, const Stack& arguments, size_t index) {
  return schema.arguments()[index].is_out() && arguments[index].isTensor() &&
         !arguments[index].toTensor().numel();
}

void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const FunctionSchema& schema = op.schema();
  Stack given = torch::jit::pop(*stack, schema.arguments().size());
  Kernel kernel{toString(op.operator_name())};
  Stack arguments = kernel.on_host(given);

  bool can_queue = true;
  for (const auto& result : schema.returns()) can_queue &= argument_behind(result, schema).has_value();
  for (size_t index = 0; index < given.size(); index++) {
    can_queue &= !is_empty_output(schema, given, index);
    if (schema.arguments()[index].name() == "generator") {
      // A generator moves on at the launch, so its numbers have to be drawn now.
      can_queue = false;
      if (arguments[index].isNone()) arguments[index] = default_generator();
    }
  }

  Stack results;
  if (can_queue) {
    kernel.queue([op, arguments] {
      Stack consumed = arguments;
      op.callBoxed(consumed);
    });
  } else {
    kernel.wait_for_turn();
    PlainDispatch plain;
    op.callBoxed(results = arguments);
  }

  for (size_t index = 0; index < schema.returns().size(); index++) {
    auto position = argument_behind(schema.returns()[index], schema);
    if (position && is_empty_output(schema, given, *position)) {
      const Tensor& values = results[index].toTensor();
      given[*position].toTensor().resize_(values.sizes()).copy_(values, /*non_blocking=*/true);
    }
    stack->push_back(position ? given[*position] : to_device(results[index]));
  }
}

// The CPU build's gloo takes no CUDA tensors. So it gets their memory, and the call blocks.
void run_collective(const c10::OperatorHandle& op, Stack* stack) {
  Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  Stack results = Kernel{}.on_host(given);
  check(cuStreamSynchronize(current_stream()));
  PlainDispatch plain;
  op.callBoxed(results);
  results.back().toCustomClass<c10d::Work>()->wait();
  // A collective returns its work, and some return their first argument before that.
  if (results.size() == 2) stack->push_back(given.front());
  stack->push_back(results.back());
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void simgpu::launch_on(const std::string& name, TensorList tensors,
                       std::function<void(TensorList)> body) {
  Kernel kernel{name};
  std::vector<Tensor> aliases;
  for (const Tensor& tensor : tensors) aliases.push_back(kernel.on_host(tensor));
  kernel.queue([body = std::move(body), aliases] { body(aliases); });
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY_IMPL(c10d, CUDA, library) {
  // torch warns that these replace its own.
  IgnoreWarnings handler;
  c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  for (const char* name :
       {"_allgather_base_", "_reduce_scatter_base_", "allgather_", "allgather_into_tensor_coalesced_",
        "allreduce_", "allreduce_coalesced_", "alltoall_base_", "barrier", "broadcast_", "gather_",
        "reduce_", "reduce_scatter_", "reduce_scatter_tensor_coalesced_", "scatter_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

namespace c10d {

// DistributedDataParallel demands a timer for its device, which only feeds its log.
struct NoTimer final : Timer {
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)

}  // namespace c10d
