#include "kernel/epilogue_map.h"

#include "support/algorithm.h"

namespace kiln::kernel {
namespace {

/// Moves out of `variables` those that walk `offset` densely from the stride `span` up to `end`,
/// outermost first. Leaves in `span` how far they reach.
Coordinates take_dense(Coordinates& variables, const Dim& offset, Dim& span, const Dim& end) {
  const auto stride = [&](const Dim& x) {
    return offset.substitute(x, 1) - offset.substitute(x, 0);
  };
  Coordinates taken;
  while (span != end) {
    const auto next = std::ranges::find(variables, span, stride);
    if (next == variables.end()) break;
    span *= extent_of(*next).value();
    taken.insert(taken.begin(), *next);
    variables.erase(next);
  }
  return taken;
}

/// Whether `value` >= 0 wherever the guard holds.
bool guarantees(const Kernel& kernel, int guard, const Dim& value) {
  if (is_nonnegative(value)) return true;
  if (guard == kNoGuard) return false;
  const Instruction& condition = kernel.instructions[guard];
  if (const auto* test = condition.as<Test>()) return is_nonnegative(value - test->value);
  return condition.applies(ScalarOp::And) && std::ranges::any_of(condition.operands, [&](int x) {
           return guarantees(kernel, x, value);
         });
}

/// Completes a map whose columns are known, if a tile can hold all that a visit reads. `own` is the
/// offset of a visit's own element, were its first column zero.
std::optional<EpilogueMap> with_neighbours(EpilogueMap map, const Kernel& kernel, const Dim& own,
                                           Value result) {
  const int64_t columns = columns_of(result).offset(), first = map.first_column;
  const int unit = vector_width_of(result);
  if (first < 0 || first + map.width > columns || std::gcd(first, map.width) % unit != 0)
    return std::nullopt;
  for (const Instruction& load : kernel.instructions) {
    if (!load.loads(map.input)) continue;
    const auto distance = (expand_remainders(*load.expression()) - own - first).constant();
    if (distance == 0) continue;
    if (!distance || *distance % unit != 0 || map.width == 1) return std::nullopt;
    if (first == 0 && distance == map.width && 2 * map.width == columns && map.width % 8 == 0) {
      map.parts = 2;
      map.pair_distance = map.width;
      continue;
    }
    const Dim& inner = map.variables.back();
    const Dim other = inner + *distance;
    map.block = extent_of(inner).value().offset();
    if (!guarantees(kernel, load.guard, *distance < 0 ? other : map.block - 1 - other))
      return std::nullopt;
    const int64_t apart = std::abs(*distance);
    const bool is_paired =
        map.block % (2 * apart) == 0 && (map.pair_distance == 0 || map.pair_distance == apart) &&
        guarantees(kernel, load.guard, 2 * apart - 1 - (*distance < 0 ? inner : other));
    map.pair_distance = is_paired ? std::optional(apart) : std::nullopt;
  }
  if (map.block > kWidestEpilogueBlock || first % map.block != 0) return std::nullopt;
  return map;
}

}  // namespace

Dim columns_of(Value result) {
  return result->is<op::Attention>() ? result->dim(-2) * result->dim(-1) : result->dim(-1);
}

int vector_width_of(Value result) {
  return static_cast<int>(
      std::gcd<int64_t>(std::min(16 / size_of(result->dtype()), 8), result->dim(-1).offset()));
}

std::optional<EpilogueMap> EpilogueMap::of(const Kernel& kernel, Value result) {
  if (!columns_of(result).is_constant()) return std::nullopt;
  const auto input =
      static_cast<int>(std::ranges::find(kernel.inputs, result) - kernel.inputs.begin());
  Shape offsets;
  for (const Instruction& load : kernel.instructions) {
    if (load.loads(input)) offsets.push_back(expand_remainders(*load.expression()));
  }
  Coordinates rest = kernel.columns;
  Dim width = 1, whole = columns_of(result);
  const Coordinates across = take_dense(rest, offsets.at(0), width, columns_of(result));
  const Coordinates down = take_dense(rest, offsets[0], whole, result->type.count());
  EpilogueMap map{input, joined(down, across), down.size(), 0, width.offset()};
  // Otherwise neighbouring threads would store far apart.
  const bool keeps_innermost =
      rest.empty() && (kernel.columns.empty() || map.variables.back() == kernel.columns.back());
  if (!keeps_innermost || !width.is_constant() || whole != result->type.count())
    return std::nullopt;

  const Dim own = position_of(down) * columns_of(result) + position_of(across);
  for (const Dim& offset : offsets) {
    map.first_column = offset.offset();
    if (const auto complete = with_neighbours(map, kernel, own, result)) return complete;
  }
  return std::nullopt;
}

}  // namespace kiln::kernel
