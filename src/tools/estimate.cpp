#include "tools/estimate.h"

#include "passes/weights.h"
#include "plan/binding.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cpu/lower.h"
#include "targets/cuda/codegen/lower.h"

namespace kiln {
namespace {

plan::Plan plan_for(const Graph& prepared, const CompileOptions& options) {
  if (options.target != Target::Cpu) {
    return cuda::lower(prepared, {},
                       {options.passes, options.precision == Precision::Tf32, options.matmul})
        .plan;
  }
  std::vector<std::string> unfused;
  const WeightedGraph weighted = extract_weights(cpu::legalise(prepared, options.passes, unfused),
                                                 options.passes.has(Pass::PrecomputeWeights));
  return cpu::lower(weighted.graph, options.passes, static_cast<int>(prepared.inputs.size())).plan;
}

int64_t launches_of(const plan::Variant& variant, SizeValues sizes) {
  int64_t launches = variant.calls.empty() ? 1 : 0;  // The cpu's steps are tasks, not calls.
  for (const plan::Call& call : variant.calls) launches += plan::launches_of(call, sizes);
  return launches;
}

}  // namespace

Estimate estimate(const Graph& prepared, const CompileOptions& options, SizeValues sizes) {
  const plan::Plan plan = plan_for(prepared, options);
  const plan::Binding binding = plan::bind(plan, sizes);
  Estimate result{.activation_bytes = binding.arena_bytes};
  std::set<int> touched;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (binding.variants[i]) result.launches += launches_of(*binding.variants[i], sizes);
    for (const int buffer : joined(plan.steps[i].reads, plan.steps[i].writes))
      touched.insert(buffer);
  }
  for (const int number : touched) {
    const plan::Buffer& buffer = plan.buffers[number];
    if (buffer.kind == plan::Buffer::Temporary) continue;
    const bool is_weight =
        buffer.kind == plan::Buffer::Input && buffer.position >= std::ssize(prepared.inputs);
    int64_t& total = is_weight ? result.weight_bytes : result.tensor_bytes;
    total = checked_add(total, binding.bytes[number]);
  }
  return result;
}

}  // namespace kiln
