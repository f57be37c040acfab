#include "targets/cuda/codegen/lower.h"

#include "ir/decompose.h"
#include "passes/attention_pattern.h"
#include "passes/rewriter.h"
#include "passes/weights.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/step_builder.h"
#include "targets/cuda/codegen/survey.h"

namespace kiln::cuda {
namespace {

/// Decomposes what this device has no kernel for, and gives the other attentions their surveys.
Graph legalise(const Graph& graph, const DeviceInfo& device, const PassSet& passes,
               std::vector<std::string>& unfused) {
  const Surveyor surveyor(graph);
  const Graph legal =
      Rewriter::rebuild(graph, passes.builder_options(), [&](Rewriter& b, Value old) {
        const Value node = b.copy(old);
        if (node->is<op::MatMul>() && !is_float(node->dtype()))
          return decompose_matmul(b, node->inputs);
        const auto* attention = node->as<op::Attention>();
        if (!attention) return node;
        if (const auto reason = passes.has(Pass::FuseAttention)
                                    ? why_no_attention_kernel(node, device)
                                    : "the pass fuse_attention is off") {
          unfused.push_back(fmt::format("{}: {}", graph.origin_of(old), *reason));
          return decompose_attention(b, *attention, node->inputs).result;
        }
        if (node->inputs.size() < 4 || !passes.has(Pass::SkipHiddenKeys)) return node;
        return b.add(node->op, joined(node->inputs, {surveyor.survey(b, old->inputs[3])}),
                     node->type);
      });
  return simplify(legal, passes);
}

plan::Plan plan_for(const Graph& graph, const DeviceInfo& device, const LoweringOptions& options,
                    plan::Modules& modules) {
  const auto can_read = [](Value node, int operand, const Layout& layout) {
    return (node->is<op::MatMul>() ? matmul_can_read : attention_can_read)(node, operand, layout);
  };
  const auto [groups, is_stored] =
      partition(graph, {options.passes.has(Pass::FuseKernels), can_read});
  StepBuilder b(graph, is_stored, options.passes.has(Pass::ReuseBuffers), device, modules);
  for (const Group& group : groups) {
    b.begin_step(kernel::name_of(group), group.members);
    if (group.root->is<op::MatMul>()) {
      lower_matmul(b, group, options);
    } else if (group.root->is_opaque()) {
      lower_opaque(b, group);
    } else if (group.root->is<op::Survey>()) {
      lower_survey(b, group.root, kernel::build_kernel(group, is_stored));
    } else if (group.root->is<op::Attention>()) {
      lower_attention(b, group, kernel::build_kernel(group, is_stored), options);
    } else {
      lower_generated(b, kernel::build_kernel(group, is_stored));
    }
    b.end_step();
  }
  return std::move(b).finish();
}

}  // namespace

Blueprint lower(const Graph& optimised, const DeviceInfo& device, const LoweringOptions& options) {
  Blueprint blueprint{.unfused = explain_unfused_softmaxes(optimised)};
  const Graph unfolded =
      Rewriter::rebuild(optimised, options.passes.builder_options(),
                        [](Rewriter& b, Value old) { return decompose_windows(b, b.copy(old)); });
  const Graph legal = legalise(unfolded, device, options.passes, blueprint.unfused);
  const auto [graph, weights] = extract_weights(legal, options.passes.has(Pass::PrecomputeWeights));
  blueprint.plan = plan_for(graph, device, options, blueprint.modules);
  for (const Weight& weight : weights) {
    blueprint.weights.push_back(
        {plan_for(weight.recipe, device, options, blueprint.modules), weight.sources});
  }
  return blueprint;
}

}  // namespace kiln::cuda
