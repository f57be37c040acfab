#include "passes/overflow.h"

#include <algorithm>
#include <ranges>

#include "ir/overflow.h"
#include "passes/match.h"
#include "passes/rewriter.h"

namespace kiln {
namespace {

/// Whether a handwritten kernel reads this operand. Generated code reads attention's further ones.
bool is_read_by_hand(Value reader, size_t operand) {
  if (reader->attention()) return operand < 3;
  if (reader->is<op::Update>()) return false;
  return reader->is_product() || reader->is<op::Pool>() || reader->has_extern_kernel();
}

bool passes_infinity_on(Value reader, size_t operand) {
  if (reader->dtype() != DType::F16) return false;
  return reader->is_product() || (reader->attention() && operand == 2);
}

bool moves_nothing(Value node) { return node->is_view() || node->is<op::LaidOut>(); }

/// For each node, whether a generated kernel reads it or a view of it.
std::vector<bool> find_read_by_generated(const Graph& graph) {
  std::vector<bool> is_read(graph.size());
  for (const Value node : std::views::reverse(graph.nodes())) {
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      if (moves_nothing(node) ? is_read[node->id] : !is_read_by_hand(node, i))
        is_read[node->inputs[i]->id] = true;
    }
  }
  return is_read;
}

}  // namespace

Graph expose_overflows(const Graph& graph) {
  const std::vector<bool> is_read_by_generated = find_read_by_generated(graph);
  std::vector<bool> is_copied(graph.size());
  // One copy serves as many views as it can without coming between a product and its epilogue.
  const auto expose = [&](Value value) {
    value = without<op::LaidOut>(value);
    Value copied = value;
    while (value->is_view()) {
      value = value->inputs[0];
      if (!is_read_by_generated[value->id]) copied = value;
    }
    if (is_rounded_unchecked(value)) is_copied[copied->id] = true;
  };
  std::ranges::for_each(graph.outputs, expose);
  for (const Value node : graph.nodes()) {
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      if (is_read_by_hand(node, i) && !passes_infinity_on(node, i)) expose(node->inputs[i]);
    }
  }
  return Rewriter::rebuild(graph, {.fold_constants = false}, [&](Rewriter& b, Value old) {
    const Value node = b.copy(old);
    return is_copied[old->id] ? b.add(op::Elementwise{ScalarOp::Cast}, {node}, node->type) : node;
  });
}

}  // namespace kiln
