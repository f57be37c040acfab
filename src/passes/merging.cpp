// Products that share an input, or whose results are added, become one.

#include <map>

#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The one product whose columns are those of all of `members`.
Value merge(Rewriter& b, const Values& members) {
  const int columns = members[0]->inputs[1]->rank() - 1;
  Values inputs = {b[members[0]->inputs[0]],
                   b.concat(mapped(members, [&](Value m) { return b[m->inputs[1]]; }), columns)};
  if (std::ranges::any_of(members, [](Value m) { return m->inputs.size() == 3; })) {
    const auto bias_of = [&](Value m) {
      return m->inputs.size() == 3 ? b[m->inputs[2]] : b.splat({m->dtype(), {m->dim(-1)}}, 0);
    };
    inputs.push_back(b.concat(mapped(members, bias_of), 0));
  }
  for (const Value member : members) add_origins(b.origins, member->origins);
  Type type = members[0]->type;
  type.shape.back() = inputs[1]->dim(columns);
  return b.add(members[0]->op, inputs, type);
}

/// Whether two products of one input differ only in their columns.
bool are_alike(Value a, Value b) {
  const auto but_last = [](Value x) { return sublist(x->shape(), 0, x->rank() - 1); };
  return a->op == b->op && but_last(a) == but_last(b) &&
         but_last(a->inputs[1]) == but_last(b->inputs[1]);
}

Graph merge_products(const Graph& graph, Builder::Options options, bool (*is_wanted)(Value)) {
  const std::vector<bool> is_static = find_static_nodes(graph);
  const auto is_projection = [&](Value node) {
    // A width that is no multiple of 8 would leave its neighbours misaligned.
    return is_wanted(node) && !is_static[node->id] && node->dtype() == node->inputs[0]->dtype() &&
           remainder(node->dim(-1), 8) == 0 &&
           std::all_of(node->inputs.begin() + 1, node->inputs.end(),
                       [&](Value x) { return is_static[x->id]; });
  };
  struct Siblings {
    Values members;
    Value merged = nullptr;
    Dim columns_taken;
  };
  std::map<int, std::vector<Siblings>> by_input;
  const auto siblings_of = [&](Value node) -> Siblings& {
    std::vector<Siblings>& all = by_input[node->inputs[0]->id];
    const auto found = std::ranges::find_if(
        all, [&](const Siblings& siblings) { return are_alike(siblings.members[0], node); });
    return found != all.end() ? *found : all.emplace_back();
  };
  for (const Value node : graph.nodes()) {
    if (is_projection(node)) siblings_of(node).members.push_back(node);
  }
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value node) {
    if (!is_projection(node) || siblings_of(node).members.size() == 1) return b.copy(node);
    Siblings& siblings = siblings_of(node);
    if (!siblings.merged) siblings.merged = merge(b, siblings.members);
    const Value columns =
        b.slice(siblings.merged, node->rank() - 1, siblings.columns_taken, node->dim(-1));
    siblings.columns_taken += node->dim(-1);
    return columns;
  });
}

Value merge_terms(Rewriter& b, Value sum) {
  const auto operands = [&](size_t i) {
    Values found;
    for (const Value term : sum->inputs) {
      if (i < term->inputs.size()) found.push_back(b[term->inputs[i]]);
    }
    return found;
  };
  for (const Value term : sum->inputs) add_origins(b.origins, term->origins);
  Values inputs = {b.concat(operands(0), sum->rank() - 1), b.concat(operands(1), sum->rank() - 2)};
  if (const Values biases = operands(2); !biases.empty())
    inputs.push_back(biases.size() == 1 ? biases[0]
                                        : b.apply(ScalarOp::Add, {biases[0], biases[1]}));
  return b.add(sum->inputs[0]->op, inputs, sum->type);
}

}  // namespace

Graph merge_summed_convolutions(const Graph& graph, Builder::Options options) {
  const std::vector<bool> is_static = find_static_nodes(graph);
  const std::vector<int> uses = graph.use_counts();
  const auto is_term = [&](Value x) {
    return takes_each_pixel_alone(x) && uses[x->id] == 1 && is_static[x->inputs[1]->id] &&
           remainder(x->inputs[0]->dim(-1), 8) == 0;
  };
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value node) {
    if (!node->applies(ScalarOp::Add) || !std::ranges::all_of(node->inputs, is_term))
      return b.copy(node);
    // Should the images have to be copied together, that still moves less than storing a term.
    const Dim channels = node->inputs[0]->inputs[0]->dim(-1) + node->inputs[1]->inputs[0]->dim(-1);
    return is_less(channels, node->dim(-1)) ? merge_terms(b, node) : b.copy(node);
  });
}

Graph merge_projections(const Graph& graph, Builder::Options options) {
  return merge_products(graph, options, [](Value node) {
    return node->is<op::MatMul>() && node->inputs[1]->rank() == 2;
  });
}

Graph merge_convolutions(const Graph& graph, Builder::Options options) {
  return merge_products(graph, options, [](Value node) {
    return node->is<op::Conv>() && node->as<op::Conv>()->groups == 1;
  });
}

}  // namespace kiln
