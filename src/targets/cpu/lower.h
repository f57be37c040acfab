#pragma once

#include "passes/pipeline.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {

/// A plan, and a task for each of its steps but the copies at its end.
struct TaskPlan {
  plan::Plan plan;
  std::vector<Task> tasks;
  std::vector<std::pair<Packing, int>> packings;

  /// A size that a run computes, and where its value lies.
  struct DeviceSize {
    Dim size;
    plan::Address value;
  };
  std::map<size_t, DeviceSize> device_sizes;  ///< By the first step that needs each.
};

/// The CPU's rewrites. They decompose what has no kernel here, give products of 16-bit floats a
/// float32 result, and add to `unfused` each attention that is decomposed, and why. The stages
/// refer to these arguments.
Pipeline cpu_pipeline(const PassSet& passes, bool checks_overflow,
                      std::vector<std::string>& unfused);

/// For a legal graph without constants. Its inputs from `first_weight` on are weights.
TaskPlan lower(const Graph& graph, const PassSet& passes, int first_weight,
               Arithmetic arithmetic = {});

}  // namespace kiln::cpu
