#include "generate/known_elements.h"

#include "ir/builder.h"
#include "ir/fold.h"
#include "kernel/indexing.h"
#include "support/algorithm.h"

namespace kiln::generate {
namespace {

/// Spells one element of a value as a scalar, which the builder folds to a number or to an
/// expression in sizes and coordinates.
class ElementFolder {
 public:
  /// Null, if it depends on an input, or would take too long to find.
  Value fold(Value x, const Coordinates& at) {
    if (--steps_left_ < 0) return nullptr;
    if (x->is_view()) return fold(x->inputs[0], through_view(x, at));
    if (const auto number = splat_value(x)) return b_.scalar(x->dtype(), *number);
    if (const auto* iota = x->as<op::Iota>()) return b_.size(at[iota->axis]);
    if (const auto* sizes = x->as<op::Sizes>(); sizes && sizes->values.size() == 1)
      return b_.cast(b_.size(sizes->values[0]), x->dtype());
    if (x->is<op::Elementwise>()) return fold_function(x, at);
    if (x->is<op::Gather>()) return fold_gather(x);
    const auto* reduce = x->as<op::Reduce>();
    const auto term =
        reduce && reduce->reducer == Reducer::Sum ? uniform_integer(x->inputs[0]) : std::nullopt;
    if (!term) return nullptr;
    return b_.cast(b_.size(*term * product(select(x->inputs[0]->shape(), reduce->axes))),
                   x->dtype());
  }

 private:
  Value fold_function(Value x, const Coordinates& at) {
    if (x->applies(ScalarOp::Select)) {
      const Value condition = fold(x->inputs[0], at);
      const auto truth = condition ? splat_value(condition) : std::nullopt;
      return truth ? fold(x->inputs[*truth != 0 ? 1 : 2], at) : nullptr;
    }
    const Values operands = mapped(x->inputs, [&](Value operand) { return fold(operand, at); });
    if (contains(operands, nullptr)) return nullptr;
    const Value result = b_.add(x->op, operands, {x->dtype(), {}});
    return result->inputs.empty() ? result : nullptr;
  }

  /// Only from a table that is the same everywhere, as the attention mask is.
  Value fold_gather(Value x) {
    const Value table = x->inputs[0];
    const Value element = fold(table, variables_over(table->shape(), kFirstTableVariable));
    return element && element->is<op::Constant>() ? element : nullptr;
  }

  static constexpr int kFirstTableVariable = 64;

  Graph scalars_;
  Builder b_{scalars_};
  int steps_left_ = 1000;
};

}  // namespace

bool is_certainly_zero(Value x) {
  ElementFolder folder;
  const Value element = folder.fold(x, variables_over(x->shape()));
  return element && splat_value(element) == 0;
}

std::optional<Dim> uniform_integer(Value x) {
  ElementFolder folder;
  const Value element = is_float(x->dtype()) ? nullptr : folder.fold(x, variables_over(x->shape()));
  const auto dims = element ? known_dims(element) : std::nullopt;
  return dims && !mentions_variable(dims->front()) ? std::optional(dims->front()) : std::nullopt;
}

}  // namespace kiln::generate
