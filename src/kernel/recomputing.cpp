#include "kernel/recomputing.h"

#include "ir/fence.h"
#include "ir/stored_copy.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

constexpr int kMostRecomputedNodes = 64;

/// Each costs a load that waits for another, where a mask's gathers often turn into arithmetic.
bool looks_up_floats(Value node) { return node->is<op::Gather>() && is_float(node->dtype()); }

Value beneath_views(Value node) { return node->is_view() ? beneath_views(node->inputs[0]) : node; }

}  // namespace

bool is_light(Value node) {
  const auto* elementwise = node->as<op::Elementwise>();
  if (elementwise) return !is_costly(elementwise->function);
  return node->is<op::Gather, op::Concat>() && !node->has_extern_kernel();
}

bool widens(Value node) {
  return node->applies(ScalarOp::Cast) &&
         size_of(node->dtype()) > size_of(node->inputs[0]->dtype());
}

bool ends_a_norm(Value node) {
  constexpr int kMostSteps = 8;  // Its scale and bias, with their casts.
  for (int step = 0; step < kMostSteps && node->is<op::Elementwise>() && is_light(node); ++step) {
    Values large = node->inputs;
    std::erase_if(large, std::mem_fn(&Node::is<op::Broadcast>));
    if (large.size() != 1) return false;
    node = large[0];
  }
  return node->is<op::Norm>() && node->as<op::Norm>()->axes.size() == 1;
}

bool interpolates(Value node) {
  const auto is_tap = [](Value x) {
    return x->applies(ScalarOp::Mul) && std::ranges::any_of(x->inputs, looks_up_floats);
  };
  return node->applies(ScalarOp::Add) && std::ranges::all_of(node->inputs, is_tap);
}

std::vector<bool> find_free_epilogues(const Graph& graph, const GroupingRules& rules) {
  const auto is_pointwise = [](Value node) { return node->is<op::Elementwise, op::Reshape>(); };
  std::vector<bool> leaves(graph.size()), is_free(graph.size());
  for (const Value output : graph.outputs) leaves[storage_of(output)->id] = true;
  for (const Value node : graph.nodes()) {
    // It is better to store a value before it is widened.
    for (const Value x : is_pointwise(node) && !widens(node) ? Values() : node->inputs)
      leaves[storage_of(x)->id] = true;
  }
  for (const Value node : graph.nodes()) {
    const auto leads_here = [&](Value x) { return is_free[x->id] && !leaves[storage_of(x)->id]; };
    is_free[node->id] = is_pointwise(node)
                            ? !widens(node) && std::ranges::any_of(node->inputs, leads_here)
                            : node->is_product() && rules.takes_residual(node);
  }
  return is_free;
}

std::vector<bool> find_cheap_nodes(const Graph& graph) {
  std::vector<bool> is_cheap(graph.size());
  std::vector<std::vector<int>> steps(graph.size());
  for (const Value node : graph.nodes()) {
    is_cheap[node->id] = is_stored_copy(node);
    if (!node->inputs.empty() && !node->is_view() && !is_light(node)) continue;
    // What is broadcast, or looked up in, is small beside the result, and can be stored instead.
    const auto first = node->inputs.begin() + (node->is<op::Broadcast, op::Gather>() ? 1 : 0);
    if (!std::all_of(first, node->inputs.end(), [&](Value x) -> bool { return is_cheap[x->id]; }))
      continue;
    // Where the indices must be stored, so may what they pick.
    if (looks_up_floats(node) && !std::all_of(first, node->inputs.end(), [&](Value x) -> bool {
          return is_cheap[beneath_views(x)->id];
        }))
      continue;
    std::vector<int> own =
        is_light(node) && !is_fence(node) ? std::vector{node->id} : std::vector<int>();
    for (const Value operand : node->inputs) {
      for (const int step : steps[operand->id]) find_or_append(own, step);
    }
    is_cheap[node->id] =
        own.size() <= kMostRecomputedNodes &&
        std::ranges::count_if(own, [&](int id) { return looks_up_floats(graph.nodes()[id]); }) <= 1;
    if (is_cheap[node->id]) steps[node->id] = own;
  }
  return is_cheap;
}

}  // namespace kiln
