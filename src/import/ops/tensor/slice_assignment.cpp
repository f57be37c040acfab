#include "import/ops/tensor/slice_assignment.h"

#include "ir/fold.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The integers start, start + step, and so on.
struct Progression {
  Dim start, step;
};

std::optional<Progression> progression_of_constant(const Tensor& tensor) {
  const std::vector<int64_t> values = tensor.values<int64_t>();
  const auto is_far = [](int64_t x) { return x < 0 || x > INT32_MAX; };
  if (values.empty() || std::ranges::any_of(values, is_far)) return std::nullopt;
  const int64_t step = values.size() > 1 ? values[1] - values[0] : 1;
  const auto is_uneven = [&](int64_t x, int64_t next) { return next - x != step; };
  if (std::ranges::adjacent_find(values, is_uneven) != values.end()) return std::nullopt;
  return Progression{values[0], step};
}

/// The one integer that fills `x`.
std::optional<Dim> broadcast_size(Value x) {
  const auto sizes = known_dims(x->is<op::Broadcast>() ? x->inputs[0] : x);
  return sizes && sizes->size() == 1 && is_modest(sizes->front()) ? std::optional(sizes->front())
                                                                  : std::nullopt;
}

/// Looks through what exporters make of a Range.
std::optional<Progression> progression_of(Value x, int depth = 0) {
  constexpr int kDeepest = 8;
  if (x->dtype() != DType::I64 || depth > kDeepest) return std::nullopt;
  if (const auto* constant = x->as<op::Constant>()) return progression_of_constant(constant->value);
  if (const auto size = x->type.count() == 1 ? broadcast_size(x) : std::nullopt)
    return Progression{*size, 1};
  if (x->is<op::Iota>() && x->rank() == 1) return Progression{0, 1};
  if (x->inputs.empty()) return std::nullopt;
  auto inner = progression_of(x->inputs[0], depth + 1);
  if (!inner || x->is<op::Reshape>()) return inner;
  if (const auto* slice = x->as<op::Slice>(); slice && x->rank() == 1)
    return Progression{inner->start + inner->step * slice->starts[0],
                       inner->step * slice->steps[0]};
  const bool adds = x->applies(ScalarOp::Add);
  const auto size = adds || x->applies(ScalarOp::Mul) ? broadcast_size(x->inputs[1]) : std::nullopt;
  if (!size) return std::nullopt;
  return adds ? Progression{inner->start + *size, inner->step}
              : Progression{inner->start * *size, inner->step * *size};
}

}  // namespace

Value assign_to_slice(NodeContext& n, Formula data, Value positions, Formula updates) {
  const auto rows = progression_of(positions);
  if (!rows || !is_nonnegative(rows->start) || !rows->step.is_constant() || rows->step.offset() < 1)
    return nullptr;
  const Dim length = data->dim(0), count = positions->type.count();
  const Dim end = (rows->start + (count - 1) * rows->step + 1) * minimum(count, 1);
  if (is_less(length, end)) return nullptr;  // The scatter names the bad index.
  n.require(Check::AtMost, end, length, "the indices must lie within the data");
  Shape shape = data->shape();
  shape[0] = count;
  updates = updates.reshape(shape);
  if (rows->step == 1) {
    const Dim start = minimum(rows->start, length), rest = condensed(length - start - count);
    const Value whole =
        n.concat({data.slice(0, 0, start), updates, data.slice(0, start + count, rest)}, 0);
    return n.reshape(whole, data->shape());
  }
  // One more row gives an empty update something to read.
  const Value table = is_less(0, count) ? updates : n.pad(updates, 0, count + 1, 0);
  const Formula offset = n.along({length}, 0) - rows->start, row = offset.max(0) / rows->step;
  const Formula is_replaced = (row * rows->step).equals(offset) & (row < count);
  return is_replaced.placed(0, data->rank())
      .choose(n.in_range(n.take(table, 0, row.min(table->dim(0) - 1))), data);
}

}  // namespace kiln
