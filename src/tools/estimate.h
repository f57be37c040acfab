#pragma once

#include "program/options.h"

namespace kiln {

/// What one run of a graph takes. A call of a library counts as one launch.
struct Estimate {
  int64_t launches = 0;
  int64_t weight_bytes = 0, activation_bytes = 0;
  int64_t tensor_bytes = 0;  ///< Of inputs and outputs.
};

/// Plans a prepared graph for the cpu, or else for an H100, with nothing compiled and no device.
Estimate estimate(const Graph& prepared, const CompileOptions& options, SizeValues sizes);

}  // namespace kiln
