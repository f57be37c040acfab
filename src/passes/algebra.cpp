#include <algorithm>
#include <cmath>

#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

Value put_number_last(Rewriter& b, Value node) {
  if (!node->applies(Add) && !node->applies(Mul) && !node->applies(Max) && !node->applies(And) &&
      !node->applies(Or))
    return nullptr;
  if (!splat_value(node->inputs[0]) || splat_value(node->inputs[1])) return nullptr;
  return b.add(node->op, {node->inputs[1], node->inputs[0]}, node->type);
}

Value drop_identity(Rewriter&, Value node) {
  for (const auto& [function, identity] :
       {std::pair(Add, 0), {Sub, 0}, {Or, 0}, {Mul, 1}, {Div, 1}, {Pow, 1}, {And, 1}}) {
    const auto match = match_with_number(node, function);
    if (match && match->number == identity) return match->value;
  }
  return nullptr;
}

Value settle_select(Rewriter&, Value node) {
  const auto condition = node->applies(Select) ? splat_value(node->inputs[0]) : std::nullopt;
  return condition ? node->inputs[*condition != 0 ? 1 : 2] : nullptr;
}

/// A cast that loses nothing need not come before another.
Value skip_exact_cast(Rewriter& b, Value node) {
  if (!node->applies(Cast) || !node->inputs[0]->applies(Cast)) return nullptr;
  const Value x = node->inputs[0]->inputs[0];
  const DType from = x->dtype(), through = node->inputs[0]->dtype();
  const bool widens_float =
      is_float(from) && is_float(through) && std::max(size_of(from), 2) < size_of(through);
  const bool is_exact =
      from == DType::Bool || widens_float || (from == DType::I32 && through == DType::I64);
  return is_exact ? b.cast(x, node->dtype()) : nullptr;
}

/// Whether a float was made from an integer a few steps ago, as sizes and coordinates are.
bool is_counted(Value x, int steps = 4) {
  if (!is_float(x->dtype())) return is_integer(x->dtype());
  const auto is_operand_counted = [&](Value operand) { return is_counted(operand, steps - 1); };
  return steps > 0 && (x->is_view() || x->is<op::Elementwise>()) &&
         std::ranges::any_of(x->inputs, is_operand_counted);
}

Value join_factors(Rewriter& b, Value node) {
  const auto outer = match_scaling(node);
  const auto inner = outer ? match_scaling(outer->value) : std::nullopt;
  // Whole numbers divide exactly. A quantiser or the caller may count on that, and sets no fence.
  if (!inner || is_counted(inner->value)) return nullptr;
  const double factor = outer->number * inner->number;
  const bool fits_any_float = std::fabs(factor) >= 0x1p-14 && std::fabs(factor) <= 0x1p15;
  return fits_any_float ? b.apply(Mul, {inner->value, factor}) : nullptr;
}

Value expand_power(Rewriter& b, Value node) {
  const auto power = match_with_number(node, Pow);
  if (!power) return nullptr;
  const Value x = power->value;
  if (power->number == 2) return b.apply(Mul, {x, x});
  if (power->number == 3) return b.apply(Mul, {b.apply(Mul, {x, x}), x});
  if (std::fabs(power->number) == 0.5) return b.apply(power->number > 0 ? Sqrt : Rsqrt, {x});
  return nullptr;
}

Value divide_by_root(Rewriter& b, Value node) {
  if (!node->applies(Div)) return nullptr;
  const Value root = without<op::Broadcast>(node->inputs[1]);
  return root->applies(Sqrt) ? b.apply(Mul, {node->inputs[0], b.apply(Rsqrt, {root->inputs[0]})})
                             : nullptr;
}

/// With one term to a sum, a matmul is a product.
Value outer_product(Rewriter& b, Value node) {
  if (!node->is<op::MatMul>() || node->inputs.size() != 2 || node->inputs[0]->dim(-1) != 1)
    return nullptr;
  return b.apply(Mul,
                 {b.cast(node->inputs[0], node->dtype()), b.cast(node->inputs[1], node->dtype())});
}

/// Whether it is a Concat whose parts each have size 1 along `axis`, as torch.stack makes.
/// One with too many parts to fuse does not count.
bool is_stack(Value x, int axis) {
  const auto* concat = x->as<op::Concat>();
  return concat && concat->axis == axis && !x->has_extern_kernel() &&
         std::ranges::all_of(x->inputs, [&](Value part) { return part->dim(axis) == 1; });
}

/// What lies at `index` along `axis`, without that axis.
Value part_at(Builder& b, Value x, int axis, int64_t index) {
  Shape shape = x->shape();
  shape.erase(shape.begin() + axis);
  const Value core = without<op::Broadcast>(x);
  const Value part = core->dim(axis) == 1 ? core : b.slice(core, axis, index, 1);
  return b.broadcast(b.squeeze(part, {axis}), shape);
}

/// A sum over a stack, perhaps after weighting it, adds the parts. The stack is then never made,
/// and parts that are images can keep their channels last.
Value sum_of_stack(Rewriter& b, Value node) {
  const auto* reduce = node->as<op::Reduce>();
  if (!reduce || reduce->axes.size() != 1 || !is_float(node->dtype()) ||
      (reduce->reducer != Reducer::Sum && reduce->reducer != Reducer::Mean))
    return nullptr;
  const int axis = reduce->axes[0];
  const Value terms = node->inputs[0];
  const Values factors = terms->applies(Mul) ? terms->inputs : Values{terms};
  const auto stack = std::ranges::find_if(factors, [&](Value x) { return is_stack(x, axis); });
  if (stack == factors.end()) return nullptr;
  const DType wide = widened(node->dtype());
  const int64_t count = std::ssize((*stack)->inputs);
  Value sum = nullptr;
  for (int64_t index = 0; index < count; ++index) {
    const Values parts = mapped(factors, [&](Value x) { return part_at(b, x, axis, index); });
    const Value term =
        b.cast(parts.size() == 1 ? parts[0] : b.apply(Mul, {parts[0], parts[1]}), wide);
    sum = sum ? b.apply(Add, {sum, term}) : term;
  }
  if (reduce->reducer == Reducer::Mean) sum = b.apply(Div, {sum, static_cast<double>(count)});
  return b.reshape(b.cast(sum, node->dtype()), node->shape());
}

}  // namespace

Rules algebra_rules() {
  return {divide_by_root,  put_number_last, join_factors,  drop_identity, settle_select,
          skip_exact_cast, expand_power,    outer_product, sum_of_stack};
}

}  // namespace kiln
