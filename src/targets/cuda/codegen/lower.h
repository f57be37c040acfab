#pragma once

#include "targets/backend.h"
#include "targets/cuda/codegen/options.h"
#include "targets/cuda/plan/device_info.h"
#include "targets/cuda/plan/launch_plan.h"

namespace kiln::cuda {

struct PlannedWeight {
  LaunchPlan recipe;
  std::vector<Tensor> sources;
  std::string key;  ///< In the WeightStore.
};

/// All that a device needs to run a graph. Making it needs no device.
struct Blueprint {
  LaunchPlan plan;  ///< Its last inputs are the weights.
  std::vector<PlannedWeight> weights;
  Modules modules;
  std::vector<std::string> unfused;  ///< Each attention that has no kernel, and why.
};

Blueprint lower(const Graph& optimised, const DeviceInfo& device, const LoweringOptions& options);

PackingRule packing_rule(const DeviceInfo& device, const LoweringOptions& options);

}  // namespace kiln::cuda
