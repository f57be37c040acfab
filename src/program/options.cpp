#include "program/options.h"

#include "support/error.h"
#include "targets/cuda/runtime/device.h"

namespace kiln {

std::string_view name_of(Target target) { return target == Target::Gpu ? "gpu" : "ref"; }

TargetChoice choose_target(std::optional<Target> wanted) {
  if (wanted == Target::Ref) return {Target::Ref, "as asked"};
  try {
    const cuda::DeviceInfo info = cuda::open_device()->info();
    return {Target::Gpu, fmt::format("{}, {}, {}", info.name, info.architecture(),
                                     wanted ? "as asked" : "the default where a GPU is usable")};
  } catch (const SystemError& error) {
    if (wanted) fail("no GPU is usable: {}", error.what());
    return {Target::Ref, fmt::format("no GPU is usable: {}", error.what())};
  }
}

}  // namespace kiln
