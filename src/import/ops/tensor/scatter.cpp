// ScatterElements, ScatterND, TensorScatter, and ATen's embedding_bag.

#include <cmath>

#include "import/ops/tensor/slice_assignment.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The mean of each element and its updates. That of integers is rounded down.
Value scatter_mean(NodeContext& n, Value data, Value positions, Value updates) {
  DType wide = widened(data->dtype());
  if (is_integer(wide)) wide = is_signed(wide) ? DType::I64 : DType::U64;
  const Formula sums =
      n(n.scatter(n.cast(data, wide), positions, n.cast(updates, wide), Reducer::Sum));
  const Formula counts = n(n.scatter(n.splat({wide, data->shape()}, 1), positions,
                                     n.splat({wide, updates->shape()}, 1), Reducer::Sum));
  if (is_float(wide)) return (sums / counts).as(data->dtype());
  const Formula was_rounded_up = sums.zip(ScalarOp::Fmod, counts) < 0;
  return (sums / counts - was_rounded_up.as(wide)).as(data->dtype());
}

std::string reduction_of(NodeContext& n) {
  return n.choice("reduction", {"none", "add", "mul", "min", "max", "mean"});
}

/// Builder::scatter, by the node's `reduction`.
Value scatter_reducing(NodeContext& n, Value data, Value positions, Value updates) {
  const std::string name = reduction_of(n);
  if (name == "mean") return scatter_mean(n, data, positions, updates);
  return n.scatter(data, positions, updates,
                   name == "add"   ? Reducer::Sum
                   : name == "mul" ? Reducer::Product
                                   : reducer_named(name));
}

/// `indices` from the start of an axis. One that is out of range is an error.
Formula checked(NodeContext& n, Value indices, const Dim& extent) {
  return n(n.take(n.line({extent}, 0), 0, indices));
}

/// Whether each index is repeated over a whole row of `data`, as PyTorch writes index_add.
bool names_rows(Value indices, Value data) {
  if (!indices->is<op::Broadcast>()) return false;
  const auto row_of = [](Value x) { return sublist(x->shape(), 1, x->rank()); };
  return product(row_of(indices->inputs[0])) == 1 && row_of(indices) == row_of(data) &&
         is_less(0, product(row_of(data)));
}

Value scatter_elements(NodeContext& n) {
  const Value data = n.input(0), indices = n.input(1, data->rank());
  const int axis = to_axis(n.integer("axis", 0), data->rank());
  const Value updates = n.conform(n[2], indices->shape(), "there must be an update for each index");
  if (axis == 0 && names_rows(indices, data)) {
    const Value given = n.reshape(indices->inputs[0], {indices->inputs[0]->dim(0)});
    return scatter_reducing(
        n, data, checked(n, n.broadcast(given, {indices->dim(0)}), data->dim(0)), updates);
  }
  const Shape strides = strides_of(data->shape());
  Formula positions = checked(n, indices, data->dim(axis)) * strides[axis];
  for (int other = 0; other < data->rank(); ++other) {
    if (other == axis) continue;
    n.require(Check::AtMost, indices->dim(other), data->dim(other),
              "the indices must be no larger than the data");
    positions = positions + n.along(indices->shape(), other) * strides[other];
  }
  return scatter_reducing(n, data, positions, updates);
}

Value scatter_slices(NodeContext& n) {
  const Formula data = n[0], indices = n[1];
  const int last = to_axis(-1, indices->rank());
  const int64_t depth = n.fixed(indices->dim(last));
  if (depth > data->rank())
    reject("indices of {} coordinates do not fit data of rank {}", depth, data->rank());
  const Shape leading = sublist(indices->shape(), 0, last);
  const Formula updates =
      n(n.conform(n[2], joined(leading, sublist(data->shape(), depth, data->rank())),
                  "there must be an update for each index"));
  if (depth == 1 && reduction_of(n) == "none") {
    if (const Value assigned = assign_to_slice(n, data, indices, updates)) return assigned;
  }
  Formula positions = n(n.splat({DType::I64, leading}, 0));
  for (int axis = 0; axis < depth; ++axis)
    positions = positions * data->dim(axis) + checked(n, indices.at(last, axis), data->dim(axis));
  return scatter_reducing(n, data, positions, updates);
}

/// The places of an update are all different, so each place of the cache can look for its own.
Value update_cache(NodeContext& n) {
  const Formula cache = n[0];
  const int axis = to_axis(n.integer("axis", -2), cache->rank());
  if (axis == 0) reject("the axis must not be the batch");
  const bool wraps = n.choice("mode", {"linear", "circular"}) == "circular";
  const Dim capacity = cache->dim(axis), length = n.input(1, cache->rank())->dim(axis);
  n.require(Check::AtMost, length, capacity, "the update must fit the cache");
  Shape shape = cache->shape();
  shape[axis] = length;
  const Value update = n.conform(n[1], shape, "the update must match the cache on its other axes");
  Formula offset = n.along(cache->shape(), axis);
  if (n.has_input(2)) {
    const Value given =
        n.conform(n[2], {cache->dim(0)}, "there must be an index for each of the batch");
    offset = offset -
             n(wraps ? given
                     : n.bounded(given, capacity - length, "the update must end within the cache"))
                 .placed(0, cache->rank());
  }
  offset = offset % capacity;
  Axes sources = sequence(0, cache->rank());
  sources[axis] = op::Gather::kIndexed;
  // One more place gives an empty update something to read.
  const Value table = is_less(0, length) ? update : n.pad(update, axis, length + 1, 0);
  return (offset < length)
      .choose(n.gather(table, sources, {offset.min(table->dim(axis) - 1)}, cache->shape()), cache);
}

/// PyTorch's embedding_bag, with (table, indices, offsets).
Value embedding_bag(NodeContext& n) {
  if (const auto name = n.get<std::string>("operator"); name != "embedding_bag")
    reject("of ATen, only embedding_bag is supported, found {}", name);
  n.ignore("overload_name");
  n.ignore("scale_grad_by_freq");
  n.ignore("sparse");
  const int64_t mode = n.integer("mode", 0);
  if (mode < 0 || mode > 2) reject("'mode' must be 0, 1 or 2, found {}", mode);
  const Reducer reducer = mode == 2 ? Reducer::Max : Reducer::Sum;
  const Formula rows = n(n.take(n.input(0, 2), 0, n.input(1, 1))).wide();
  if (n[2]->rank() == 0)
    return rows.reduce(mode == 1 ? Reducer::Mean : reducer, {0}).as(n[0]->dtype());

  const Dim count = rows->dim(0), bags = n.input(2, 1)->dim(0);
  const Formula offsets = n(n.bounded(n[2], count, "an offset must lie within the indices"));
  const Value starts = n.scatter(n.splat({DType::I64, {count + 1}}, 0), offsets,
                                 n.splat(offsets->type, 1), Reducer::Sum);
  // What comes before the first offset is in a bag 0 of its own.
  const Formula bag = n(n.scan(starts, Reducer::Sum, 0)).slice(0, 0, count);
  const auto collect = [&](Value items, Reducer by, double start) {
    return n(n.scatter(n.splat({items->dtype(), {bags + 1, items->dim(1)}}, start), bag, items, by))
        .slice(0, 1, bags - (n.flag("include_last_offset") ? 1 : 0));
  };
  const Formula sizes = collect(n.splat({rows->dtype(), {count, 1}}, 1), Reducer::Sum, 0),
                joint = collect(rows, reducer, mode == 2 ? -HUGE_VAL : 0);
  return (sizes > 0).choose(mode == 1 ? joint / sizes : joint, 0).as(n[0]->dtype());
}

const Registration kScatterOperators([](Domains& to) {
  to.standard.add("Scatter", 9, scatter_elements);
  to.standard.add("ScatterElements", 11, scatter_elements);
  to.standard.add("ScatterND", 11, scatter_slices);
  to.standard.add("TensorScatter", 24, update_cache);
  to.standard.add("ATen", 1, embedding_bag);
  to.standard.limit("ATen", "Only `embedding_bag`, without weights");
  to.pytorch.add("ATen", 1, embedding_bag);
  to.pytorch.limit("ATen", "Only `embedding_bag`, without weights");
});

}  // namespace
}  // namespace kiln
