#include "passes/weights.h"

#include <unordered_map>

#include "ir/products.h"
#include "ir/text_form.h"
#include "passes/match.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/limits.h"
#include "support/mapped_file.h"
#include "support/parallel.h"

namespace kiln {
namespace {

bool is_stored_constant(Value node) {
  return node->is<op::Constant>() && !(node->type.count() == 1 && splat_value(node));
}

/// Whether a kernel does better to redo `node` than to read its result.
bool is_better_redone(Value node) {
  if (node->inputs.empty()) return !is_stored_constant(node);
  const bool widens =
      node->applies(ScalarOp::Cast) && size_of(node->dtype()) > size_of(node->inputs[0]->dtype());
  return node->is<op::Reshape, op::LaidOut, op::Broadcast, op::Unpack>() || widens;
}

/// No more may be made of constants than a wide copy of them, and a fixed amount.
void check_growth(const Graph& graph, const Values& cone) {
  constexpr int64_t kWidening = 16;
  int64_t allowed = limits::kExpandedBytes;
  for (const Value node : cone)
    allowed += node->is<op::Constant>() ? kWidening * node->type.bytes().offset() : 0;
  if (cone.back()->type.bytes().offset() > allowed)
    reject("{}: the constant {} is more than {} bytes larger than what it is made of",
           graph.origin_of(cone.back()), cone.back()->type.to_string(), limits::kExpandedBytes);
}

Weight make_weight(const Graph& graph, Value value) {
  Values cone = {value};
  std::unordered_map<Value, Value> copies = {{value, nullptr}};
  for (size_t i = 0; i < cone.size(); ++i) {
    for (const Value operand : cone[i]->inputs) {
      if (copies.emplace(operand, nullptr).second) cone.push_back(operand);
    }
  }
  std::ranges::sort(cone, {}, &Node::id);
  check_growth(graph, cone);
  Weight weight{graph.empty_like(), {}};
  for (const Value node : cone) {
    if (is_stored_constant(node)) weight.sources.push_back(node->as<op::Constant>()->value);
    copies[node] =
        weight.recipe.append(is_stored_constant(node) ? op::Input{} : node->op,
                             mapped(node->inputs, [&](Value operand) { return copies[operand]; }),
                             node->type, node->origins);
  }
  weight.recipe.outputs = {copies[value]};
  return weight;
}

/// Which nodes become weights: for each path from a reader at run time, the first that is worth it.
std::vector<bool> choose_weights(const Graph& graph, bool precompute) {
  const std::vector<bool> is_static = find_static_nodes(graph);
  std::vector<bool> is_read(graph.size()), must_be_dense(graph.size()), is_weight(graph.size());
  for (const Value output : graph.outputs) is_read[output->id] = true;
  for (auto id = std::ssize(graph) - 1; id >= 0; --id) {
    const Value node = graph.nodes()[id];
    if (!is_read[id]) continue;
    // A matmul reads a transpose in place, and another reader may share the table beneath it.
    const bool is_matrix_view = node->is<op::Transpose>() && node->rank() == 2;
    const bool is_redone = (is_better_redone(node) || is_matrix_view) && !must_be_dense[id];
    is_weight[id] = precompute ? is_static[id] && !is_redone : is_stored_constant(node);
    if (is_weight[id]) continue;
    for (const Value operand : node->inputs) is_read[operand->id] = true;
    if (node->is_product()) {
      const ProductOperands operands = ProductOperands::of(node);
      for (const Value row : {operands.bias, operands.scale}) {
        if (row) must_be_dense[row->id] = true;
      }
    }
    if (node->is<op::LaidOut>() && node->inputs[0]->is<op::Transpose>())
      must_be_dense[node->inputs[0]->id] = true;
    if (node->is<op::GroupedMatMul>()) must_be_dense[node->inputs[1]->id] = true;
    if (node->is<op::Unpack>()) must_be_dense[node->inputs[0]->id] = true;
  }
  return is_weight;
}

std::vector<bool> find_k_major(const Graph& graph,
                               const std::function<bool(Value)>& prefers_k_major) {
  std::vector<int> others = graph.use_counts();
  for (const Value node : graph.nodes()) {
    if (node->is<op::MatMul>() && node->inputs[1]->rank() == 2 && prefers_k_major(node))
      --others[node->inputs[1]->id];
  }
  return mapped(others, [](int count) { return count == 0; });
}

}  // namespace

std::string key_of(const Tensor& constant) {
  return constant.describe() + fingerprint_of(constant.bytes());
}

std::vector<std::string> keys_of(const std::vector<Weight>& weights, bool checks_overflow) {
  std::vector<std::string> keys(weights.size());
  parallel_for(std::ssize(weights), 1, [&](int64_t i, int64_t) {
    // A weight that was made without checks may hold an overflow that nobody has seen.
    std::string text = to_text(weights[i].recipe) + (checks_overflow ? "checked" : "");
    for (const Tensor& source : weights[i].sources) text += key_of(source);
    keys[i] = content_hash(text);
  });
  return keys;
}

WeightedGraph extract_weights(const Graph& graph, bool precompute,
                              const std::function<bool(Value)>& prefers_k_major) {
  const std::vector<bool> is_weight = choose_weights(graph, precompute);
  const std::vector<bool> is_k_major = precompute && prefers_k_major
                                           ? find_k_major(graph, prefers_k_major)
                                           : std::vector<bool>(graph.size());
  WeightedGraph result;
  result.graph = Rewriter::rebuild(graph, {.fold_constants = false}, [&](Rewriter& b, Value node) {
    if (!is_weight[node->id]) return b.copy(node);
    Graph& recipe = result.weights.emplace_back(make_weight(graph, node)).recipe;
    Value& made = recipe.outputs[0];
    if (is_k_major[node->id]) {
      made = recipe.append(op::Transpose{{1, 0}}, {made},
                           {node->dtype(), {node->dim(1), node->dim(0)}}, node->origins);
    }
    const Value input =
        b.add(op::Input{fmt::format("weight {}", result.weights.size())}, {}, made->type);
    if (!is_k_major[node->id]) return input;
    return b.add(op::LaidOut{}, {input}, {node->dtype(), node->shape(), {1, 0}});
  });
  return result;
}

}  // namespace kiln
