#pragma once

#include "plan/plan.h"

/// What tools may learn of a plan's steps.
namespace kiln::plan {

struct FinishedStep {
  const Plan& plan;
  const Step& step;
  SizeValues sizes;
  int device;
  std::function<const void*(int buffer)> address_of;

  /// One that the step has written, where it lies.
  Tensor result(int buffer) const;
};

/// "float32 [2, 3], float32 [3] -> float32 [2, 3]"
std::string describe_shapes(const Plan& plan, const Step& step, SizeValues sizes);

/// For each step, the bytes of the results that exist while it runs.
Extents live_bytes(const Plan& plan, SizeValues sizes);

}  // namespace kiln::plan
