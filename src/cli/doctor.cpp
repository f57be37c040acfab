#include "cli/arguments.h"
#include "program/target_choice.h"
#include "support/disk_cache.h"
#include "support/version.h"
#include "targets/cpu/backend.h"
#include "targets/cuda/runtime/calibration.h"
#include "tools/self_test.h"

namespace kiln::cli {
namespace {

ExitStatus print_self_test() {
  const std::shared_ptr<cuda::Device> gpu = cuda::open_device();
  gpu->require_usable({});
  std::fflush(stdout);
  const std::vector<KernelCheck> checks = kernel_checks();
  const std::vector<CheckResult> results = run_checks(checks);
  size_t passed = 0;
  fmt::print("\n");
  for (size_t i = 0; i < checks.size(); ++i) {
    const auto& [error, failure] = results[i];
    passed += failure.empty() ? 1 : 0;
    fmt::print("{:<30}{}\n", checks[i].name,
               failure.empty()
                   ? fmt::format("ok, with a relative error of {:.1e}", error)
                   : fmt::format("FAILED: {}; {} avoids it", failure, checks[i].remedy));
  }
  if (passed == checks.size() && gpu->info().can_calibrate && gpu->info().has_cublas) {
    const auto [mma_gemm, library] = cuda::calibrate(gpu);
    fmt::print("In float16, the mma.sync GEMM reaches {} TFLOP/s, and cuBLASLt {}\n",
               mma_gemm / 1000, library / 1000);
  }
  fmt::print("{} of {} checks passed\n", passed, checks.size());
  return passed == checks.size() ? kSuccess : kComparisonFailed;
}

}  // namespace

ExitStatus doctor(const Arguments& arguments) {
  fmt::print("{}\n", describe_version());
  for (const std::string& line : cuda::describe_libraries()) fmt::print("{}\n", line);
  const TargetChoice choice = choose_target({});
  if (choice.target == Target::Gpu) {
    const cuda::DeviceInfo gpu = cuda::open_device()->info();
    fmt::print("GPU: {}, {}, {} SMs, {} MiB at {:.0f} GB/s\n", gpu.name, gpu.architecture(),
               gpu.sms, gpu.memory_bytes >> 20, gpu.bytes_per_second / 1e9);
  } else {
    fmt::print("GPU: none\n");
  }
  fmt::print("CPU: {}\n", cpu::describe_processor());
  fmt::print("Kernel cache: {}\n",
             cache_folder().empty() ? "none; set GRAPHKILN_CACHE_DIR" : cache_folder().string());
  fmt::print("Default target: {} ({})\n", name_of(choice.target), choice.reason);
  return arguments.tests_itself ? print_self_test() : kSuccess;
}

}  // namespace kiln::cli
