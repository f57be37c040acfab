#include "targets/cuda/codegen/lower.h"

#include "passes/attention_pattern.h"
#include "passes/weights.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/progress.h"
#include "targets/cuda/codegen/anchor_step.h"
#include "targets/cuda/codegen/families.h"
#include "targets/cuda/codegen/generated.h"
#include "targets/cuda/codegen/pipeline.h"

namespace kiln::cuda {
namespace {

/// For each op, the weights of the next GEMM after it, if that has any. Those of a grouped one are
/// chosen as it runs.
Values find_next_weights(const std::vector<FusedOp>& ops) {
  Values weights(ops.size());
  Value next = nullptr;
  for (auto i = std::ssize(ops) - 1; i >= 0; --i) {
    weights[i] = next;
    const Anchor* first = ops[i].producer ? ops[i].producer->anchor : ops[i].anchor;
    if (first && is_gemm(first->node)) next = weights_of(*first);
    if (first && first->node->is<op::GroupedMatMul>()) next = nullptr;
  }
  return weights;
}

std::string remark_on(const Graph& graph, Value node, const Families& able, const Gpu& gpu) {
  const Refusal reason = why_no_fast_family(node, able, gpu);
  return reason ? fmt::format("{}: {}", graph.origin_of(node), *reason) : "";
}

/// Windows that no family takes have been decomposed, so no anchor is left to speak for them.
void remark_on_decomposed_windows(LaunchPlan& plan, const Graph& optimised, const Gpu& gpu) {
  for (const Value node : optimised.nodes()) {
    if (!node->has_windows() || !families_for(node, gpu).empty()) continue;
    const auto step = std::ranges::find_if(plan.steps, [&](const plan::Step& x) {
      return contains(x.origins, optimised.origin_of(node));
    });
    if (step != plan.steps.end()) step->remark = remark_on(optimised, node, {}, gpu);
  }
}

LaunchPlan plan_for(const Graph& graph, const Gpu& gpu, Modules& modules) {
  const kernel::FusedGraph fused(graph, GpuFusionRules(gpu));
  const Values next_weights = find_next_weights(fused.ops());
  StepBuilder b(graph, fused.is_stored(), gpu, modules);
  for (size_t i = 0; i < fused.ops().size(); ++i) {
    report_progress("Planning");
    const FusedOp& op = fused.ops()[i];
    b.begin_step(op.name, op.members);
    b.next_weights = next_weights[i];
    if (op.anchor && op.anchor->node->is_product())
      b.step.remark = remark_on(graph, op.anchor->node, families_for(*op.anchor, gpu), gpu);
    b.end_step_with(op.anchor ? anchor_variants(b, op) : generated_variants(b, op.kernels));
  }
  return std::move(b).finish_launches();
}

}  // namespace

Blueprint lower(const Graph& optimised, const DeviceInfo& device, const LoweringOptions& options) {
  const Gpu gpu(device, options);
  if (gpu.forced == Forced::Library) {
    if (options.batch_invariant) reject("batch_invariant needs our own GEMMs, not matmul=library");
    if (!gpu.has_cublas) reject("matmul=library needs cuBLASLt, which is not installed");
  }
  Blueprint blueprint{.unfused = explain_unfused_softmaxes(optimised)};
  const Graph legal = run_pipeline(gpu_pipeline(gpu, blueprint.unfused), optimised, options.passes);
  const auto [graph, weights] =
      extract_weights(legal, gpu.has(Pass::PrecomputeWeights), [&](Value matmul) {
        return std::ranges::any_of(families_for(matmul, gpu),
                                   &KernelFamily::prefers_k_major_weights);
      });
  blueprint.plan = plan_for(graph, gpu, blueprint.modules);
  remark_on_decomposed_windows(blueprint.plan, optimised, gpu);
  blueprint.plan.may_branch = gpu.has(Pass::ParallelBranches) && gpu.has(Pass::CudaGraphs);
  const std::vector<std::string> keys = keys_of(weights, options.checks_overflow);
  for (size_t i = 0; i < weights.size(); ++i) {
    blueprint.weights.push_back(
        {plan_for(weights[i].recipe, gpu, blueprint.modules), weights[i].sources, keys[i]});
  }
  return blueprint;
}

PackingRule packing_rule(const DeviceInfo& device, const LoweringOptions& options) {
  // A GEMM that is shorter than so many launches mostly waits, however few rows it has.
  constexpr double kLaunches = 2;
  constexpr int kUsualFlopsPerClock = 1024;  // Of a T4, an A10 or an L4.
  const Gpu gpu(device, options);
  if (gpu.forces_ours()) return {};
  if (gpu.forced == Forced::Library || (gpu.costs.favours_libraries && gpu.has_cublas))
    return {"its GEMMs would go to cuBLASLt, which cannot skip rows"};
  const double flops_per_second =
      device.clock_hertz * gpu.sms * std::max(gpu.features.flops_per_clock, kUsualFlopsPerClock);
  return {.least_flops = kLaunches * 1e-9 * gpu.costs.launch * flops_per_second};
}

}  // namespace kiln::cuda
