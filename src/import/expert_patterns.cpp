#include "import/expert_patterns.h"

#include <ranges>

#include "import/expert_loop.h"
#include "import/node_matcher.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using onnx::ModelNode;

/// With no step. `slice` may be null.
bool slices_first_axis(const NodeMatcher& m, const ModelNode* slice) {
  return slice && slice->inputs.size() == 4 && m.integers(slice->inputs[3]) == Extents{0};
}

/// PyTorch's grouped_mm as transformers exports it: a Concat of one MatMul for each expert, on the
/// slice of the rows that ends at its running count.
std::vector<ModelNode> match_sliced_matmuls(const NodeMatcher& m, const ModelNode& concat) {
  if (!is_standard(concat, "Concat") || concat.integer("axis", -1) != 0 || concat.inputs.size() < 2)
    return {};
  std::string rows, ends, last_end;
  onnx::Names weights;
  for (const std::string& part : concat.inputs) {
    const ModelNode* matmul = m.maker(part, "MatMul", 2);
    const ModelNode* slice = matmul ? m.maker(matmul->inputs[0], "Slice") : nullptr;
    const ModelNode* end =
        slices_first_axis(m, slice) ? m.maker(slice->inputs[2], "Slice") : nullptr;
    const int64_t expert = std::ssize(weights);
    if (!slices_first_axis(m, end) || m.integers(end->inputs[1]) != Extents{expert} ||
        m.integers(end->inputs[2]) != Extents{expert + 1})
      return {};
    const bool follows_on = expert == 0 ? m.integers(slice->inputs[1]) == Extents{0}
                                        : slice->inputs[1] == last_end &&
                                              slice->inputs[0] == rows && end->inputs[0] == ends;
    if (!follows_on) return {};
    rows = slice->inputs[0];
    ends = end->inputs[0];
    last_end = slice->inputs[2];
    weights.push_back(matmul->inputs[1]);
  }
  const bool are_matrices = std::ranges::all_of(weights, [&](const std::string& name) {
    const ModelNode* squeeze = m.maker(name, "Squeeze");
    return squeeze || (m.initializer(name) && m.initializer(name)->rank() == 2);
  });
  if (!are_matrices || !m.maker(m.beneath(ends, {"Cast"}), "CumSum")) return {};
  return {recognised_node(concat, kMatMulByEnds, joined({rows, ends}, weights))};
}

/// A sum over all experts, by shares that are the best few scattered among zeros.
std::vector<ModelNode> match_dense_experts(const NodeMatcher& m, const ModelNode& sum) {
  if (!is_standard(sum, "ReduceSum") || sum.inputs.size() != 2 || sum.integer("keepdims", 1) != 0 ||
      m.integers(sum.inputs[1]) != Extents{0})
    return {};
  const ModelNode* product = m.maker(sum.inputs[0], "Mul", 2);
  for (size_t side = 0; product && side < 2; ++side) {
    const std::string& shares = product->inputs[side];
    const ModelNode* turn = m.maker(m.beneath(shares, {"Reshape", "Unsqueeze"}), "Transpose", 1);
    if (!turn || !has_attribute(*turn, "perm", Extents{1, 0})) continue;
    const ModelNode* scatter = m.maker(turn->inputs[0], "ScatterElements", 3);
    if (!scatter || std::abs(scatter->integer("axis", 0)) != 1 || !replaces(*scatter) ||
        !m.is_zeros(scatter->inputs[0]) || !m.are_best_of_rows(scatter->inputs[1]))
      continue;
    return {recognised_node(sum, kSumOfChosen,
                            {product->inputs[1 - side], shares, scatter->inputs[1],
                             scatter->inputs[2], scatter->inputs[0]})};
  }
  return {};
}

}  // namespace

ExpertPatterns::ExpertPatterns(const onnx::Model& model) {
  const auto routes = [](const ModelNode& node) { return is_standard(node, "TopK"); };
  if (std::ranges::none_of(model.nodes, routes)) return;
  const NodeMatcher matcher(model);
  for (const ModelNode& node : model.nodes) {
    if (node.outputs.size() != 1) continue;
    for (const auto match : {match_expert_loop, match_sliced_matmuls, match_dense_experts}) {
      if (std::vector<ModelNode> nodes = match(matcher, node); !nodes.empty())
        replacements_[&node] = std::move(nodes);
    }
  }
}

Work ExpertPatterns::apply(const Work& work) const {
  const auto is_replaced = [&](const ModelNode* node) { return replacements_.contains(node); };
  if (std::ranges::none_of(work.nodes, is_replaced)) return work;
  Work result{{}, work.outputs};
  std::set<std::string> needed(work.outputs.begin(), work.outputs.end());
  const auto keep_if_needed = [&](const ModelNode& node) {
    const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
    if (std::ranges::none_of(node.outputs, is_needed)) return;
    result.nodes.push_back(&node);
    for (const std::string& name : node.reads()) needed.insert(name);
  };
  for (const ModelNode* node : std::views::reverse(work.nodes)) {
    if (is_replaced(node)) {
      std::ranges::for_each(std::views::reverse(replacements_.at(node)), keep_if_needed);
    } else {
      keep_if_needed(*node);
    }
  }
  std::ranges::reverse(result.nodes);
  return result;
}

}  // namespace kiln
