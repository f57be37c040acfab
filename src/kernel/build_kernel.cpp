#include <map>

#include "ir/fence.h"
#include "ir/fold.h"
#include "kernel/kernel.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/progress.h"

namespace kiln::kernel {
namespace {

using enum ScalarOp;

/// Whether a rounding error in an operand can change the result by much more.
bool has_jumps(ScalarOp function, DType result) {
  return !is_float(result) || is_tiny(result) ||
         contains(std::initializer_list<ScalarOp>{Bitcast, Floor, Ceil, Round, Sign, Mod, Fmod},
                  function);
}

class KernelBuilder {
 public:
  KernelBuilder(const Group& group, const std::vector<bool>& is_stored)
      : group_(group), is_stored_(is_stored) {}

  Kernel build() && {
    kernel_.reduces = group_.reduces;
    (group_.reduces ? kernel_.rows : kernel_.columns) = group_.rows;
    if (group_.reduces) kernel_.columns = group_.columns;
    for (const auto& [node, at] : group_.results) {
      const auto is_in_column = [&](const Dim& x) { return x.mentions(group_.columns[0]); };
      const bool once_per_row =
          group_.reduces && (group_.columns.empty() || std::ranges::none_of(at, is_in_column));
      const Value part = part_written_by(node);
      Value source = part ? storage_of(part) : node;
      // The store rounds anyway.
      if (!part && is_fence(node) && is_narrow_float(node->dtype())) source = node->inputs[0];
      kernel_.stores.push_back({node, element(source, at, kNoGuard),
                                flatten(node->shape(), part ? place_in_whole(node, at) : at),
                                once_per_row});
    }
    return std::move(kernel_);
  }

 private:
  Coordinates place_in_whole(Value whole, const Coordinates& at) {
    const Value part = part_written_by(whole);
    Coordinates place = through_reshape(part->shape(), storage_of(part)->shape(), at);
    if (const auto* fill = whole->as<op::Fill>()) {
      place.back() += fill->start;
    } else {
      // The KV cache's update. Each new token's slot is loaded from device memory, so one CUDA
      // graph serves every decoding step. It is usually the epilogue of the projection of K and V.
      const int slot = element(whole->inputs[2], {place[0]}, kNoGuard);
      place[0] = Dim::index(kFirstLookup + slot, whole->dim(0));
    }
    return place;
  }

  int element(Value node, const Coordinates& at, int guard) {
    if (node->type.count() == 0) return number(node->dtype(), 0);
    if (is_loaded(node)) {
      return add(
          {Load{find_or_append(kernel_.inputs, storage_of(node)), flatten(node->shape(), at)},
           node->dtype(),
           {},
           guard});
    }
    std::vector<Known>& known = known_[{node->id, guard}];
    if (const auto found = std::ranges::find(known, at, &Known::at); found != known.end())
      return found->value;
    const int value = compute(node, at, guard);
    known.push_back({at, value});
    return value;
  }

  bool is_loaded(Value node) const {
    const Value storage = storage_of(node);
    return is_stored_[storage->id] && !contains(group_.members, storage);
  }

  int compute(Value node, const Coordinates& at, int guard) {
    check_deadline_if_due();
    const Values& in = node->inputs;
    if (node->is_view()) return element(in[0], through_view(node, at), guard);
    if (node->is<op::Constant>()) return number(node->dtype(), splat_value(node).value());
    if (const auto* iota = node->as<op::Iota>()) return index(at[iota->axis]);
    if (const auto* sizes = node->as<op::Sizes>())
      return pick_size(*sizes, flatten(node->shape(), at), node->dtype());
    if (const auto* elementwise = node->as<op::Elementwise>()) {
      return apply(elementwise->function,
                   mapped(in, [&](Value x) { return element(x, at, guard); }), node->dtype());
    }
    if (node->is<op::Concat>()) return pick_part(node, at, guard);
    if (node->is<op::Gather>()) return gather(node, at, guard);

    // A reduction spans its group, so all that it reads is in range whatever the guard.
    if (const auto* reduce = node->as<op::Reduce>()) {
      return reduction(reduce->reducer,
                       element(in[0], reduced_coordinates(group_, node, at), kNoGuard));
    }
    if (node->is<op::Norm>()) return normalise(node, at, guard);
    const int x = element(in[0], at, kNoGuard);
    ensure(node->is<op::Softmax>(), "a generated kernel holds a matrix product");
    const int weight = apply(Exp, {apply(Sub, {x, reduction(Reducer::Max, x)})});
    return apply(Mul,
                 {weight, apply(Div, {number(node->dtype(), 1), reduction(Reducer::Sum, weight)})});
  }

  /// A visit may also need the norm at another column than its own, as rotary does.
  int normalise(Value node, const Coordinates& at, int guard) {
    const op::Norm& norm = *node->as<op::Norm>();
    const Coordinates own_at = norm.axes.size() == 1 ? reduced_coordinates(group_, node, at) : at;
    const int own = element(node->inputs[0], own_at, kNoGuard);
    const int x = at == own_at ? own : element(node->inputs[0], at, guard);
    const DType dtype = dtype_of(x);
    if (norm.centered)
      return add({Normalise{}, dtype, {x, add({Moments{norm.epsilon}, dtype, {own}})}});
    const int mean_square = reduction(Reducer::Mean, apply(Mul, {own, own}));
    return apply(Mul, {x, apply(Rsqrt, {apply(Add, {mean_square, number(dtype, norm.epsilon)})})});
  }

  int pick_size(const op::Sizes& sizes, const Dim& position, DType dtype) {
    int picked = index(0);
    for (int i = 0; i < std::ssize(sizes.values); ++i) {
      picked = apply(Select, {test(position - i), index(sizes.values[i]), picked}, DType::I64);
    }
    return dtype == DType::I64 ? picked : apply(Cast, {picked}, dtype);
  }

  int pick_part(Value concat, Coordinates at, int guard) {
    Dim& position = at[concat->as<op::Concat>()->axis];
    int picked = number(concat->dtype(), 0);
    for (const Value part : concat->inputs) {
      const Dim length = part->dim(concat->as<op::Concat>()->axis);
      const int has_begun = test(position),
                is_inside = both(has_begun, test(length - 1 - position));
      if (known_truth(is_inside) != false) {
        picked = apply(Select, {has_begun, element(part, at, both(guard, is_inside)), picked},
                       concat->dtype());
      }
      position += -length;
    }
    return picked;
  }

  int gather(Value node, const Coordinates& at, int guard) {
    const Value table = node->inputs[0];
    auto next_index = node->inputs.begin() + 1;
    Coordinates source;
    int is_valid = guard;
    for (const int axis : node->as<op::Gather>()->sources) {
      if (axis != op::Gather::kIndexed) {
        source.push_back(at[axis]);
        continue;
      }
      const Dim extent = table->dim(static_cast<int>(source.size()));
      const int given = element(*next_index++, at, guard);
      if (const auto dim = known_dim(given); dim && is_nonnegative(*dim) && is_less(*dim, extent)) {
        source.push_back(*dim);
        continue;
      }
      const int lookup = add({Lookup{extent, node->as<op::Gather>()->rule.empty(),
                                     static_cast<int>(kernel_.faults.size())},
                              DType::I64,
                              {given},
                              guard});
      kernel_.faults.push_back({node, extent});
      // Over an extent of 1 the variable would be just 0, and the check would be lost with it.
      source.push_back(Dim::index(kFirstLookup + lookup, extent == 1 ? 2 : extent));
      is_valid = both(is_valid, apply(LessEqual, {index(0), lookup}, DType::Bool));
    }
    return element(table, source, is_valid);
  }

  int apply(ScalarOp function, const std::vector<int>& operands) {
    return apply(function, operands, dtype_of(operands[0]));
  }

  int apply(ScalarOp function, std::vector<int> operands, DType dtype) {
    if (const auto simpler = simplify(function, operands, dtype)) return *simpler;
    for (int& operand : operands) {
      const bool is_exact = !is_narrow_float(dtype_of(operand)) ||
                            instruction(operand).as<Load>() || instruction(operand).applies(Cast);
      if (!is_exact && has_jumps(function, dtype))
        operand = add({Apply{Cast}, dtype_of(operand), {operand}});
    }
    return add({Apply{function}, dtype, operands});
  }

  /// Keeps integers as expressions for as long as it can, which is how the masks that exporters
  /// build from ranges and gathers shrink to the axes that they really depend on.
  std::optional<int> simplify(ScalarOp function, const std::vector<int>& operands, DType dtype) {
    const auto first = known_truth(operands.front()), last = known_truth(operands.back());
    if (function == Select && first) return operands[*first ? 1 : 2];
    if ((function == And || function == Or) && (first || last)) {
      const bool is_neutral = (first ? *first : *last) == (function == And);
      return operands[first.has_value() == is_neutral ? 1 : 0];
    }
    Shape dims;
    for (const int operand : operands) {
      const auto dim = known_dim(operand);
      if (!dim) return std::nullopt;
      dims.push_back(*dim);
    }
    const auto result = dtype == DType::I64 || dtype == DType::Bool
                            ? apply_symbolic(function, dims, dtype)
                            : std::nullopt;
    if (!result || (dtype == DType::Bool && !result->is_constant())) return std::nullopt;
    return add({Index{*result}, dtype});
  }

  int reduction(Reducer reducer, int x) { return add({Reduction{reducer}, dtype_of(x), {x}}); }
  int index(const Dim& value) { return add({Index{value}, DType::I64}); }

  int number(DType dtype, double value) {
    return is_float(dtype) ? add({Literal{value}, dtype})
                           : add({Index{static_cast<int64_t>(value)}, dtype});
  }

  int test(const Dim& value) {
    if (is_nonnegative(value) || is_less(value, 0))
      return number(DType::Bool, is_nonnegative(value));
    return add({Test{value}, DType::Bool});
  }

  int both(int guard, int condition) {
    return guard == kNoGuard ? condition : apply(And, {guard, condition});
  }

  int add(Instruction next) {
    if (next.guard != kNoGuard && known_truth(next.guard) == true) next.guard = kNoGuard;
    return find_or_append(kernel_.instructions, next);
  }

  const Instruction& instruction(int value) const { return kernel_.instructions[value]; }
  DType dtype_of(int value) const { return instruction(value).dtype; }

  std::optional<Dim> known_dim(int value) const {
    const auto* index = instruction(value).as<Index>();
    return index ? std::optional(index->value) : std::nullopt;
  }

  std::optional<bool> known_truth(int value) const {
    const auto dim = dtype_of(value) == DType::Bool ? known_dim(value) : std::nullopt;
    return dim ? std::optional(*dim != 0) : std::nullopt;
  }

  struct Known {
    Coordinates at;
    int value;
  };

  const Group& group_;
  const std::vector<bool>& is_stored_;
  Kernel kernel_;
  std::map<std::pair<int, int>, std::vector<Known>> known_;  // By node and guard.
};

}  // namespace

Kernel build_kernel(const Group& group, const std::vector<bool>& is_stored) {
  return KernelBuilder(group, is_stored).build();
}

}  // namespace kiln::kernel
