// Pointwise work on sums while they are in the cache or, in its commonest forms, in registers.

#include <utility>

#include "support/algorithm.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

using namespace kernel;
using enum ScalarOp;

/// Matches min(max(sums + addend, low), high), any part of which may be missing.
bool fit_in_registers(StepBuilder& b, const Group& group, const Kernel& kernel,
                      Epilogue& epilogue) {
  const Instruction* x = &kernel.instructions[kernel.stores[0].value];
  const auto operand = [&](int number) { return &kernel.instructions[x->operands[number]]; };
  const auto peel_bound = [&](ScalarOp function, double none) {
    const auto* bound = x->applies(function) ? operand(1)->as<Literal>() : nullptr;
    if (!bound || std::isnan(bound->value)) return static_cast<float>(none);
    return x = operand(0), static_cast<float>(bound->value);
  };
  const auto source_of = [&](const Instruction* load) -> Value {
    const bool is_plain = load->as<Load>() && load->guard == kNoGuard && load->dtype == DType::F32;
    return is_plain && is_in_order(kernel, load->as<Load>()->offset)
               ? kernel.inputs[load->as<Load>()->input]
               : nullptr;
  };
  const float high = peel_bound(Min, HUGE_VAL), low = peel_bound(Max, -HUGE_VAL);
  Value sums = source_of(x), addend = nullptr;
  if (x->applies(Add)) {
    sums = source_of(operand(0)), addend = source_of(operand(1));
    if (addend == group.root) std::swap(sums, addend);
    if (!addend || addend == group.root) return false;
  }
  if (sums != group.root) return false;
  epilogue.low = low, epilogue.high = high;
  if (addend) epilogue.addend = b.read(addend);
  if (addend && std::ranges::count(group.operands, addend, &Layout::base) == 0)
    b.allow_overwriting(kernel);
  return true;
}

}  // namespace

bool is_in_order(const Kernel& kernel, const Dim& offset) {
  return expand_remainders(offset) == flatten(extents_of(kernel.columns), kernel.columns);
}

Destination Epilogue::bind(const Frame& frame) const {
  const auto find = [&](const std::optional<plan::Address>& address) {
    return address ? frame.at<float>(*address) : nullptr;
  };
  return {{frame.at<float>(result), frame(width), find(bias), find(addend), low, high, find(scale)},
          tail.get(),
          requantising ? &*requantising : nullptr};
}

bool can_follow(const Kernel& kernel, Value sums) {
  // Rows of no fixed width would leave the tail with offsets that are not linear.
  const bool has_rows =
      !kernel.columns.empty() && extent_of(kernel.columns.back()) == sums->dim(-1);
  return !kernel.reduces && has_rows && product(extents_of(kernel.columns)) == sums->type.count() &&
         std::ranges::all_of(kernel.instructions, [&](const Instruction& instruction) {
           const auto* load = instruction.as<Load>();
           return !load || kernel.inputs[load->input] != sums ||
                  (instruction.guard == kNoGuard && is_in_order(kernel, load->offset));
         });
}

Epilogue lower_epilogue(StepBuilder& b, const Group& group, const Kernel* tail) {
  const Value sums = group.root;
  const bool is_in_place = tail && tail->stores.size() == 1 &&
                           tail->stores[0].output->dtype() == DType::F32 &&
                           is_in_order(*tail, tail->stores[0].offset);
  const auto requantising = tail ? as_requantising(b, sums, *tail) : std::nullopt;
  Epilogue epilogue =
      requantising ? *requantising
                   : Epilogue{b.write(is_in_place ? tail->stores[0].output : sums), sums->dim(-1)};
  if (group.operands.size() >= 3) epilogue.bias = b.read(group.operands[2].base);
  if (sums->multiplies_levels() && is_float(sums->dtype()))
    epilogue.scale = std::exchange(epilogue.bias, b.read(group.operands[2].base, sums->dim(-1)));
  if (!tail || requantising || (is_in_place && fit_in_registers(b, group, *tail, epilogue)))
    return epilogue;

  const Shape leading = extents_of(sublist(tail->columns, 0, tail->columns.size() - 1));
  const Dim row = Dim::index(kFirstLookup - 1, maximum(product(leading), 2)),
            lane = tail->columns.back();
  Kernel by_rows =
      substituted(*tail, sublist(tail->columns, 0, leading.size()), unflatten(leading, row));
  const auto straighten = [&](Dim& offset, const Dim& original) {
    if (is_in_order(*tail, original)) offset = row * sums->dim(-1) + lane;
  };
  for (size_t i = 0; i < tail->instructions.size(); ++i) {
    if (auto* load = std::get_if<Load>(&by_rows.instructions[i].op))
      straighten(load->offset, *tail->instructions[i].expression());
  }
  for (size_t i = 0; i < tail->stores.size(); ++i)
    straighten(by_rows.stores[i].offset, tail->stores[i].offset);
  epilogue.tail = std::make_shared<TileProgram>(compile_tiles(
      by_rows, b.wire(*tail, true, is_in_place ? sums : nullptr), {{row, lane}, 2, 0, 1}));
  return epilogue;
}

}  // namespace kiln::cpu
