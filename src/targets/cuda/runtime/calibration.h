#pragma once

#include "targets/cuda/runtime/device.h"

namespace kiln::cuda {

/// Times one large GEMM on our mma.sync kernel, and on cuBLASLt, which must be installed.
Calibration calibrate(const std::shared_ptr<Device>& device);

/// That which a program is to be planned with: the one in its `store`, or else in the disk cache,
/// or else a new one. It is left in both. Nothing, where the fixed costs apply.
std::optional<Calibration> calibration_for(const std::shared_ptr<Device>& device, BlobStore& store);

}  // namespace kiln::cuda
