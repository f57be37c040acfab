// A grouped matmul is an ordinary one for each group that is in use, on the rows that name it. The
// weights of the other groups are never read.

#include "support/algorithm.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

/// The product of some rows of `all`, which are picked by their numbers.
struct GroupProduct final : Products {
  Matrix all{}, weights{};
  const int64_t* picked = nullptr;  ///< Rows of the result.
  int64_t experts_per_row = 1;      ///< Of those, for each row of `all`.

  template <class T>
  RowsOf<T> gather(Range own, Range terms, T* room) const {
    for (int64_t i = 0; i < own.size(); ++i) {
      const int64_t row = picked[own.first + i] / experts_per_row;
      copy_rows(all, {row, row + 1}, terms, room + i * terms.size(), terms.size());
    }
    return {room, terms.size()};
  }
  FloatRows left(int64_t, Range own, Range terms, float* room) const override {
    return gather(own, terms, room);
  }
  RowsOf<uint16_t> left_pairs(int64_t, Range own, Range terms, uint16_t* room) const override {
    return gather(own, terms, room);
  }
  Matrix right(int64_t) const override { return weights; }
};

struct PlannedGroups {
  DType dtype;
  Dim rows, experts_per_row;
  int64_t groups, columns, depth;
  std::optional<Fields> fields;
  PlannedFactors weights;
  plan::Address left, choices, result, order, sums;

  void operator()(const TaskFrame& frame) const {
    const int64_t count = frame(rows);
    const auto* const group_of = frame.at<int64_t>(choices);
    auto* const sorted = frame.at<int64_t>(order);
    std::iota(sorted, sorted + count, 0);
    std::sort(sorted, sorted + count, [&](int64_t i, int64_t j) {
      return std::pair(group_of[i], i) < std::pair(group_of[j], j);
    });
    GroupProduct product;
    product.columns = columns;
    product.depth = depth;
    product.left_type = dtype;
    product.fields = fields;
    product.all = {frame.at(left), dtype, depth, 1};
    product.experts_per_row = frame(experts_per_row);
    auto* const sorted_sums = frame.at<float>(sums);
    for (int64_t first = 0; first < count; first += product.rows) {
      const int64_t group = group_of[sorted[first]];
      product.picked = sorted + first;
      product.rows = std::find_if(sorted + first, sorted + count,
                                  [&](int64_t row) { return group_of[row] != group; }) -
                     product.picked;
      // A bad index has been reported by the gather that checked it.
      product.weights = weights.bind(frame)[std::clamp<int64_t>(group, 0, groups - 1)];
      multiply(product, {{sorted_sums + first * columns, columns}}, frame);
    }
    const Converter put = converter(DType::F32, dtype);
    share_out(frame.team, count, columns, [&](Range own) {
      for (int64_t i = own.first; i < own.last; ++i)
        put(sorted_sums + i * columns, 1, frame.at(result) + sorted[i] * columns * size_of(dtype),
            1, columns);
    });
  }
};

}  // namespace

Task lower_grouped_matmul(TaskBuilder& b, const Anchor& anchor) {
  const Value node = anchor.node, left = node->inputs[0], weights = node->inputs[1];
  const op::GroupedMatMul& grouped = *node->as<op::GroupedMatMul>();
  const int64_t groups = weights->dim(0).offset(), columns = node->dim(2).offset(),
                depth = left->dim(2).offset();
  const Dim rows = node->dim(0) * node->dim(1);
  Factors factors{
      {anchor.operands[1].base, 0, {columns * depth, 1, depth}}, groups, depth, columns};
  std::optional<Fields> fields;
  if (grouped.bits) {
    fields = {*grouped.bits, weights->dim(2).offset() - grouped.head(), weights->dim(1).offset(),
              grouped.zero_point};
    factors.depth = fields->rows();
    factors.layout.strides = {fields->rows() * columns, columns, 1};
  }
  const PlannedFactors planned = b.read_factors(factors);
  // The kernels read quantised values only from panels, which are made at load.
  if (fields && !planned.is_packed) return lower_by_reference(b, node);
  b.step.flops = 2 * node->type.count() * depth;
  return PlannedGroups{.dtype = node->dtype(),
                       .rows = rows,
                       .experts_per_row = left->dim(1) == 1 ? node->dim(1) : 1,
                       .groups = groups,
                       .columns = columns,
                       .depth = depth,
                       .fields = fields,
                       .weights = planned,
                       .left = b.read(anchor.operands[0].base),
                       .choices = b.read(anchor.operands[2].base),
                       .result = b.write(node),
                       .order = b.scratch(rows * sizeof(int64_t)),
                       .sums = b.scratch(rows * columns * sizeof(float))};
}

}  // namespace kiln::cpu
