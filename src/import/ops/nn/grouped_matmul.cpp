// GroupedMatMul, which is also what mixtures of experts are made of.

#include "import/ops/nn/grouped_matmul.h"

#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

Value grouped_matmul(NodeContext& n) {
  const Value given = n.input(1, 3);
  const auto weights = GroupedWeights::of_floats(n, n.flag("transB") ? given : n.transpose(given));
  const Value chosen = n.bounded(n.input(2, 2), weights.groups - 1, "an index must name a group");
  return weights.multiply(n, n.unsqueeze(n.input(0, 2), {1}), chosen, n.optional_input(3));
}

/// If `matrices` [..., rows, columns] are looked up in a table of a fixed shape, their numbers.
Value numbers_of_matrices(Value matrices) {
  const auto* gather = matrices->as<op::Gather>();
  const int rank = matrices->rank();
  if (!gather || gather->sources != Axes{op::Gather::kIndexed, rank - 2, rank - 1}) return nullptr;
  const Value table = matrices->inputs[0], spread = matrices->inputs[1];
  const bool picks_whole_matrices =
      spread->is<op::Broadcast>() && spread->inputs[0]->dim(-1) == 1 &&
      spread->inputs[0]->dim(-2) == 1 && table->dim(1) == matrices->dim(-2) &&
      table->dim(2) == matrices->dim(-1);
  return picks_whole_matrices && static_extents(table->shape()) ? spread->inputs[0] : nullptr;
}

const Registration kGroupedMatmulOperators([](Domains& to) {
  to.standard.add("GroupedMatMul", 29, grouped_matmul);
  to.standard.limit("GroupedMatMul", "Each shape of the weights is compiled apart");
});

}  // namespace

Value as_grouped_matmul(NodeContext& n, Value a, Value b) {
  const int rank = a->rank();
  if (rank < 3 || b->rank() != rank || !is_float(a->dtype()) || a->dtype() != b->dtype())
    return nullptr;
  const bool table_is_first = numbers_of_matrices(a) && b->dim(-1) == 1;
  if (!table_is_first && !(numbers_of_matrices(b) && a->dim(-2) == 1)) return nullptr;
  const Value matrices = table_is_first ? a : b, vectors = table_is_first ? b : a,
              table = matrices->inputs[0];
  const Shape batch =
      n.broadcast_shape(sublist(a->shape(), 0, rank - 2), sublist(b->shape(), 0, rank - 2));
  const auto as_rows = [&](Value x) {
    return n.reshape(n.broadcast(x, joined(batch, {x->dim(-2), x->dim(-1)})),
                     {product(batch), 1, x->dim(-2) * x->dim(-1)});
  };
  const auto weights = GroupedWeights::of_floats(n, table_is_first ? table : n.transpose(table));
  const Value chosen =
      n.take(n.line({weights.groups}, 0), 0, n.squeeze(as_rows(numbers_of_matrices(matrices)), {2}),
             matrices->as<op::Gather>()->rule);
  return weights.multiply(n, as_rows(vectors), chosen, nullptr)
      .reshape(joined(batch, {a->dim(-2), b->dim(-1)}));
}

GroupedWeights GroupedWeights::of_floats(NodeContext& n, Value weights) {
  const Extents shape = {n.fixed(weights->dim(0)), n.fixed(weights->dim(1)),
                         n.fixed(weights->dim(2))};
  return {{}, n.reshape(weights, to_shape(shape)), shape[0], shape[1], shape[2]};
}

Formula GroupedWeights::multiply(NodeContext& n, Value rows, Value chosen, Value bias) const {
  const DType dtype = rows->dtype();
  if (!is_float(dtype) || is_tiny(dtype)) reject("expected floating-point data, found {}", dtype);
  if (!form.bits && stored->dtype() != dtype)
    reject("the weights must be {}, found {}", dtype, stored->dtype());
  rows = n.conform(rows, {chosen->dim(0), rows->dim(1), depth},
                   "each row must have its groups, and be as long as a row of the weights");
  const Type type{dtype, {chosen->dim(0), chosen->dim(1), columns}};
  const bool has_weights = groups > 0 && columns > 0 && depth > 0;
  const Formula sums =
      n(has_weights ? n.add(form, {rows, stored, chosen}, type) : n.splat(type, 0));
  if (!bias) return sums;
  return sums +
         n.take(n.conform(bias, {groups, columns}, "each group must have a bias"), 0, chosen);
}

}  // namespace kiln
