// Registers a device with the CPU build of torch: two "cuda" devices, or with -DAS_MPS one "mps" device.
//
// Its tensors live in the host's memory. Each op looks at that memory as CPU tensors, runs the CPU's kernel, and labels
// the results with the device again. On the way it refuses what a real device refuses, and tells standin.py of each op.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <set>

#ifdef AS_MPS
#define BACKEND MPS
#else
#define BACKEND CUDA
#endif

using at::Device;
using at::DeviceIndex;
using at::Stream;
using at::Tensor;

constexpr auto kType = c10::DeviceType::BACKEND;
constexpr bool kIsMps = kType == c10::DeviceType::MPS;
constexpr DeviceIndex kDeviceCount = kIsMps ? 1 : 2;

static thread_local int current_index = 0;
static std::atomic<long> ops{0};

// What standin.py reads and sets.
extern "C" {
void (*on_sync)(const char* cause) = nullptr;
void (*swap_random_state)() = nullptr;
long op_count() { return ops; }
int current_device() { return current_index; }
void set_device(int index) { current_index = index; }
}

static void report_sync(const std::string& cause) {
  if (on_sync) on_sync(cause.c_str());
}

// Devices, streams and events. Every op has ended when it returns, so there is never anything to wait for.

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return Device(kType, current_index); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

static c10::impl::DeviceGuardImplRegistrar guard(kType, new Guard());

template <typename Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  bool isPinnedPtr(const void*) const override { return false; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

namespace at {
#ifdef AS_MPS
struct MPSHooks : Hooks<MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
};
REGISTER_MPS_HOOKS(MPSHooks);
#else
struct CUDAHooks : Hooks<CUDAHooksInterface> {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool hasCUDA() const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
#endif
}  // namespace at

// The same memory under another device's label.

static at::Storage relabelled(const at::Storage& storage, Device device) {
  auto* owner = new at::Storage(storage);
  auto release = [](void* held) { delete static_cast<at::Storage*>(held); };
  at::DataPtr memory(storage.mutable_data(), owner, release, device);
  return at::Storage({}, storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), /*resizable=*/true);
}

static Tensor relabelled(const Tensor& tensor, Device device) {
  bool is_double = tensor.scalar_type() == at::kDouble || tensor.scalar_type() == at::kComplexDouble;
  TORCH_CHECK_TYPE(!(device.is_mps() && is_double), "mps has no float64.");
  c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::BACKEND);
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(relabelled(tensor.storage(), device), keys, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return result;
}

// On a GPU these make the host wait, for a value or for the size of their result.
static const std::set<std::string> kOpsThatSync = {
    "aten::_local_scalar_dense", "aten::_linalg_eigh", "aten::_linalg_svd", "aten::_unique2",
    "aten::bincount",            "aten::equal",        "aten::histc",       "aten::masked_select",
    "aten::nonzero",             "aten::unique_dim",   "aten::unique_consecutive",
};

// One call of an op: takes its arguments to the CPU, and its results back.
class Call {
 public:
  explicit Call(const std::string& name) : name_(name), is_copy_(name == "aten::copy_") {}

  c10::IValue to_cpu(const c10::IValue& value) {
    if (value.isTensor()) return tensor_to_cpu(value.toTensor());
    if (value.isTensorList()) return map(value, [&](const Tensor& each) { return tensor_to_cpu(each); });
    if (value.isOptionalTensorList()) return indices_to_cpu(value);
    if (value.isDevice() && value.toDevice().type() == kType) {
      device_ = Device(kType, value.toDevice().has_index() ? value.toDevice().index() : current_index);
      return Device(at::kCPU);
    }
    return value;
  }

  // An op may have resized an argument, as it does an `out`.
  void follow_resizes() {
    for (auto& [original, on_cpu] : seen_) {
      auto* impl = original.unsafeGetTensorImpl();
      if (on_cpu.storage().data() != original.storage().data()) {
        impl->set_storage_keep_dtype(relabelled(on_cpu.storage(), original.device()));
      }
      bool has_moved = on_cpu.storage_offset() != original.storage_offset();
      if (has_moved || on_cpu.sizes() != original.sizes() || on_cpu.strides() != original.strides()) {
        impl->set_sizes_and_strides(on_cpu.sizes(), on_cpu.strides(), on_cpu.storage_offset());
      }
    }
  }

  c10::IValue to_device(const c10::IValue& value) {
    if (value.isTensor()) return tensor_to_device(value.toTensor());
    if (value.isTensorList()) return map(value, [&](const Tensor& each) { return tensor_to_device(each); });
    return value;
  }

 private:
  template <typename Function>
  static c10::List<Tensor> map(const c10::IValue& tensors, Function function) {
    c10::List<Tensor> results;
    for (const Tensor& each : tensors.toTensorVector()) results.push_back(function(each));
    return results;
  }

  Tensor tensor_to_cpu(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor.is_cpu()) {
      TORCH_CHECK(is_copy_ || tensor.dim() == 0, "Expected the same device, but ", name_, " got one on cpu.");
      return tensor;
    }
    bool is_elsewhere = device_ && *device_ != tensor.device();
    TORCH_CHECK(is_copy_ || !is_elsewhere, "Expected the same device, but ", name_, " got them on two.");
    device_ = device_.value_or(tensor.device());
    for (auto& [original, on_cpu] : seen_) {
      if (original.is_same(tensor)) return on_cpu;
    }
    return seen_.emplace_back(tensor, relabelled(tensor, at::kCPU)).second;
  }

  // Indices may be on the CPU, at the price of a blocking copy.
  c10::List<std::optional<Tensor>> indices_to_cpu(const c10::IValue& indices) {
    c10::List<std::optional<Tensor>> results;
    for (std::optional<Tensor> index : indices.toOptionalTensorVector()) {
      if (index && index->defined()) {
        if (index->is_cpu()) {
          report_sync("an index on the host");
        } else {
          if (index->scalar_type() == at::kBool) report_sync("a boolean index");
          index = tensor_to_cpu(*index);
        }
      }
      results.push_back(index);
    }
    return results;
  }

  Tensor tensor_to_device(const Tensor& tensor) {
    for (auto& [original, on_cpu] : seen_) {
      if (on_cpu.is_same(tensor)) return original;
    }
    return is_copy_ || !tensor.defined() ? tensor : relabelled(tensor, *device_);
  }

  const std::string& name_;
  const bool is_copy_;
  std::optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> seen_;  // Each argument on the device, with its twin on the CPU.
};

static void report_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cpu() != from.is_cpu() && to.numel() && !non_blocking) {
    report_sync(to.is_cpu() ? "a blocking copy to the host" : "a blocking copy to the device");
  }
}

// Under autocast, CUDA's softmax takes float16 and gives float32. The CPU's must be given float32.
static void widen_softmax(const std::string& name, torch::jit::Stack& stack) {
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && stack.back().isBool() && stack.back().toBool()) {
    c10::IValue& input = stack[stack.size() - 3];
    input = input.toTensor().to(at::kFloat);
    stack.back() = false;
  } else if (name.ends_with("softmax_backward_data") && stack.back().isInt()) {
    stack.back() = stack[stack.size() - 4].toTensor().scalar_type();
  }
}

// While it lives, the CPU's generator holds the device's random state.
struct DeviceRandomState {
  DeviceRandomState() { swap_random_state(); }
  ~DeviceRandomState() { swap_random_state(); }
};

static void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  size_t first = stack->size() - op.schema().arguments().size();
  if (name == "aten::copy_") {
    report_copy(stack->at(first).toTensor(), stack->at(first + 1).toTensor(), stack->at(first + 2).toBool());
  }
  if (kOpsThatSync.contains(name)) report_sync(name);
  bool only_allocates = name.starts_with("aten::empty") || name == "aten::resize_";
  if (!only_allocates) ops++;

  Call call(name);
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = call.to_cpu((*stack)[i]);
  widen_softmax(name, *stack);
  {
    std::optional<DeviceRandomState> random_state;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) random_state.emplace();
    // Autograd and autocast have already seen this op, on the device.
    auto done = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
    c10::impl::ExcludeDispatchKeyGuard without(done);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  call.follow_resizes();
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = call.to_device((*stack)[i]);
}

static torch::CppFunction on_cpu() { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); }

// The detour expands BACKEND before torch's macro pastes it into a name.
#define IMPLEMENT(space, key, library) TORCH_LIBRARY_IMPL(space, key, library)

IMPLEMENT(_, BACKEND, library) { library.fallback(on_cpu()); }

IMPLEMENT(aten, BACKEND, library) {
  // Views touch no memory, and must keep their base's storage.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  // These have generic kernels, which would win over the fallback and then ask for a real device's.
  for (const char* name : {"copy_", "cat", "index.Tensor", "convolution", "convolution_backward", "native_layer_norm",
                           "native_group_norm", "_softmax", "_log_softmax", "_softmax_backward_data",
                           "_log_softmax_backward_data"}) {
    library.impl(name, on_cpu());
  }
}
