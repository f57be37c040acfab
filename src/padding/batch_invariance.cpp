#include "padding/batch_invariance.h"

#include "ir/decompose.h"
#include "padding/axis_part.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::padding {
namespace {

/// The sizes of the batch. Each input may have a symbol of its own for it.
Shape batch_sizes_of(const Graph& graph) {
  Shape sizes;
  for (const Value input : graph.inputs) {
    const bool is_first = input == graph.inputs[0];
    if (input->rank() > 0 && (is_first || !input->dim(0).is_constant()) &&
        !is_less(input->dim(0), 2))
      find_or_append(sizes, input->dim(0));
  }
  // An input that has only a length, such as one of positions, has no rows.
  for (const Value input : graph.inputs) {
    for (int axis = 1; axis < input->rank(); ++axis) {
      if (!input->dim(axis).is_constant()) std::erase(sizes, input->dim(axis));
    }
  }
  return sizes;
}

class RowTracker {
 public:
  explicit RowTracker(const Graph& graph)
      : batch_sizes_(batch_sizes_of(graph)), rows_(graph.size()), counts_rows_(graph.size()) {}

  /// Answers whether the node keeps the rows apart.
  bool visit(Value node) {
    std::optional<AxisPart>& own = rows_[node->id];
    const auto* iota = node->as<op::Iota>();
    if (node->is<op::Input>() && node->rank() > 0 && is_batch(node->dim(0)))
      own = {0, node->dim(0)};
    if (iota && is_batch(node->dim(iota->axis))) {
      counts_rows_[node->id] = true;
      if (!node->dim(iota->axis).is_constant()) own = {iota->axis, node->dim(iota->axis)};
    }
    // The numbers of a fixed batch's rows are folded into constants.
    if (node->is<op::Constant>() && node->rank() > 0)
      counts_rows_[node->id] = is_batch(node->dim(0));
    if (node->dtype() == DType::I64 && (node->is_view() || node->is<op::Elementwise, op::Concat>()))
      counts_rows_[node->id] = any_counts_rows(node->inputs);

    for (int i = 0; i < std::ssize(node->inputs); ++i) {
      const std::optional<AxisPart>& of_operand = rows_[node->inputs[i]->id];
      if (!of_operand) continue;
      const auto found = follow(node, i, *of_operand);
      if (!found && finds_own_row(node)) continue;
      if (!found || (own && (own->axis != found->axis || own->inner != found->inner))) return false;
      own = found;
    }
    return true;
  }

 private:
  bool is_batch(const Dim& size) const { return contains(batch_sizes_, size); }

  bool any_counts_rows(const Values& values) const {
    return std::ranges::any_of(values, [&](Value x) -> bool { return counts_rows_[x->id]; });
  }

  /// As x[arange(batch), positions] does.
  bool finds_own_row(Value node) const {
    return node->is<op::Gather, op::Scatter, op::Sort>() && any_counts_rows(node->inputs);
  }

  std::optional<AxisPart> follow(Value node, int operand, const AxisPart& rows) const {
    // An input may be cut to the batch size of another, where the two have different symbols.
    const auto* slice = node->as<op::Slice>();
    if (slice && slice->steps[rows.axis] == 1 && is_batch(node->dim(rows.axis)))
      return AxisPart{rows.axis, node->dim(rows.axis)};
    auto found = part_in_result(node, operand, rows);
    if (found || !node->is<op::Reshape>() || rows.axis != 0 || node->rank() == 0) return found;
    // So may it be reshaped.
    for (const Dim& size : batch_sizes_) {
      const auto inner = exact_div(node->dim(0), size);
      if (inner && rows.extent * rows.inner == node->inputs[0]->dim(0))
        return AxisPart{0, size, *inner};
    }
    return std::nullopt;
  }

  Shape batch_sizes_;
  std::vector<std::optional<AxisPart>> rows_;
  std::vector<bool> counts_rows_;  // Whether a node is arithmetic on the numbers of the rows.
};

bool sums_open_axis(Value node) {
  if (!is_float(node->dtype()) || node->dtype() == DType::F64) return false;
  if (node->is<op::MatMul>()) return !node->inputs[0]->dim(-1).is_constant();
  const auto* reduce = node->as<op::Reduce>();
  const auto* softmax = node->as<op::Softmax>();
  if (!softmax && !(reduce && reduce->reducer == Reducer::Sum)) return false;
  return !static_extents(select(node->inputs[0]->shape(), softmax ? softmax->axes : reduce->axes));
}

}  // namespace

void require_independent_rows(const Graph& graph) {
  RowTracker tracker(graph);
  for (const Value node : graph.nodes()) {
    if (tracker.visit(node)) continue;
    reject("{}: it mixes the rows of a batch, so batch_invariant cannot hold",
           graph.origin_of(node));
  }
}

Graph sum_open_axes_in_float64(const Graph& graph, Builder::Options options) {
  return Rewriter::rebuild(graph, options, [](Rewriter& b, Value old) {
    if (!sums_open_axis(old)) return b.copy(old);
    const Values wide = mapped(old->inputs, [&](Value x) { return b.cast(b[x], DType::F64); });
    return b.cast(old->is<op::MatMul>() ? decompose_matmul(b, wide)
                                        : b.add(old->op, wide, {DType::F64, old->shape()}),
                  old->dtype());
  });
}

}  // namespace kiln::padding
