#include "ir/fold.h"

#include <cmath>

#include "ir/evaluate.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The results of `find` for all of `values`, if it has one for each.
template <class T>
std::optional<std::vector<T>> find_all(const Values& values, std::optional<T> (*find)(Value)) {
  std::vector<T> results;
  for (const Value value : values) {
    auto result = find(value);
    if (!result) return std::nullopt;
    results.push_back(std::move(*result));
  }
  return results;
}

std::optional<Tensor> fold_numbers(const Node& node) {
  const auto* slice = node.as<op::Slice>();
  if (slice && !static_extents(slice->starts)) return std::nullopt;
  const auto operands = find_all(node.inputs, known_tensor);
  return operands ? std::optional(evaluate(node, *operands, {})) : std::nullopt;
}

/// Symbolic elements cannot pass through the evaluator, so their numbers do in their place.
std::optional<Shape> move_dims(const Node& node, const std::vector<Shape>& operands) {
  Shape pool;
  std::vector<Tensor> tickets;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (node.is<op::Gather>() && i > 0) {
      const auto indices = known_tensor(node.inputs[i]);
      if (!indices) return std::nullopt;
      tickets.push_back(*indices);
      continue;
    }
    Extents numbers(operands[i].size());
    std::iota(numbers.begin(), numbers.end(), std::ssize(pool));
    tickets.push_back(Tensor::of(DType::I64, evaluate(node.inputs[i]->shape(), {}), numbers));
    pool = joined(pool, operands[i]);
  }
  const Tensor moved = evaluate({node.op, {}, {DType::I64, node.shape()}}, tickets, {});
  return mapped(moved.values<int64_t>(), [&](int64_t ticket) { return pool[ticket]; });
}

std::optional<Shape> fold_dims(const Node& node) {
  if (node.dtype() != DType::I64 && node.dtype() != DType::I32 && node.dtype() != DType::Bool) {
    return std::nullopt;
  }
  const auto* slice = node.as<op::Slice>();
  const auto operands = find_all(node.inputs, known_dims);
  if (!operands || (slice && !static_extents(slice->starts))) return std::nullopt;
  if (node.is_view() || node.is<op::Concat, op::Gather>()) return move_dims(node, *operands);

  const int64_t count = node.type.count().offset();
  if (const auto* reduce = node.as<op::Reduce>(); reduce && count == 1) {
    const Shape& items = operands->front();
    if (reduce->reducer == Reducer::Product) return Shape{product(items)};
    if (reduce->reducer == Reducer::Sum)
      return Shape{std::accumulate(items.begin(), items.end(), Dim())};
  }
  const auto* elementwise = node.as<op::Elementwise>();
  if (!elementwise) return std::nullopt;
  Shape results;
  for (int64_t i = 0; i < count; ++i) {
    const Shape arguments = mapped(*operands, [&](const Shape& operand) { return operand[i]; });
    const auto result = apply_symbolic(elementwise->function, arguments, node.dtype());
    if (!result) return std::nullopt;
    results.push_back(*result);
  }
  return results;
}

}  // namespace

bool is_small(const Node& node) {
  const auto extents = static_extents(node.shape());
  return extents && count_of(*extents) <= kMostFoldedElements;
}

std::optional<Tensor> known_tensor(Value value) {
  if (!is_small(*value) || !value->is<op::Constant, op::Iota, op::Broadcast>()) return std::nullopt;
  return fold_numbers(*value);
}

std::optional<std::vector<Dim>> known_dims(Value value) {
  if (is_float(value->dtype()) || value->dtype() == DType::U64) return std::nullopt;
  if (const auto* sizes = value->as<op::Sizes>()) return sizes->values;
  if (const auto tensor = known_tensor(value)) return to_shape(tensor->values<int64_t>());
  return value->is<op::Broadcast>() && is_small(*value) ? fold_dims(*value) : std::nullopt;
}

std::optional<double> splat_value(Value value) {
  while (value->is_view()) value = value->inputs[0];
  const auto tensor = value->is<op::Constant>() ? known_tensor(value) : std::nullopt;
  if (!tensor || tensor->count() == 0) return std::nullopt;
  const std::vector<double> values = tensor->values<double>();
  if (!is_float(value->dtype()) && std::fabs(values[0]) >= 0x1p53) return std::nullopt;
  const auto is_first = [&](double x) {
    return std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(values[0]);
  };
  return std::ranges::all_of(values, is_first) ? std::optional(values[0]) : std::nullopt;
}

std::optional<Op> fold(const Node& node) {
  if (const auto* sizes = node.as<op::Sizes>()) {
    if (static_extents(sizes->values)) return op::Constant{evaluate(node, {}, {})};
  }
  if (node.inputs.empty() || node.has_windows() ||
      node.is<op::Broadcast, op::LaidOut, op::Fill, op::Statistics, op::Attention, op::BlockMask,
              op::PagedAttention, op::Unpack>() ||
      !is_small(node)) {
    return std::nullopt;
  }
  if (const auto tensor = fold_numbers(node)) return op::Constant{*tensor};
  const auto dims = fold_dims(node);
  if (!dims) return std::nullopt;
  const Node sizes{op::Sizes{*dims}, {}, node.type};
  return fold(sizes).value_or(sizes.op);
}

std::optional<Dim> apply_symbolic(ScalarOp function, const std::vector<Dim>& operands,
                                  DType result) {
  using enum ScalarOp;
  if (!std::ranges::all_of(operands, is_modest)) return std::nullopt;
  const Dim &a = operands.front(), &b = operands.back();
  const auto differs = [](const Dim& x, const Dim& y) {
    return indicate_less(x, y) + indicate_less(y, x);
  };
  const bool is_ordinary_division = is_nonnegative(b) && b != 0;
  switch (function) {
    case Cast: return result == DType::Bool ? differs(a, 0) : a;
    case Select: return a * operands[1] + (1 - a) * b;
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Neg: return -a;
    case Abs: return maximum(a, -a);
    case Min:
    case And: return minimum(a, b);
    case Max:
    case Or: return maximum(a, b);
    case Not: return 1 - a;
    case Equal: return 1 - differs(a, b);
    case Less: return indicate_less(a, b);
    case LessEqual: return indicate_less(a, b + 1);
    case Mod: return is_less(0, b) ? std::optional(remainder(a, b)) : std::nullopt;
    case Div:
      if (!is_ordinary_division) return std::nullopt;
      return floor_div(maximum(a, 0), b) - floor_div(maximum(-a, 0), b);  // Toward zero.
    default: return std::nullopt;
  }
}

}  // namespace kiln
