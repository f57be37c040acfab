#include "targets/cuda/codegen/gemm/row_order.h"

#include "kernel/indexing.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"

namespace kiln::cuda {
namespace {

Value source_of_views(Value x) { return x->is_view() ? source_of_views(x->inputs[0]) : x; }

/// The matmuls whose rows are a transpose of something that no generated kernel could store in the
/// other order. One with an epilogue is left alone, unless its operand is an attention's result.
std::vector<bool> find_transposed_rows(const Graph& graph) {
  const std::vector<int> use_counts = graph.use_counts();
  std::vector<bool> has_epilogue(graph.size()), is_wanted(graph.size());
  for (const Value node : graph.nodes()) {
    for (const Value x : node->is<op::Elementwise>() ? node->inputs : Values())
      has_epilogue[storage_of(x)->id] = true;
  }
  for (const Value node : graph.nodes()) {
    if (!node->is<op::MatMul>() || node->inputs[1]->rank() != 2) continue;
    const Value rows = storage_of(node->inputs[0]), source = source_of_views(rows);
    const bool is_stored = source->is<op::Input>() || use_counts[source->id] > 1;
    is_wanted[node->id] = rows->is<op::Transpose>() &&
                          (source->is<op::Attention>() || (is_stored && !has_epilogue[node->id]));
  }
  return is_wanted;
}

Value swap_rows_afterwards(Rewriter& b, Value old) {
  const Value a = old->inputs[0];
  const Dim outer = storage_of(a)->dim(0), k = a->dim(-1), n = old->dim(-1);
  const auto inner = exact_div(product(sublist(a->shape(), 0, a->rank() - 1)), outer);
  if (!inner || *inner == 1 || outer == 1) return b.copy(old);
  Values inputs = mapped(old->inputs, [&](Value x) { return b[x]; });
  inputs[0] = b.transpose(b.reshape(inputs[0], {outer, *inner, k}), {1, 0, 2});
  const auto view = strided_view(inputs[0]);
  if (!view || view->strides != strides_of(inputs[0]->shape())) return b.copy(old);
  const Value result = b.add(old->op, inputs, {old->dtype(), {*inner, outer, n}});
  return b.reshape(b.transpose(result, {1, 0, 2}), old->shape());
}

}  // namespace

std::optional<Graph> multiply_rows_as_they_lie(const Graph& graph, const Gpu& gpu) {
  const std::vector<bool> is_wanted = find_transposed_rows(graph);
  if (!contains(is_wanted, true)) return std::nullopt;
  return Rewriter::rebuild(graph, gpu.options.passes.builder_options(), [&](Rewriter& b, Value x) {
    return is_wanted[x->id] ? swap_rows_afterwards(b, x) : b.copy(x);
  });
}

}  // namespace kiln::cuda
