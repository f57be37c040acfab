#include "passes/precision.h"

#include "passes/match.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// Casts beneath views, so that all views of a weight share one copy of it.
Value cast_beneath_views(Rewriter& b, Value x, DType dtype) {
  if (x->dtype() == dtype || !x->is<op::Transpose, op::Reshape, op::Broadcast>())
    return b.cast(x, dtype);
  return b.same_view(x, cast_beneath_views(b, x->inputs[0], dtype));
}

}  // namespace

void restore_output_types(Graph& graph, const Graph& original) {
  Builder b(graph);
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    b.origins = graph.outputs[i]->origins;
    graph.outputs[i] = b.cast(graph.outputs[i], original.outputs[i]->dtype());
  }
}

Graph narrow_floats(const Graph& graph, DType narrow, Builder::Options options,
                    const NodeNames& wide_nodes) {
  const std::vector<Storage> storage = choose_storage(graph, narrow, wide_nodes);
  Graph result = Rewriter::rebuild(graph, options, [&](Rewriter& b, Value old) {
    const Storage& own = storage[old->id];
    Values operands;
    for (const Value operand : old->inputs) {
      const bool follows = own.works_narrow && follows_reader(old, operands.size());
      operands.push_back(cast_beneath_views(b, b[operand], follows ? narrow : operand->dtype()));
    }
    const Value value =
        b.add(old->op, operands, {own.works_narrow ? narrow : old->dtype(), old->shape()});
    return own.is_narrow ? b.cast(value, narrow) : value;
  });
  restore_output_types(result, graph);
  return result;
}

Graph narrow_weights(const Graph& graph, DType narrow, Builder::Options options,
                     const NodeNames& wide_nodes) {
  const std::vector<Storage> storage = choose_storage(graph, narrow, wide_nodes);
  const std::vector<bool> is_static = find_static_nodes(graph);
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value old) {
    const bool is_gemm =
        old->is<op::MatMul>() || (old->is<op::Conv>() && old->inputs[1]->dim(-2) != 1);
    if (!is_gemm || !storage[old->id].works_narrow || is_static[old->id] ||
        !is_static[without<op::Broadcast>(old->inputs[1])->id])
      return b.copy(old);
    Values operands = mapped(old->inputs, [&](Value operand) { return b[operand]; });
    // A filter's cast stays on top, where a target that transforms filters can look through it.
    operands[1] = old->is<op::Conv>() ? b.cast(operands[1], narrow)
                                      : cast_beneath_views(b, operands[1], narrow);
    return b.add(old->op, operands, old->type);
  });
}

Graph widen_floats(const Graph& graph) {
  return Rewriter::rebuild(graph, {}, [](Rewriter& b, Value old) {
    const DType dtype =
        is_float(old->dtype()) && !is_tiny(old->dtype()) ? DType::F64 : old->dtype();
    if (old->inputs.empty()) return b.cast(b.copy(old), dtype);
    if (old->applies(ScalarOp::Bitcast))
      return b.cast(b.bitcast(b.cast(b[old->inputs[0]], old->inputs[0]->dtype()), old->dtype()),
                    dtype);
    return b.add(old->op, mapped(old->inputs, [&](Value operand) { return b[operand]; }),
                 {dtype, old->shape()});
  });
}

}  // namespace kiln
