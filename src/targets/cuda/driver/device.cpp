#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "support/error.h"
#include "support/progress.h"
#include "targets/cuda/driver/handles.h"
#include "targets/cuda/libraries/cublas_api.h"
#include "targets/cuda/libraries/cudnn_api.h"
#include "targets/cuda/libraries/nvrtc.h"

namespace kiln::cuda {
namespace {

using driver::api, driver::check;

/// The oldest that NVRTC 13 compiles for.
constexpr int kOldestCapability = 75;

std::string spell_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

/// Set in a child that was forked after this library had started CUDA.
bool is_forked_child = false;

[[noreturn]] void refuse_fork() {
  fail(
      "this process was forked after CUDA had started, and CUDA does not work in such a child; "
      "fork "
      "before the GPU is first used, or start workers with 'spawn' or 'forkserver'");
}

int driver_version() {
  try {
    return driver::version();
  } catch (const SystemError& error) {
    throw NoGpu(error.what());
  }
}

void start_cuda() {
  const int supported = driver_version();
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible && (*visible == '\0' || *visible == '-'))
    throw NoGpu("CUDA_VISIBLE_DEVICES hides every GPU");
  const int needed = nvrtc_version();
  if (supported / 1000 < needed / 1000) {
    fail(
        "the NVIDIA driver is too old: it supports CUDA {}, and NVRTC {} needs CUDA 13 (driver "
        "580 or later)",
        spell_version(supported), spell_version(needed));
  }
  const driver::Result result = api().cuInit(0);
  if (result == driver::kNoDevice || result == driver::kStubLibrary)
    throw NoGpu("the NVIDIA driver finds no GPU");
  // This is how the driver refuses a child whose parent has started CUDA through another library.
  if (result == driver::kNotInitialized)
    fail(
        "cannot start CUDA (CUDA_ERROR_NOT_INITIALIZED); if this process was forked after CUDA had "
        "started, start workers with 'spawn' or 'forkserver'");
  check(result, "start CUDA");
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
}

DeviceInfo query(int device) {
  const auto attribute = [&](int which) {
    int value = 0;
    check(api().cuDeviceGetAttribute(&value, which, device), "query the GPU");
    return value;
  };
  std::array<char, 256> name{};
  size_t memory_bytes = 0;
  check(api().cuDeviceGetName(name.data(), name.size(), device), "query the GPU");
  check(api().cuDeviceTotalMem_v2(&memory_bytes, device), "query the GPU");
  // Clocks are in kilohertz, and memory moves data on both edges.
  return {
      .name = name.data(),
      .capability = 10 * attribute(driver::kCapabilityMajor) + attribute(driver::kCapabilityMinor),
      .sms = attribute(driver::kProcessorCount),
      .l2_capacity = attribute(driver::kL2CacheSize),
      .memory_bytes = static_cast<int64_t>(memory_bytes),
      .bytes_per_second =
          2e3 * attribute(driver::kMemoryClockRate) * attribute(driver::kMemoryBusWidth) / 8,
      .clock_hertz = 1e3 * attribute(driver::kClockRate)};
}

/// Works in the primary context, which it shares with other libraries in the process and never
/// releases.
class DriverDevice final : public Device {
 public:
  explicit DriverDevice(int number) {
    start_cuda();
    int count = 0, device = 0;
    check(api().cuDeviceGetCount(&count), "count the GPUs");
    if (number >= count && count > 0)
      reject("there is no GPU {}: the last that is visible is {}", number, count - 1);
    check(api().cuDeviceGet(&device, number), "find a GPU");
    info_ = query(device);
    info_.number = number;
    info_.has_cudnn = Installed(cudnn::is_installed);
    info_.has_cublas = Installed(cublas::is_installed);
    if (info_.capability < kOldestCapability)
      fail("{} is sm_{}, and the oldest supported is sm_{}", info_.name, info_.capability,
           kOldestCapability);
    // An older architecture's PTX can hold no instruction that it lacks.
    const int planned = requested_capability(info_.capability).value_or(info_.capability);
    compiled_for_ =
        planned < info_.capability ? fmt::format("compute_{}", planned) : info_.architecture();
    info_.can_calibrate = planned == info_.capability;
    info_.capability = planned;
    check(api().cuDevicePrimaryCtxRetain(&context_, device), "open the GPU");
  }

  const DeviceInfo& info() const override { return info_; }

  void require_usable(std::optional<void*> callers_stream) const override {
    if (is_forked_child) refuse_fork();
    if (!callers_stream) return;
    const Current current(context_);
    int status = 0;  // Stays zero unless the stream is being captured.
    const driver::Result result =
        api().cuStreamIsCapturing(static_cast<driver::Stream>(*callers_stream), &status);
    if (status != 0 || result == driver::kCaptureImplicit)
      reject(
          "the stream is being captured into a CUDA graph, and a run cannot be captured; call it "
          "outside the capture, where it replays CUDA graphs of its own");
    check(result, "inspect the caller's stream");
  }

  LoadedModules load(const Modules& sources, BlobStore& store) override {
    LoadedModules loaded;
    for (const Cubin& cubin : compile_modules(sources, compiled_for_, &store)) {
      check_deadline_if_due();
      loaded.modules.push_back(std::make_unique<DriverModule>(context_, cubin.image));
      loaded.compiled += cubin.was_cached ? 0 : 1;
    }
    return loaded;
  }

  Allocation allocate(int64_t bytes) override {
    require_usable({});
    const Current current(context_);
    DevicePointer address = 0;
    check(api().cuMemAlloc_v2(&address, bytes),
          fmt::format("allocate {} MiB on the GPU", (bytes >> 20) + 1));
    return {address, bytes, std::shared_ptr<void>(nullptr, [context = context_, address](void*) {
              const Current in_context(context);
              api().cuMemFree_v2(address);
            })};
  }

  int64_t free_bytes() const override {
    require_usable({});
    const Current current(context_);
    size_t free = 0, total = 0;
    check(api().cuMemGetInfo_v2(&free, &total), "measure the GPU's free memory");
    return static_cast<int64_t>(free);
  }

  Allocation allocate_on_host(int64_t bytes) override {
    const Current current(context_);
    void* memory = nullptr;
    check(api().cuMemHostAlloc(&memory, bytes, driver::kHostAllocDeviceMap),
          "allocate pinned memory");
    Allocation allocation{0, bytes, own(context_, memory, api().cuMemFreeHost)};
    std::memset(memory, 0, bytes);
    check(api().cuMemHostGetDevicePointer_v2(&allocation.address, memory, 0), "map pinned memory");
    return allocation;
  }

  std::unique_ptr<Stream> create_stream(Allocator for_workspaces) override {
    return create_driver_stream(context_, std::move(for_workspaces));
  }

 private:
  DeviceInfo info_;
  std::string compiled_for_;
  driver::Context context_ = nullptr;
};

/// Lets a program be compiled and saved for an architecture on a machine without a GPU.
class AbsentDevice final : public Device {
 public:
  AbsentDevice(int capability, std::string reason)
      : info_(typical_card(capability)), reason_(std::move(reason)) {}

  const DeviceInfo& info() const override { return info_; }
  bool is_present() const override { return false; }

  LoadedModules load(const Modules& sources, BlobStore& store) override {
    const std::vector<Cubin> cubins = compile_modules(sources, info_.architecture(), &store);
    return {.compiled = static_cast<int>(std::ranges::count(cubins, false, &Cubin::was_cached))};
  }

  void require_usable(std::optional<void*>) const override { throw NoGpu(reason_); }
  Allocation allocate(int64_t) override { throw NoGpu(reason_); }
  int64_t free_bytes() const override { throw NoGpu(reason_); }
  Allocation allocate_on_host(int64_t) override { throw NoGpu(reason_); }
  std::unique_ptr<Stream> create_stream(Allocator) override { throw NoGpu(reason_); }

 private:
  DeviceInfo info_;
  std::string reason_;
};

}  // namespace

DriverModule::DriverModule(driver::Context context, const std::string& image) {
  const Current current(context);
  driver::Module handle = nullptr;
  // The driver compiles PTX with the ptxas that it contains.
  const bool is_unoptimised = !image.starts_with("\177ELF") && shifts_64_bits_by_31(image);
  int option = driver::kJitOptimizationLevel;
  void* level = nullptr;
  check(api().cuModuleLoadDataEx(&handle, image.c_str(), is_unoptimised ? 1 : 0, &option, &level),
        "load a kernel");
  handle_ = own(context, handle, api().cuModuleUnload);
}

driver::Function DriverModule::function(const KernelCall& call) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = functions_.find(call.entry); found != functions_.end())
    return found->second;
  driver::Function function = nullptr;
  check(api().cuModuleGetFunction(&function, handle_.get(), call.entry.c_str()), "load a kernel");
  if (call.shared_bytes > 0)
    check(api().cuFuncSetAttribute(function, driver::kMaxDynamicSharedBytes, call.shared_bytes),
          "reserve shared memory");
  return functions_[call.entry] = function;
}

std::shared_ptr<Device> open_device(int number) {
  if (is_forked_child) refuse_fork();
  static std::mutex mutex;
  static std::map<int, std::shared_ptr<Device>> devices;
  const std::scoped_lock lock(mutex);
  try {
    if (!devices.contains(number)) devices.emplace(number, std::make_shared<DriverDevice>(number));
  } catch (const NoGpu& error) {
    const std::optional<int> capability = requested_capability();
    if (!capability) throw;
    return std::make_shared<AbsentDevice>(*capability, error.what());
  }
  return devices.at(number);
}

std::vector<std::string> describe_libraries() {
  const auto line = [](std::string_view name, const std::function<std::string()>& describe) {
    try {
      return fmt::format("{}: {}", name, describe());
    } catch (const SystemError& error) {
      return fmt::format("{}: missing: {}", name, error.what());
    }
  };
  const auto found = [](size_t version, const SharedLibrary& library) {
    return fmt::format("{}.{}.{} at {}", version / 10000, version / 100 % 100, version % 100,
                       library.path());
  };
  return {
      line("Driver", [] { return "supports CUDA " + spell_version(driver::version()); }),
      line("NVRTC",
           [] { return fmt::format("{} at {}", spell_version(nvrtc_version()), nvrtc_path()); }),
      line("cuBLASLt",
           [&] { return found(cublas::api().cublasLtGetVersion(), cublas::api().library); }),
      line("cuDNN", [&] { return found(cudnn::api().cudnnGetVersion(), cudnn::api().library); })};
}

}  // namespace kiln::cuda
