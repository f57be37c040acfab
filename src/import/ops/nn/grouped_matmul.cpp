// GroupedMatMul, which is also what mixtures of experts are made of.

#include "import/ops/nn/grouped_matmul.h"

#include "import/registry.h"

namespace kiln {
namespace {

Value grouped_matmul(NodeContext& n) {
  const Value given = n.input(1, 3);
  const auto weights = GroupedWeights::of_floats(n, n.flag("transB") ? given : n.transpose(given));
  const Value chosen = n.bounded(n.input(2, 2), weights.groups - 1, "an index must name a group");
  return weights.multiply(n, n.unsqueeze(n.input(0, 2), {1}), chosen, n.optional_input(3));
}

const Registration kGroupedMatmulOperators([](Domains& to) {
  to.standard.add("GroupedMatMul", 29, grouped_matmul);
  to.standard.limit("GroupedMatMul", "Each shape of the weights is compiled apart");
});

}  // namespace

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
