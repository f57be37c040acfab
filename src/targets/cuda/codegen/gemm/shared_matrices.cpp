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

Value fold_batch_into_rows(Rewriter& b, Value old) {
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
  const auto matches = [](Value node) { return match_repeated_matrices(node).has_value(); };
  if (std::ranges::none_of(graph.nodes(), matches)) return std::nullopt;
  return Rewriter::rebuild(graph, gpu.options.passes.builder_options(), fold_batch_into_rows);
}

}  // namespace kiln::cuda
