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

using plan::Buffer;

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

/// Gives every stored node a buffer, and returns the copies for outputs that cannot have their own.
std::vector<plan::CopyCall> assign_buffers(const Graph& graph, const std::vector<bool>& is_stored,
                                           plan::Plan& plan, std::vector<int>& buffer_of) {
  const auto add = [&](Buffer::Kind kind, Value node, int position) {
    plan.buffers.push_back({kind, node->type.bytes(), position});
    return static_cast<int>(plan.buffers.size()) - 1;
  };
  for (int i = 0; i < std::ssize(graph.inputs); ++i)
    buffer_of[graph.inputs[i]->id] = add(Buffer::Input, graph.inputs[i], i);
  std::vector<plan::CopyCall> copies;
  for (int i = 0; i < std::ssize(graph.outputs); ++i) {
    const int buffer = add(Buffer::Output, graph.outputs[i], i);
    int& holder = buffer_of[storage_of(graph.outputs[i])->id];
    if (holder < 0) holder = buffer;
    if (holder != buffer) copies.push_back({holder, buffer});
    plan.outputs.push_back(graph.outputs[i]->type);
  }
  for (const Value node : graph.nodes()) {
    if (is_stored[node->id] && buffer_of[node->id] < 0)
      buffer_of[node->id] = add(Buffer::Temporary, node, 0);
  }
  return copies;
}

std::vector<std::string> origins_of(const Graph& graph, const Group& group) {
  Origins origins;
  for (const Value member : group.members) {
    if (!member->inputs.empty()) add_origins(origins, member->origins);
  }
  std::ranges::sort(origins);
  return mapped(origins, [&](int origin) { return (*graph.origins)[origin]; });
}

Dim traffic_of(const plan::Plan& plan, const plan::Step& step, const Group& group,
               const std::vector<int>& buffer_of) {
  Dim bytes;
  for (const int buffer : joined(step.reads, step.writes)) {
    Dim touched = plan.buffers[buffer].bytes;
    for (const Value member : group.members) {
      // Of a table, only what is picked is read.
      if (member->is<op::Gather>() && buffer_of[member->inputs[0]->id] == buffer)
        touched = minimum(touched, member->type.bytes());
    }
    bytes += touched;
  }
  return bytes;
}

plan::Plan plan_for(const Graph& graph, const DeviceInfo& device, const LoweringOptions& options,
                    plan::Modules& modules) {
  const auto can_read = [](Value node, int operand, const Layout& layout) {
    return (node->is<op::MatMul>() ? matmul_can_read : attention_can_read)(node, operand, layout);
  };
  const auto [groups, is_stored] =
      partition(graph, {options.passes.has(Pass::FuseKernels), can_read});
  plan::Plan plan{.reuses_buffers = options.passes.has(Pass::ReuseBuffers)};
  std::vector<int> buffer_of(graph.size(), -1);
  const std::vector<plan::CopyCall> copies = assign_buffers(graph, is_stored, plan, buffer_of);

  for (const Group& group : groups) {
    StepBuilder b(graph, device, buffer_of, plan, modules);
    b.step.name = kernel::name_of(group);
    b.step.origins = origins_of(graph, group);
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
    b.step.bytes = traffic_of(plan, b.step, group, buffer_of);
    plan.steps.push_back(std::move(b.step));
  }
  for (const plan::CopyCall& copy : copies) {
    plan.steps.push_back({.name = "copy",
                          .reads = {copy.source},
                          .writes = {copy.target},
                          .variants = {{0, {copy}}},
                          .bytes = 2 * plan.buffers[copy.target].bytes});
  }
  return plan;
}

}  // namespace

Blueprint lower(const Graph& optimised, const DeviceInfo& device, const LoweringOptions& options) {
  Blueprint blueprint{.unfused = explain_unfused_softmaxes(optimised)};
  const Graph legal = legalise(optimised, device, options.passes, blueprint.unfused);
  const auto [graph, weights] = extract_weights(legal, options.passes.has(Pass::PrecomputeWeights));
  blueprint.plan = plan_for(graph, device, options, blueprint.modules);
  for (const Weight& weight : weights) {
    blueprint.weights.push_back(
        {plan_for(weight.recipe, device, options, blueprint.modules), weight.sources});
  }
  return blueprint;
}

}  // namespace kiln::cuda
