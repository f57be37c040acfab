#include "targets/cuda/codegen/gemm/shared_matrices.h"

#include "kernel/indexing.h"
#include "passes/match.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"

namespace kiln::cuda {
namespace {

/// A matmul's second operand, where that is `items` repetitions of the same matrices.
struct RepeatedMatrices {
  Value source;  ///< One repetition, in any shape.
  Dim items, heads;
  bool is_transposed;
};

std::optional<RepeatedMatrices> match_repeated_matrices(Value matmul) {
  if (!matmul->is<op::MatMul>() || matmul->inputs.size() != 2 || matmul->inputs[1]->rank() < 3)
    return std::nullopt;
  const Value operand = matmul->inputs[1];
  const int rank = operand->rank();
  const auto* transpose = operand->as<op::Transpose>();
  const bool is_transposed =
      transpose && transpose->order == joined(sequence(0, rank - 2), {rank - 1, rank - 2});
  const Value repeated = without<op::Reshape>(is_transposed ? operand->inputs[0] : operand);
  if (!repeated->is<op::Broadcast>() ||
      repeated->inputs[0]->shape() != collapsed(repeated->shape(), {0}))
    return std::nullopt;
  const auto heads = exact_div(product(sublist(operand->shape(), 0, rank - 2)), repeated->dim(0));
  if (!heads || *heads == 1) return std::nullopt;
  return RepeatedMatrices{repeated->inputs[0], repeated->dim(0), *heads, is_transposed};
}

/// How many of a matmul's last batch axes share one matrix, as the heads of multi-query attention
/// do. It is 0 if all of them do, which a batch stride of zero serves.
int axes_that_share_a_matrix(Value matmul) {
  if (!matmul->is<op::MatMul>() || !matmul->inputs[1]->is<op::Broadcast>()) return 0;
  const Value operand = matmul->inputs[1];
  const int batch_axes = operand->rank() - 2;
  int kept = batch_axes;
  while (kept > 0 && operand->inputs[0]->dim(kept - 1) == 1) --kept;
  const bool repeats = product(sublist(operand->shape(), kept, batch_axes)) != 1;
  return kept > 0 && repeats ? batch_axes - kept : 0;
}

Value fold_last_axes_into_rows(Rewriter& b, Value old, int count) {
  const int kept = old->rank() - 2 - count;
  const Shape batch = sublist(old->shape(), 0, kept);
  const Dim m = product(sublist(old->shape(), kept, old->rank() - 1));
  const Dim n = old->dim(-1), k = old->inputs[0]->dim(-1);
  Values inputs = mapped(old->inputs, [&](Value x) { return b[x]; });
  inputs[0] = b.reshape(inputs[0], joined(batch, {m, k}));
  inputs[1] = b.broadcast(b.squeeze(b[old->inputs[1]->inputs[0]], sequence(kept, kept + count)),
                          joined(batch, {k, n}));
  return b.reshape(b.add(old->op, inputs, {old->dtype(), joined(batch, {m, n})}), old->shape());
}

Value fold_batch_into_rows(Rewriter& b, Value old) {
  if (const int count = axes_that_share_a_matrix(old); count > 0)
    return fold_last_axes_into_rows(b, old, count);
  const auto repeated = match_repeated_matrices(old);
  if (!repeated) return b.copy(old);
  const auto& [source, items, heads, is_transposed] = *repeated;
  const Dim m = old->dim(-2), n = old->dim(-1), k = old->inputs[0]->dim(-1);
  const Value by_head = b.move_axis(b.reshape(b[old->inputs[0]], {items, heads, m, k}), 1, 0);
  const Value rows = b.reshape(by_head, {heads, items * m, k});
  if (!strided_view(rows)) return b.copy(old);
  const Value matrices = is_transposed ? b.transpose(b.reshape(b[source], {heads, n, k}))
                                       : b.reshape(b[source], {heads, k, n});
  const Value result = b.reshape(b.matmul(rows, matrices, old->dtype()), {heads, items, m, n});
  return b.reshape(b.move_axis(result, 0, 1), old->shape());
}

}  // namespace

std::optional<Graph> fold_batches_into_rows(const Graph& graph, const Gpu& gpu) {
  const auto matches = [](Value node) {
    return axes_that_share_a_matrix(node) > 0 || match_repeated_matrices(node);
  };
  if (std::ranges::none_of(graph.nodes(), matches)) return std::nullopt;
  return Rewriter::rebuild(graph, gpu.options.passes.builder_options(), fold_batch_into_rows);
}

}  // namespace kiln::cuda
