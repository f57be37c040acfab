#include "program/target_choice.h"

#include "support/error.h"
#include "support/log.h"
#include "targets/cuda/runtime/device.h"

namespace kiln {

TargetChoice choose_target(std::optional<Target> wanted, int device) {
  if (wanted && wanted != Target::Gpu) return {*wanted, "as asked"};
  try {
    const std::shared_ptr<cuda::Device> gpu = cuda::open_device(device);
    // One that is not present can still be compiled for.
    if (!wanted) gpu->require_usable({});
    const cuda::DeviceInfo& info = gpu->info();
    return {Target::Gpu, fmt::format("{}, {}, {}", info.name, info.architecture(),
                                     wanted ? "as asked" : "the default where a GPU is usable")};
  } catch (const SystemError& error) {
    if (wanted || device > 0) fail("no GPU is usable: {}", error.what());
    if (!dynamic_cast<const cuda::NoGpu*>(&error))
      log(LogLevel::Warning, "the CPU is used, since the GPU is not usable: {}", error.what());
    return {Target::Cpu, fmt::format("no GPU is usable: {}", error.what())};
  }
}

}  // namespace kiln
