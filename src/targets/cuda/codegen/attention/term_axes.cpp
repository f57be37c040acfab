#include "targets/cuda/codegen/attention/term_axes.h"

#include "ir/fold.h"
#include "ir/stored_copy.h"
#include "support/algorithm.h"

namespace kiln::cuda {

TermVariation::TermVariation(const Graph& graph) {
  const std::vector<bool> is_cheap = find_cheap_nodes(graph);
  is_stored_ = mapped(graph.nodes(), [&](Value node) -> bool {
    return node->is<op::Input>() || is_stored_copy(node) ||
           (node->is<op::Constant>() && !splat_value(node)) ||
           (!is_cheap[node->id] && !node->is_view());
  });
}

std::vector<bool> TermVariation::of(Value attention, const Values& terms) const {
  const Coordinates at = variables_over(terms[0]->shape());
  const auto results = mapped(terms, [&](Value term) { return Element{term, at}; });
  const kernel::Kernel kernel =
      kernel::build_kernel({.root = attention, .results = results}, is_stored_);
  return mapped(at, [&](const Dim& variable) { return kernel.varies_with(variable); });
}

}  // namespace kiln::cuda
