#pragma once

#include "targets/cuda/codegen/lower.h"
#include "targets/cuda/runtime/device.h"
#include "targets/executable.h"

namespace kiln::cuda {

/// Compiles the graph's kernels, and prepares its weights on the device.
std::unique_ptr<Executable> compile(const Graph& optimised, const std::shared_ptr<Device>& device,
                                    const LoweringOptions& options);

}  // namespace kiln::cuda
