// Products that share an input become one.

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
  struct Family {
    Values members;
    Value merged = nullptr;
    Dim columns_taken;
  };
  std::map<int, std::vector<Family>> by_input;
  const auto family_of = [&](Value node) -> Family& {
    std::vector<Family>& families = by_input[node->inputs[0]->id];
    const auto found = std::ranges::find_if(
        families, [&](const Family& family) { return are_alike(family.members[0], node); });
    return found != families.end() ? *found : families.emplace_back();
  };
  for (const Value node : graph.nodes()) {
    if (is_projection(node)) family_of(node).members.push_back(node);
  }
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value node) {
    if (!is_projection(node) || family_of(node).members.size() == 1) return b.copy(node);
    Family& family = family_of(node);
    if (!family.merged) family.merged = merge(b, family.members);
    const Value columns =
        b.slice(family.merged, node->rank() - 1, family.columns_taken, node->dim(-1));
    family.columns_taken += node->dim(-1);
    return columns;
  });
}

}  // namespace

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
